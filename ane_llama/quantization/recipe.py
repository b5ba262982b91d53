"""From float weights to the ones that are exported: left float, rounded to nearest, or calibrated."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ane_llama.errors import AneLlamaError
from ane_llama.model.weights import Head, Matrix, Weights, read_head, stack
from ane_llama.progress import track
from ane_llama.quantization.calibration import Calibration
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.sensitivity import Sensitivity
from ane_llama.quantization.source import Source


def _narrow(name: str, matrix: Matrix, dtype: torch.dtype) -> Matrix:
    values = matrix.values.to(dtype)
    if not torch.stack(values.aminmax()).isfinite().all():
        raise AneLlamaError(f"{name} outgrows fp16 once its norm's weight is folded in. Use --dtype fp32.")
    return replace(matrix, values=values)


def embedding_table(source: Source, grid: Grid | None, dtype: torch.dtype) -> Matrix:
    blocks = source.embedding_blocks()
    return stack([grid.nearest(b) if grid else _narrow("the embedding", b, dtype) for b in blocks])


def _indices(source: Source, label: str) -> Iterable[int]:
    count = source.checkpoint.config.n_layers
    return track(range(count), label, count)


def _weights(source: Source, embedding: Matrix, layers: Iterable, head: Head) -> Weights:
    return Weights(source.checkpoint.config, embedding, tuple(layers), head, source.plain.residual_scale)


def unquantized(source: Source, embedding: Matrix, dtype: torch.dtype) -> Weights:
    layers = [
        source.layer(i).folded().map(lambda name, matrix: _narrow(f"a layer's {name}", matrix, dtype))
        for i in _indices(source, "Preparing")
    ]
    head = Head(tuple(_narrow("the head", block, dtype) for block in source.head_blocks()), None)
    return _weights(source, embedding, layers, head)


def nearest(source: Source, embedding: Matrix, grid: Grid) -> Weights:
    """The norms' gains stay ops of their own: folded in, they would crowd out the small weights."""
    layers = [source.layer(i).map(lambda _, matrix: grid.nearest(matrix)) for i in _indices(source, "Rounding")]
    head = read_head(source.checkpoint)
    return _weights(source, embedding, layers, Head(tuple(map(grid.nearest, head.blocks)), head.gain))


def calibrated(
    source: Source, embedding: Matrix, grids: Mapping[str, Grid], tokens: Tensor, sensitivity: Sensitivity
) -> Weights:
    calibration = Calibration(source, embedding, tokens, sensitivity, grids)
    layers = [calibration.layer(i) for i in _indices(source, "Quantizing")]
    return _weights(source, embedding, layers, calibration.head())
