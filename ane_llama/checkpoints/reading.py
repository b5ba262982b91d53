"""A checkpoint's tensors as the networks' weights, and a fingerprint of them."""

import math
from collections import defaultdict
from functools import partial

import torch

from ane_llama.checkpoints.checkpoint import Checkpoint
from ane_llama.model.matrix import Matrix
from ane_llama.model.norm import as_gain
from ane_llama.model.spec import SublayerSpec
from ane_llama.model.weights import BLOCK_ROWS, Head, Layer, LayersOnDisk, Sublayer, Weights


def _read_matrix(checkpoint: Checkpoint, name: str) -> Matrix:
    bias = checkpoint.read(f"{name}.bias").float() if checkpoint.has(f"{name}.bias") else None
    return Matrix(checkpoint.read(name).float(), bias)


def _read_sublayer(checkpoint: Checkpoint, prefix: str, spec: SublayerSpec) -> Sublayer:
    mixer = spec.mixer
    names = mixer.matrix_shapes(checkpoint.config.dim)
    matrices, vectors = mixer.prepare(
        {name: _read_matrix(checkpoint, prefix + name) for name in names},
        {name: checkpoint.read(prefix + name).float() for name in mixer.vector_shapes()},
    )
    own = {field: checkpoint.read(prefix + name) for field, name in spec.own_tensors().items()}
    return Sublayer(
        spec,
        matrices,
        vectors,
        gain=as_gain(own["gain"]) if spec.pre_norm else None,
        post_gain=as_gain(own["post_gain"]) if spec.post_norm else None,
        stream_scale=own["stream_scale"].float() if spec.scales_stream else None,
    )


def read_layer(checkpoint: Checkpoint, index: int) -> Layer:
    specs = checkpoint.config.layers[index].sublayers
    return Layer(tuple(_read_sublayer(checkpoint, f"layers.{index}.", spec) for spec in specs))


def read_head(checkpoint: Checkpoint) -> Head:
    blocks = checkpoint.read("head").split(BLOCK_ROWS)
    return Head(tuple(Matrix(block) for block in blocks), as_gain(checkpoint.read("norm")))


def read_weights(checkpoint: Checkpoint) -> Weights:
    layers = LayersOnDisk(checkpoint.config.n_layers, partial(read_layer, checkpoint))
    embedding = Matrix(checkpoint.read("embedding"))
    head = read_head(checkpoint)
    return Weights(checkpoint.config, embedding, layers, head, table=checkpoint.table)


def _noise(length: int) -> torch.Tensor:
    """The same on every machine, as a random generator's numbers need not be."""
    return torch.arange(length, dtype=torch.float64).square().sin().float()


def _projection(matrix: torch.Tensor) -> float:
    blocks = matrix.split(BLOCK_ROWS)
    rows, columns = _noise(BLOCK_ROWS), _noise(matrix.shape[1])
    total = sum((rows[: len(block)] @ block.float() @ columns).item() for block in blocks)
    size = math.hypot(*(block.float().norm().item() for block in blocks))
    return 2 * total / (size or 1)


def fingerprint(checkpoint: Checkpoint) -> tuple[float, ...]:
    """For each kind of matrix a number of size about 1, which another format or dtype keeps."""
    config, by_kind = checkpoint.config, defaultdict(list)
    for index, layer in enumerate(config.layers):
        for name in layer.matrix_shapes(config.dim):
            by_kind[name].append(_projection(checkpoint.read(f"layers.{index}.{name}")))
    kinds = [sum(values) / len(values) ** 0.5 for values in by_kind.values()]
    embedding, head = (_projection(checkpoint.read(name)) for name in ("embedding", "head"))
    return tuple(round(value, 4) for value in (embedding, *kinds, head))
