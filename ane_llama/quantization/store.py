"""Quantized weights as the files of a weights folder, and back."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS, Checkpoint, check_params, open_checkpoint
from ane_llama.checkpoints.named_tokenizer import choose_tokenizer
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes
from ane_llama.model.weights import (
    BLOCK_ROWS,
    Head,
    Layer,
    LayersOnDisk,
    Matrix,
    Weights,
    read_weights,
)
from ane_llama.pte.signature import Quality, Quantization
from ane_llama.quantization.folder import LOCK, MANIFEST, Folder, is_weights_folder
from ane_llama.quantization.recipe import Recipe
from ane_llama.records import frozen
from ane_llama.tokenizers import Tokenizer, unpack_tokenizer

log = logging.getLogger(__name__)

TOKENIZER, NGRAM_TABLE = "tokenizer.zip", "ngram_table.npz"
EMBEDDING, HEAD = "embedding.safetensors", "head.safetensors"
_GAINS = ("attention_gain", "ffn_gain", "qk_gain")


def layer_file(index: int) -> str:
    return f"layer-{index:03}.safetensors"


@dataclass(frozen=True)
class Quantized:
    """The weights, and all else that a .pte takes from the checkpoint. Its layers stay on disk."""

    folder: Folder
    weights: Weights
    recipe: Recipe
    quantization: Quantization
    quality: Quality | None
    fp16_loss: Quality | None
    fingerprint: tuple[float, ...]
    warning: str | None  # about the checkpoint; every export repeats it
    tokenizer: Tokenizer | None
    ngram_table: bytes

    @property
    def config(self) -> ModelConfig:
        return self.weights.config

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.folder.path / name for name in (MANIFEST, *self.folder.checksums))

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise AneLlamaError(
                f"{self.folder.path} carries no tokenizer. Name one with `tokenizer`."
            )
        return self.tokenizer


def pack(matrices: Mapping[str, Matrix], **others: Tensor | None) -> dict[str, Tensor]:
    tensors = dict(others)
    for name, matrix in matrices.items():
        values = matrix.values
        if matrix.bits == 4:  # two to a byte, in one run, since a row may have an odd length
            codes = torch.nn.functional.pad(values.cpu().flatten() + 8, (0, values.numel() % 2)).to(
                torch.uint8
            )
            tensors[f"{name}.shape"], values = (
                torch.tensor(values.shape),
                codes[::2] + codes[1::2] * 16,
            )
        table = (
            None if matrix.table is None else matrix.table.clone()
        )  # safetensors refuses shared memory
        parts = {
            "values": values,
            "scales": matrix.scales,
            "bias": matrix.bias,
            "zeros": matrix.zeros,
            "table": table,
        }
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def pack_layer(layer: Layer) -> dict[str, Tensor]:
    return pack(
        {name: getattr(layer, name) for name in LINEARS},
        **{name: getattr(layer, name) for name in _GAINS},
    )


def pack_head(head: Head) -> dict[str, Tensor]:
    whitening = {"whitening": head.whitening} if head.whitening else {}
    return pack({str(i): block for i, block in enumerate(head.blocks)} | whitening, gain=head.gain)


def _matrix(tensors: Mapping[str, Tensor], name: str) -> Matrix:
    scales, bias, zeros, table = (
        tensors.get(f"{name}.{part}") for part in ("scales", "bias", "zeros", "table")
    )
    values, bits = tensors[f"{name}.values"], 8 if table is None else len(table).bit_length() - 1
    if (shape := tensors.get(f"{name}.shape")) is not None:
        codes = torch.stack([values & 15, values >> 4], 1).view(torch.int8).sub_(8)
        values, bits = codes.flatten()[: int(shape.prod())].view(shape.tolist()), 4
    return Matrix(values, bias, scales, None if scales is None else bits, zeros, table)


def stored_embedding(folder: Folder) -> Matrix:
    return _matrix(folder.read(EMBEDDING), "table")


def stored_layer(folder: Folder, index: int) -> Layer:
    tensors = folder.read(layer_file(index))
    parts: dict[str, Any] = {name: _matrix(tensors, name) for name in LINEARS}
    parts |= {name: tensors.get(name) for name in _GAINS}
    return Layer(
        **parts,
        rope=index not in folder.manifest["made_from"]["config"].get("layers_without_rope", ()),
    )


def stored_weights(folder: Folder, config: ModelConfig, residual_scale: float) -> Weights:
    tensors, layers = (
        folder.read(HEAD),
        LayersOnDisk(config.n_layers, partial(stored_layer, folder)),
    )
    blocks = tuple(_matrix(tensors, str(i)) for i in range(-(-config.vocab_size // BLOCK_ROWS)))
    head = Head(
        blocks,
        tensors.get("gain"),
        _matrix(tensors, "whitening") if "whitening.values" in tensors else None,
    )
    return Weights(config, stored_embedding(folder), layers, head, residual_scale)


def missing_files(folder: Folder) -> list[str]:
    """Of those that lowering needs, the ones not yet made or since damaged."""
    made_from = folder.manifest["made_from"]
    layers = map(layer_file, range(made_from["config"]["n_layers"]))
    names = [
        *([TOKENIZER] if made_from["tokenizer"] else []),
        NGRAM_TABLE,
        EMBEDDING,
        *layers,
        HEAD,
    ]
    return [name for name in names if not folder.has(name)]


def is_complete(folder: Folder) -> bool:
    return bool(folder.manifest.get("result")) and not missing_files(folder)


def read_quantized(folder: Folder, tokenizer: Tokenizer | None) -> Quantized:
    made_from, result = (frozen(folder.manifest[key]) for key in ("made_from", "result"))
    config = ModelConfig.from_json(made_from["config"])
    return Quantized(
        folder,
        stored_weights(folder, config, result["residual_scale"]),
        Recipe(**made_from["recipe"]),
        Quantization(**result["quantization"]),
        result["quality"] and Quality(**result["quality"]),
        result["fp16_loss"] and Quality(**result["fp16_loss"]),
        result["fingerprint"],
        result["warning"],
        tokenizer,
        read_bytes(folder.path / NGRAM_TABLE),
    )


def open_source(
    source: str | Path,
    params: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    rope_scale_factor: float | None = None,
    adapter: str | Path | None = None,
) -> Checkpoint | Quantized:
    """What `checkpoint` names: a float checkpoint, or a finished weights folder."""
    if not is_weights_folder(path := Path(source)):
        return open_checkpoint(
            source,
            params,
            tokenizer=tokenizer,
            rope_scale_factor=rope_scale_factor,
            adapter=adapter,
        )
    if adapter is not None:
        raise AneLlamaError(
            "`adapter` is merged before quantizing, and this is a weights folder. Give the float base."
        )
    if rope_scale_factor is not None:
        raise AneLlamaError(
            "`rope_scale_factor` has no effect on a weights folder, whose RoPE is settled. Leave it out."
        )
    folder = Folder(path)
    if (path / LOCK).exists():
        with suppress(
            OSError
        ):  # a folder that we cannot write is not in our cache, so nothing will drop it
            folder.lock(alone=False)
            os.utime(path / LOCK)
    again = "Run the export that made it again, which will go on from what is there."
    with ExitStack() as on_failure:
        on_failure.callback(folder.close)  # that export will need the lock
        folder.load()
        if not folder.manifest["result"]:
            raise AneLlamaError(f"the weights folder {path} is not finished. {again}")
        if missing := missing_files(folder):
            raise AneLlamaError(f"{path / missing[0]} is missing or damaged. {again}")
        on_failure.pop_all()
    stored = unpack_tokenizer(read_bytes(path / TOKENIZER)) if folder.has(TOKENIZER) else None
    quantized = read_quantized(folder, None)
    if params:
        check_params(params, quantized.config)
    return replace(
        quantized, tokenizer=choose_tokenizer(tokenizer, stored, path, quantized.config.vocab_size)
    )


def weights_of(source: Checkpoint | Quantized) -> Weights:
    return source.weights if isinstance(source, Quantized) else read_weights(source)
