"""Rounding that passes each weight's error on to the weights not yet rounded (GPTQ).

The loss is tr(G E H Eᵀ) for the error E. H, the second moment of the inputs, steers error along a row;
G, that of the loss's gradient at the outputs, steers it from one block of rows to the next.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra
from ane_llama.model.weights import Matrix, stack
from ane_llama.quantization.grid import Grid

_BLOCK, _PANEL = 32, 256


def cholesky_(moment: Tensor) -> Tensor:
    """The lower factor, in the moment's own memory: one moment of a 3B model is 268 MB."""
    return linear_algebra(lambda columns: torch.linalg.cholesky(columns, out=columns), moment.T)


def padding(moment: Tensor, amount: Tensor) -> Tensor:
    # The relative part keeps a factorization stable beside the sink token's huge activations.
    return 1e-4 * moment.diagonal() + amount.clamp(min=1e-20)


@dataclass(frozen=True)
class HessianFactor:
    """A moment as U diag(costs) Uᵀ, with U unit upper triangular and the heaviest channels first."""

    order: Tensor
    carry: Tensor  # Uᵀ: row j holds what each earlier error adds to channel j
    costs: Tensor

    @staticmethod
    def of(moment: Tensor, added: Tensor | float = 0.0) -> "HessianFactor":
        """`added` goes on the diagonal."""
        diagonal = moment.diagonal() + added
        rising = diagonal.argsort(stable=True)
        ordered = torch.empty_like(moment, memory_format=torch.contiguous_format)
        for rows, target in zip(rising.split(_PANEL), ordered.split(_PANEL), strict=True):
            target.copy_(moment[rows].gather(1, rising.expand(len(rows), -1)))
        ordered.diagonal().copy_(diagonal[rising])
        carry = cholesky_(ordered).T.flip(0, 1)
        pivots = carry.diagonal().clone()
        return HessianFactor(rising.flip(0), carry.div_(pivots[:, None]), pivots.square())

    @staticmethod
    def damped(moment: Tensor, share: float) -> "HessianFactor":
        """Padded by a share of the typical entry of its diagonal."""
        return HessianFactor.of(moment, padding(moment, share * moment.diagonal().median()))


def _sweep_panel(
    grid: Grid,
    targets: Tensor,
    errors: Tensor,
    steps: Tensor,
    carry: Tensor,
    zeros: Tensor | None = None,
) -> Tensor:
    """A run of inputs, on the CPU: it is many tiny operations. Each target becomes what its rounding misses it by."""
    codes = torch.empty_like(targets, dtype=torch.int8)
    target, error, code, step, carried = (t.numpy() for t in (targets, errors, codes, steps, carry))
    zero = [None] * len(targets) if zeros is None else zeros.numpy()
    for start in range(0, len(targets), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets[block].addmm_(carry[block, :start], errors[:start])
        for j in range(start, min(start + _BLOCK, len(targets))):
            target[j] += carried[j, start:j] @ error[start:j]
            code[j], levels = grid.snap_row(target[j] / step[j], zero[j])
            error[j] -= (rounded := levels * step[j])
            target[j] -= rounded
    return codes


def _sweep(
    weight: Tensor, hessian: HessianFactor, grid: Grid, steps: Tensor, *zeros: Tensor
) -> tuple[Tensor, Tensor]:
    """Round [inputs, rows] one input at a time. Returns the codes, and each row's loss."""
    errors, codes, losses = (
        weight.clone(),
        torch.empty_like(weight, dtype=torch.int8),
        torch.zeros_like(weight[0]),
    )
    for start in range(0, len(weight), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = (
            weight[panel] + hessian.carry[panel, :start] @ errors[:start]
            if start
            else weight[panel].clone()
        )
        given = (
            targets,
            errors[panel],
            steps[panel],
            hessian.carry[panel, panel],
            *(z[panel] for z in zeros),
        )
        targets, own, *rest = (tensor.cpu() for tensor in given)
        codes[panel] = _sweep_panel(grid, targets, own, *rest).to(weight.device)
        errors[panel] = own.to(weight.device)
        losses += hessian.costs[panel] @ targets.square_().to(weight.device)
    return codes, losses


def _round_rows(weight: Tensor, hessian: HessianFactor, grid: Grid, tries: int) -> Matrix:
    """Try several scales for each row, side by side, and keep the one whose rounding loses least."""
    (rows, width), unsorted = weight.shape, hessian.order.argsort()

    def by_input(values: Tensor) -> Tensor:
        return (
            values.T[hessian.order // grid.group_size]
            if grid.group_size
            else values.T.expand(width, -1)
        )

    plain, zeros = grid.fitted(weight, hessian.costs[unsorted])
    # Carried errors widen a row's values, so its best scale is a little over the plain one.
    factors = torch.linspace(0.94, 1.26, tries + 2, device=weight.device)[1:-1]
    scales = grid.storable(plain * factors[:, None, None]).flatten(0, 1)
    grids = [scales] if zeros is None else [scales, zeros.repeat(tries, 1)]
    codes, losses = _sweep(
        weight.T.contiguous()[hessian.order].repeat(1, tries), hessian, grid, *map(by_input, grids)
    )
    best = losses.view(tries, rows).argmin(0) * rows + torch.arange(rows, device=weight.device)
    return grid.matrix(codes[:, best][unsorted].T.contiguous(), None, scales[best], zeros)


def round_matrix(
    matrix: Matrix,
    inputs: HessianFactor,
    grid: Grid,
    tries: int,
    between: HessianFactor | None = None,
    blocks: int = 4,
) -> Matrix:
    """Quantize a matrix. `between` is G, where it is known."""
    weight = matrix.dense()
    if between is None:
        runs = weight.split(max(min(8192, 2**23 // weight.shape[1]) // tries, 1))
        return replace(
            stack([_round_rows(run, inputs, grid, tries) for run in runs]), bias=matrix.bias
        )

    errors, start, done = torch.empty_like(weight), 0, []
    for rows in between.order.chunk(blocks):
        carry = between.carry[start : start + len(rows)]
        # Rows of one block are rounded together, so the block takes the earlier errors as a whole.
        within = carry[:, start : start + len(rows)]
        solve = partial(torch.linalg.solve_triangular, upper=False)
        shift = linear_algebra(solve, within, carry[:, :start] @ errors[:start]) if start else 0
        done.append(_round_rows(weight[rows] + shift, inputs, grid, tries))
        errors[start : start + len(rows)] = weight[rows] - done[-1].dense()
        start += len(rows)
    return replace(stack(done)[between.order.argsort()], bias=matrix.bias)
