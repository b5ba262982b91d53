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
from ane_llama.quantization.transforms import FloatWeights


def _narrow(name: str, matrix: Matrix, dtype: torch.dtype) -> Matrix:
    values = matrix.values.to(dtype)
    if not torch.stack(values.aminmax()).isfinite().all():
        raise AneLlamaError(f"{name} outgrows fp16 once its norm's weight is folded in. Use --dtype fp32.")
    return replace(matrix, values=values)


def embedding_table(floats: FloatWeights, grid: Grid | None, dtype: torch.dtype) -> Matrix:
    blocks = floats.embedding_blocks()
    return stack([grid.nearest(b) if grid else _narrow("the embedding", b, dtype) for b in blocks])


def _indices(floats: FloatWeights, label: str) -> Iterable[int]:
    count = floats.checkpoint.config.n_layers
    return track(range(count), label, count)


def _weights(floats: FloatWeights, embedding: Matrix, layers: Iterable, head: Head) -> Weights:
    return Weights(floats.checkpoint.config, embedding, tuple(layers), head, floats.reference.residual_scale)


def unquantized(floats: FloatWeights, embedding: Matrix, dtype: torch.dtype) -> Weights:
    layers = [
        floats.layer(i).folded().map(lambda name, matrix: _narrow(f"a layer's {name}", matrix, dtype))
        for i in _indices(floats, "Preparing")
    ]
    head = Head(tuple(_narrow("the head", block, dtype) for block in floats.head_blocks()), None)
    return _weights(floats, embedding, layers, head)


def nearest(floats: FloatWeights, embedding: Matrix, grid: Grid) -> Weights:
    """The norms' gains stay ops of their own: folded in, they would crowd out the small weights."""
    layers = [floats.layer(i).map(lambda _, matrix: grid.nearest(matrix)) for i in _indices(floats, "Rounding")]
    head = read_head(floats.checkpoint)
    return _weights(floats, embedding, layers, Head(tuple(map(grid.nearest, head.blocks)), head.gain))


def calibrated(
    floats: FloatWeights, embedding: Matrix, grids: Mapping[str, Grid], tokens: Tensor, sensitivity: Sensitivity
) -> Weights:
    calibration = Calibration(floats, embedding, tokens, sensitivity, grids)
    layers = [calibration.layer(i) for i in _indices(floats, "Quantizing")]
    return _weights(floats, embedding, layers, calibration.head())
