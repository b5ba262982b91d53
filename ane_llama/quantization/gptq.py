"""Rounding that passes each weight's error on to the weights not yet rounded (GPTQ).

The loss is tr(G E H Eᵀ) for the error E. H, the second moment of the inputs, steers error along a row;
G, that of the loss's gradient at the outputs, steers it from one block of rows to the next.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra
from ane_llama.model.weights import Matrix
from ane_llama.quantization.grid import Grid

_BLOCK, _PANEL = 32, 256


def cholesky_(moment: Tensor) -> Tensor:
    """The lower factor, in the moment's own memory: one moment of a 3B model is 268 MB."""
    return linear_algebra(lambda columns: torch.linalg.cholesky(columns, out=columns), moment.T)


@dataclass(frozen=True)
class HessianFactor:
    """A moment as U diag(costs) Uᵀ, with U unit upper triangular and the heaviest channels first."""

    order: Tensor
    carry: Tensor  # Uᵀ: row j holds what each earlier error adds to channel j
    costs: Tensor

    @staticmethod
    def of(moment: Tensor, padding: Tensor | float = 0.0) -> "HessianFactor":
        """`padding` is added to the diagonal."""
        diagonal = moment.diagonal() + padding
        rising = diagonal.argsort(stable=True)
        ordered = torch.empty_like(moment, memory_format=torch.contiguous_format)
        for rows, target in zip(rising.split(_PANEL), ordered.split(_PANEL), strict=True):
            target.copy_(moment[rows].gather(1, rising.expand(len(rows), -1)))
        ordered.diagonal().copy_(diagonal[rising])
        carry = cholesky_(ordered).T.flip(0, 1)
        pivots = carry.diagonal().clone()
        return HessianFactor(rising.flip(0), carry.div_(pivots[:, None]), pivots.square())


def _sweep_panel(targets: Tensor, errors: Tensor, steps: Tensor, carry: Tensor, top: int) -> Tensor:
    """A run of inputs, on the CPU: it is many tiny operations, which numpy starts faster than torch or a GPU."""
    codes = torch.empty_like(targets)
    target, error, code, step, carried = (t.numpy() for t in (targets, errors, codes, steps, carry))
    for start in range(0, len(targets), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets[block].addmm_(carry[block, :start], errors[:start])
        for j in range(start, min(start + _BLOCK, len(targets))):
            target[j] += carried[j, start:j] @ error[start:j]
            np.minimum(np.maximum(np.rint(target[j] / step[j]), -top), top - 1, out=code[j])
            error[j] -= code[j] * step[j]
    return codes


def _sweep(weight: Tensor, steps: Tensor, hessian: HessianFactor, top: int) -> tuple[Tensor, Tensor]:
    """Round [inputs, rows] one input at a time. Returns the codes, and each row's loss."""
    errors, codes, losses = weight.clone(), torch.empty_like(weight, dtype=torch.int8), torch.zeros_like(weight[0])
    for start in range(0, len(weight), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = weight[panel] + hessian.carry[panel, :start] @ errors[:start] if start else weight[panel].clone()
        targets, own, step, carry = (
            t.cpu() for t in (targets, errors[panel], steps[panel], hessian.carry[panel, panel])
        )
        rounded = _sweep_panel(targets, own, step, carry, top)
        errors[panel], codes[panel] = own.to(weight.device), rounded.to(weight.device, torch.int8)
        losses += hessian.costs[panel] @ targets.addcmul_(rounded, step, value=-1).square_().to(weight.device)
    return codes, losses


def _clipped_scales(weight: Tensor, grid: Grid) -> Tensor:
    """The scales with the least squared error when rounding to nearest."""
    shares = torch.linspace(1, 0.4 if grid.bits == 4 else 0.9, 9, device=weight.device)
    best = []
    for rows in weight.split(max(2**14 // weight.shape[1], 1) if weight.is_cpu else 512):  # to stay in the CPU's cache
        scales = grid.peak_scales(rows) * shares[:, None, None]
        exact = grid.groups(rows) / scales[..., None]
        losses = torch.linalg.vector_norm(exact.round().clamp_(-grid.top, grid.top - 1).sub_(exact), dim=3) * scales
        best.append(scales.gather(0, losses.argmin(0, keepdim=True))[0])
    return torch.cat(best)


def _round_rows(weight: Tensor, hessian: HessianFactor, grid: Grid, tries: int) -> tuple[Tensor, Tensor]:
    """Try several scales for each row, side by side, and keep the one whose rounding loses least."""
    rows, width = weight.shape
    # Carried errors widen a row's values, so its best scale is a little over the plain one.
    factors = torch.linspace(0.94, 1.26, tries + 2, device=weight.device)[1:-1]
    scales = grid.storable(_clipped_scales(weight, grid) * factors[:, None, None]).flatten(0, 1)
    steps = scales.T[hessian.order // grid.group_size] if grid.group_size else scales.T.expand(width, -1)
    codes, losses = _sweep(weight.T.contiguous()[hessian.order].repeat(1, tries), steps, hessian, grid.top)
    best = losses.view(tries, rows).argmin(0) * rows + torch.arange(rows, device=weight.device)
    return codes[:, best][hessian.order.argsort()].T, scales[best]


def round_matrix(
    matrix: Matrix, inputs: HessianFactor, grid: Grid, tries: int, between: HessianFactor | None = None, blocks: int = 4
) -> Matrix:
    """Quantize a matrix. `between` is G, where it is known."""
    weight = matrix.dense()
    codes = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scales = weight.new_empty(grid.groups(weight).shape[:2])
    if between is None:
        for rows in torch.arange(len(weight), device=weight.device).split(
            max(min(8192, 2**23 // weight.shape[1]) // tries, 1)
        ):
            codes[rows], scales[rows] = _round_rows(weight[rows], inputs, grid, tries)
        return Matrix(codes, matrix.bias, scales, grid.bits)

    errors, start = torch.empty_like(weight), 0
    for rows in between.order.chunk(blocks):
        carry = between.carry[start : start + len(rows)]
        # Rows of one block are rounded together, so the block takes the earlier errors as a whole.
        within = carry[:, start : start + len(rows)]
        solve = partial(torch.linalg.solve_triangular, upper=False)
        shift = linear_algebra(solve, within, carry[:, :start] @ errors[:start]) if start else 0
        codes[rows], scales[rows] = _round_rows(weight[rows] + shift, inputs, grid, tries)
        errors[start : start + len(rows)] = weight[rows] - Matrix(codes[rows], None, scales[rows]).dense()
        start += len(rows)
    return Matrix(codes, matrix.bias, scales, grid.bits)
