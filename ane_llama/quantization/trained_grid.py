"""Weights that already lie on a 4-bit per-channel grid, as quantization-aware training leaves them."""

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS, Checkpoint
from ane_llama.model.weights import Head, Matrix, read_layer
from ane_llama.quantization.grid import Grid

_SLACK = 2.0**-7  # relative: a weight and its row's peak may each have been rounded to bfloat16


def _integers(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """Codes and scales, if every row is a multiple of whole numbers from -8 to 7."""
    peaks = weight.abs().amax(1, keepdim=True)
    relative, codes = weight / peaks.clamp(min=1e-30), torch.zeros_like(weight)
    left = torch.arange(len(weight))
    for top in range(1, 9):  # the row's peak, in steps
        exact = relative[left] * top
        whole = exact.round()
        fits = (((exact - whole).abs() <= _SLACK * whole.abs() + 1e-4) & (whole < 8)).all(1)
        codes[left[fits]], left = whole[fits], left[~fits]
    if len(left):
        return None
    return codes, (weight * codes).sum(1, keepdim=True) / codes.square().sum(1, keepdim=True).clamp(min=1)


def on_grid(matrix: Matrix, grid: Grid) -> Matrix | None:
    """The matrix with its own integers, in the form of `grid`."""
    if not _integers(matrix[:8].dense()) or not (found := _integers(matrix.dense())):
        return None
    codes, scales = found
    scales = grid.storable(scales).expand(grid.groups(codes).shape[:2]).contiguous()
    return Matrix(codes.to(torch.int8), matrix.bias, scales, grid.bits)


def trained_for_4_bits(checkpoint: Checkpoint) -> bool:
    """Judged by a middle layer: some recipes spare the first and the last."""
    layer = read_layer(checkpoint, checkpoint.config.n_layers // 2)
    rows = (getattr(layer, name).values[:32] for name in LINEARS)
    return sum(bool(weight.any() and _integers(weight)) for weight in rows) > len(LINEARS) / 2


def kept(matrix: Matrix, grid: Grid) -> Matrix:
    """What was not trained for the grid gets 8 bits: with no rotation, 4 would ruin it."""
    return on_grid(matrix, grid) or Grid(8).nearest(matrix)


def kept_head(head: Head, grid: Grid) -> Head:
    blocks = [on_grid(block, grid) for block in head.blocks]
    if all(blocks):
        return Head(tuple(filter(None, blocks)), head.gain)
    # Softmax ignores what all rows share, and without it they round more finely.
    centre = sum(block.dense().sum(0) for block in head.blocks) / sum(map(len, head.blocks))
    return Head(tuple(Grid(8).nearest(Matrix(block.dense() - centre)) for block in head.blocks), head.gain)
