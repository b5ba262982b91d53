"""Weights as the named tensors of a weights folder's files, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.matrix import Matrix
from ane_llama.model.nibbles import from_nibbles, to_nibbles
from ane_llama.model.spec import ModelConfig, SublayerSpec
from ane_llama.model.weights import BLOCK_ROWS, Head, Layer, Sublayer

Tensors = Mapping[str, Tensor]
_SUBLAYER_TENSORS = ("gain", "post_gain", "stream_scale", "writer_scale")


def _pack(matrices: Mapping[str, Matrix | None], vectors: Mapping[str, Tensor | None]) -> Tensors:
    tensors = dict(vectors)
    for name, matrix in matrices.items():
        if matrix is None:
            continue
        tensors[f"{name}.values"] = matrix.values
        if matrix.bits in (3, 4):
            # In one run, since a row may have an odd length.
            tensors[f"{name}.values"] = to_nibbles(matrix.values.cpu().flatten())
            tensors[f"{name}.shape"] = torch.tensor(matrix.values.shape)
        tensors[f"{name}.scales"] = matrix.scales
        tensors[f"{name}.bias"] = matrix.bias
        tensors[f"{name}.zeros"] = matrix.zeros
        tensors[f"{name}.rotation"] = matrix.rotation.scales if matrix.rotation else None
        if matrix.table is not None:
            tensors[f"{name}.table"] = matrix.table.clone()  # safetensors refuses shared memory
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _rotation(tensors: Tensors, name: str) -> InputRotation | None:
    return InputRotation(tensors[name]) if name in tensors else None


def _matrix(tensors: Tensors, name: str) -> Matrix:
    values = tensors[f"{name}.values"]
    scales, table = tensors.get(f"{name}.scales"), tensors.get(f"{name}.table")
    bits = None
    if f"{name}.shape" in tensors:
        shape = tensors[f"{name}.shape"]
        values, bits = from_nibbles(values)[: int(shape.prod())].view(shape.tolist()), 4
    elif scales is not None:
        bits = 8
    if table is not None:
        bits = len(table).bit_length() - 1
    bias, zeros = tensors.get(f"{name}.bias"), tensors.get(f"{name}.zeros")
    return Matrix(values, bias, scales, bits, zeros, table, _rotation(tensors, f"{name}.rotation"))


def _optional_matrix(tensors: Tensors, name: str) -> Matrix | None:
    return _matrix(tensors, name) if f"{name}.values" in tensors else None


def pack_embedding(table: Matrix) -> Tensors:
    return _pack({"table": table}, {})


def unpack_embedding(tensors: Tensors) -> Matrix:
    return _matrix(tensors, "table")


def pack_layer(layer: Layer) -> Tensors:
    vectors: dict[str, Tensor | None] = {}
    for sublayer in layer.sublayers:
        own = {field: getattr(sublayer, field) for field in _SUBLAYER_TENSORS}
        own["rotation"] = sublayer.rotation and sublayer.rotation.scales
        vectors |= {f"{sublayer.spec.name}_{field}": tensor for field, tensor in own.items()}
        vectors |= sublayer.vectors
    return _pack(layer.matrices, vectors)


def unpack_layer(tensors: Tensors, config: ModelConfig, index: int) -> Layer:
    def sublayer(spec: SublayerSpec) -> Sublayer:
        matrices = {name: _matrix(tensors, name) for name in spec.mixer.matrix_shapes(config.dim)}
        vectors = {name: tensors[name] for name in spec.mixer.vector_names if name in tensors}
        own = {field: tensors.get(f"{spec.name}_{field}") for field in _SUBLAYER_TENSORS}
        rotation = _rotation(tensors, f"{spec.name}_rotation")
        return Sublayer(spec, matrices, vectors, rotation=rotation, **own)

    return Layer(tuple(map(sublayer, config.layers[index].sublayers)))


def pack_head(head: Head) -> Tensors:
    blocks = {str(number): block for number, block in enumerate(head.blocks)}
    others = {"whitening": head.whitening, "centre": head.centre}
    return _pack({**blocks, **others}, {"gain": head.gain})


def unpack_head(tensors: Tensors, config: ModelConfig) -> Head:
    count = -(-config.vocab_size // BLOCK_ROWS)
    return Head(
        tuple(_matrix(tensors, str(number)) for number in range(count)),
        tensors.get("gain"),
        _optional_matrix(tensors, "whitening"),
        _optional_matrix(tensors, "centre"),
    )
