"""Weights that already lie on a 4-bit per-channel grid, as quantization-aware training leaves them."""

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS, Checkpoint
from ane_llama.model.reference import Reference, final_states
from ane_llama.model.weights import Head, Matrix, Weights, read_layer
from ane_llama.quantization.gptq import HessianFactor, round_matrix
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
    return codes, (weight * codes).sum(1, keepdim=True) / codes.square().sum(1, keepdim=True).clamp(
        min=1
    )


def on_grid(matrix: Matrix, grid: Grid) -> Matrix | None:
    """The matrix with its own integers, in the form of `grid`."""
    if not _integers(matrix[:8].dense()) or not (found := _integers(matrix.dense())):
        return None
    codes, scales = found
    scales = grid.storable(scales).expand(grid.groups(codes).shape[:2]).contiguous()
    table = torch.arange(-8.0, 8) if grid.tabled else None
    return Matrix(codes.to(torch.int8), matrix.bias, scales, grid.bits, table=table)


def trained_for_4_bits(checkpoint: Checkpoint) -> bool:
    """Judged by a middle layer: some recipes spare the first and the last."""
    layer = read_layer(checkpoint, checkpoint.config.n_layers // 2)
    rows = (getattr(layer, name).values[:32] for name in LINEARS)
    return sum(bool(weight.any() and _integers(weight)) for weight in rows) > len(LINEARS) / 2


def kept(matrix: Matrix, grid: Grid) -> Matrix:
    """What was not trained for the grid gets 8 bits: with no rotation, 4 would ruin it."""
    return on_grid(matrix, grid) or Grid(8).nearest(matrix)


@torch.no_grad()
def kept_head(weights: Weights, grid: Grid, tokens: Tensor) -> Head:
    """A head that is not on the grid is calibrated to 8 bits: to nearest, it alone costs SmolLM2 a KL of 0.002."""
    head = weights.head
    blocks = [on_grid(block, grid) for block in head.blocks]
    if all(blocks):
        return Head(tuple(filter(None, blocks)), head.gain)
    assert head.gain is not None
    # Softmax ignores what all rows share. And half of the norm's gain moves in, which evens out the inputs.
    centre = sum(block.dense().sum(0) for block in head.blocks) / sum(map(len, head.blocks))
    spread = torch.stack([(block.dense() - centre).norm(dim=0) for block in head.blocks]).norm(
        dim=0
    )
    shift = (head.gain.abs() / spread.clamp(min=1e-30)).sqrt()
    shift = (shift / shift.median().clamp(min=1e-30)).clamp(1 / 16, 16)
    inputs = (
        Reference(weights.config)
        .norm(final_states(weights, tokens), head.gain / shift)[:, 1:]
        .flatten(0, 1)
    )
    moment = inputs.T @ inputs
    hessian = HessianFactor.damped(moment, 1)
    shifted = (Matrix((block.dense() - centre) * shift) for block in head.blocks)
    return Head(
        tuple(round_matrix(block, hessian, Grid(8), 1) for block in shifted), head.gain / shift
    )
