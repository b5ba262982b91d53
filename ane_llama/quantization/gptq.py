"""Rounding that passes each weight's error on to the weights not yet rounded (GPTQ).

The loss is tr(G E H Eᵀ) for the error E. H, the second moment of the inputs, steers error along a row;
G, that of the loss's gradient at the outputs, steers it from one block of rows to the next.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.weights import Matrix
from ane_llama.quantization.grid import Grid

_BLOCK = 32


@dataclass(frozen=True)
class HessianFactor:
    """A moment as U diag(costs) Uᵀ, with U unit upper triangular and the heaviest channels first."""

    order: Tensor
    carry: Tensor  # Uᵀ: row j holds what each earlier error adds to channel j
    costs: Tensor

    @staticmethod
    def of(moment: Tensor) -> "HessianFactor":
        rising = moment.diagonal().argsort(stable=True)
        upper = torch.linalg.cholesky(moment[rising][:, rising]).flip(0, 1)
        pivots = upper.diagonal().clone()
        return HessianFactor(rising.flip(0), upper.div_(pivots).T.contiguous(), pivots.square())


def _sweep(weight: Tensor, steps: Tensor, hessian: HessianFactor, top: int) -> tuple[Tensor, Tensor]:
    """Round [inputs, rows] one input at a time. Returns the codes, and each row's loss."""
    targets, errors, codes = weight.clone(), weight.clone(), torch.empty_like(weight)
    # The inner loop is many tiny operations, which numpy starts several times faster than torch.
    target, error, code, step, carry = (t.numpy() for t in (targets, errors, codes, steps, hessian.carry))
    for start in range(0, len(weight), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets[block].addmm_(hessian.carry[block, :start], errors[:start])
        for j in range(start, min(start + _BLOCK, len(weight))):
            target[j] += carry[j, start:j] @ error[start:j]
            np.minimum(np.maximum(np.rint(target[j] / step[j]), -top), top - 1, out=code[j])
            error[j] -= code[j] * step[j]
    return codes, hessian.costs @ targets.addcmul_(codes, steps, value=-1).square_()


def _clipped_scales(weight: Tensor, grid: Grid) -> Tensor:
    """The scales with the least squared error when rounding to nearest."""
    peak = grid.peak_scales(weight)
    best, least = peak, torch.full_like(peak, torch.inf)
    for share in torch.linspace(1, 0.4 if grid.bits == 4 else 0.9, 9).tolist():
        scales = peak * share
        error = grid.groups(grid.codes(weight, scales)).mul_(scales[..., None]).sub_(grid.groups(weight))
        loss = error.square_().sum(2)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best


def _round_rows(weight: Tensor, hessian: HessianFactor, grid: Grid, tries: int) -> tuple[Tensor, Tensor]:
    """Try several scales for each row, side by side, and keep the one whose rounding loses least."""
    rows, width = weight.shape
    # Carried errors widen a row's values, so its best scale is a little over the plain one.
    factors = torch.linspace(0.94, 1.26, tries + 2)[1:-1]
    scales = grid.storable(_clipped_scales(weight, grid) * factors[:, None, None]).flatten(0, 1)
    steps = scales.T[hessian.order // grid.group_size] if grid.group_size else scales.T.expand(width, -1)
    codes, losses = _sweep(weight.T[hessian.order].repeat(1, tries), steps, hessian, grid.top)
    best = losses.view(tries, rows).argmin(0) * rows + torch.arange(rows)
    return codes[:, best][hessian.order.argsort()].T.to(torch.int8), scales[best]


def round_matrix(
    matrix: Matrix, inputs: HessianFactor, grid: Grid, tries: int, outputs: Tensor | None = None, blocks: int = 4
) -> Matrix:
    """Quantize a matrix. `outputs` is G, where it is known."""
    weight = matrix.dense()
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(grid.groups(weight).shape[:2])
    if outputs is None:
        for rows in torch.arange(len(weight)).split(max(8192 // tries, 1)):
            codes[rows], scales[rows] = _round_rows(weight[rows], inputs, grid, tries)
        return Matrix(codes, matrix.bias, scales, grid.bits)

    between = HessianFactor.of(outputs)
    errors, start = torch.empty_like(weight), 0
    for rows in between.order.chunk(blocks):
        carry = between.carry[start : start + len(rows)]
        # Rows of one block are rounded together, so the block takes the earlier errors as a whole.
        within = carry[:, start : start + len(rows)]
        shift = torch.linalg.solve_triangular(within, carry[:, :start] @ errors[:start], upper=False)
        codes[rows], scales[rows] = _round_rows(weight[rows] + shift, inputs, grid, tries)
        errors[start : start + len(rows)] = weight[rows] - Matrix(codes[rows], None, scales[rows]).dense()
        start += len(rows)
    return Matrix(codes, matrix.bias, scales, grid.bits)
