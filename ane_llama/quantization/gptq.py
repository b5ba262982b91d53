"""Rounding that passes each weight's error on to the weights not yet rounded (GPTQ).

The loss is tr(G E H Eᵀ) for the error E. H, the second moment of the inputs, steers error along a
row. G, that of the loss's gradient at the outputs, steers it from one block of rows to the next.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra
from ane_llama.model.matrix import Matrix, stack
from ane_llama.model.products import linear, product
from ane_llama.quantization.rounding import coded, fitted, snap_row, storable
from ane_llama.quantization.scheme import Scheme

_BLOCK, _PANEL = 32, 256
_FACTOR_PANEL = 512
_ROW_BLOCKS = 16  # between which G steers the error
_MOST_ROWS, _MOST_VALUES = 8192, 2**23  # in one sweep, over all its tries
_SCALE_FACTORS = (0.9, 1.12)  # the scales that are tried lie between these, times the fitted one


def _cholesky(moment: Tensor) -> Tensor:
    """The lower factor, in the moment's own memory: one moment of a 3B model is 268 MB.

    It goes a panel of columns at a time, so that nearly all of the work is large products.
    """
    solve = partial(torch.linalg.solve_triangular, upper=False)
    for start in range(0, len(moment), _FACTOR_PANEL):
        end = start + _FACTOR_PANEL
        panel, corner = moment[start:, start:end], moment[start:end, start:end]
        if start:
            panel -= linear(moment[start:, :start].contiguous(), moment[start:end, :start])
        corner.copy_(linear_algebra(torch.linalg.cholesky, corner))
        if end < len(moment):
            below = moment[end:, start:end]
            below.copy_(linear_algebra(solve, corner, below.T).T)
            moment[start:end, end:] = 0
    return moment


def padding(moment: Tensor, amount: Tensor) -> Tensor:
    # The relative part keeps a factorization stable beside the sink token's huge activations.
    return 1e-4 * moment.diagonal() + amount.clamp(min=1e-20)


@dataclass(frozen=True)
class HessianFactor:
    """A moment as U diag(costs) Uᵀ, with U unit upper triangular and heavy channels first."""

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
        carry = _cholesky(ordered).T.flip(0, 1)
        pivots = carry.diagonal().clone()
        return HessianFactor(rising.flip(0), carry.div_(pivots[:, None]), pivots.square())

    @staticmethod
    def damped(moment: Tensor, share: float) -> "HessianFactor":
        """Padded by a share of the typical entry of its diagonal."""
        return HessianFactor.of(moment, padding(moment, share * moment.diagonal().median()))


def _sweep_panel(
    targets: Tensor,
    errors: Tensor,
    steps: Tensor,
    zeros: Tensor | None,
    carry: Tensor,
    scheme: Scheme,
) -> Tensor:
    """Round a run of inputs, on the CPU: it is many tiny operations.

    Each target becomes what its rounding misses it by.
    """
    codes = torch.empty_like(targets, dtype=torch.int8)
    target, error, code, step, carried = (t.numpy() for t in (targets, errors, codes, steps, carry))
    zero = [None] * len(targets) if zeros is None else zeros.numpy()
    for start in range(0, len(targets), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets[block].addmm_(carry[block, :start], errors[:start])
        for j in range(start, min(start + _BLOCK, len(targets))):
            target[j] += carried[j, start:j] @ error[start:j]
            code[j], levels = snap_row(target[j] / step[j], zero[j], scheme)
            rounded = levels * step[j]
            error[j] -= rounded
            target[j] -= rounded
    return codes


def _sweep(
    weight: Tensor, hessian: HessianFactor, scheme: Scheme, steps: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Round [inputs, rows] one input at a time. Returns the codes, and each row's loss."""
    errors = weight.clone()
    codes = torch.empty_like(weight, dtype=torch.int8)
    losses = torch.zeros_like(weight[0])
    for start in range(0, len(weight), _PANEL):
        panel = slice(start, start + _PANEL)
        if start:
            targets = (weight[panel] + product(hessian.carry[panel, :start], errors[:start])).cpu()
        else:
            targets = weight[panel].clone().cpu()
        own_errors = errors[panel].cpu()
        own_zeros = None if zeros is None else zeros[panel].cpu()
        carry = hessian.carry[panel, panel].cpu()
        own_codes = _sweep_panel(targets, own_errors, steps[panel].cpu(), own_zeros, carry, scheme)
        codes[panel] = own_codes.to(weight.device)
        errors[panel] = own_errors.to(weight.device)
        losses += hessian.costs[panel] @ targets.square_().to(weight.device)
    return codes, losses


def _round_rows(weight: Tensor, hessian: HessianFactor, scheme: Scheme, tries: int) -> Matrix:
    """Try several scales for each row, side by side, and keep the one that loses least."""
    rows, width = weight.shape
    unsorted = hessian.order.argsort()

    def by_input(by_group: Tensor) -> Tensor:
        if scheme.group_size:
            return by_group.T[hessian.order // scheme.group_size]
        return by_group.T.expand(width, -1)

    plain, zeros = fitted(weight, hessian.costs[unsorted], scheme)
    factors = torch.linspace(*_SCALE_FACTORS, tries + 2, device=weight.device)[1:-1]
    scales = storable(plain * factors[:, None, None], scheme).flatten(0, 1)
    copies = weight.T.contiguous()[hessian.order].repeat(1, tries)
    their_zeros = None if zeros is None else by_input(zeros.repeat(tries, 1))
    codes, losses = _sweep(copies, hessian, scheme, by_input(scales), their_zeros)
    best = losses.view(tries, rows).argmin(0) * rows + torch.arange(rows, device=weight.device)
    return coded(codes[:, best][unsorted].T.contiguous(), scales[best], zeros, scheme)


def round_matrix(
    matrix: Matrix,
    inputs: HessianFactor,
    scheme: Scheme,
    tries: int,
    outputs: HessianFactor | None = None,
) -> Matrix:
    """Quantize a matrix. `inputs` is H, and `outputs` is G where it is known."""
    weight = matrix.dense()
    if outputs is None:
        at_once = max(min(_MOST_ROWS, _MOST_VALUES // weight.shape[1]) // tries, 1)
        runs = [_round_rows(run, inputs, scheme, tries) for run in weight.split(at_once)]
        return replace(stack(runs), bias=matrix.bias)

    solve = partial(torch.linalg.solve_triangular, upper=False)
    errors, start, blocks = torch.empty_like(weight), 0, []
    for rows in outputs.order.chunk(_ROW_BLOCKS):
        own, targets = slice(start, start + len(rows)), weight[rows]
        if start:
            # Rows of one block are rounded together, so it takes the earlier errors as a whole.
            carried = product(outputs.carry[own, :start], errors[:start])
            targets = targets + linear_algebra(solve, outputs.carry[own, own], carried)
        blocks.append(_round_rows(targets, inputs, scheme, tries))
        errors[own] = weight[rows] - blocks[-1].dense()
        start = own.stop
    return replace(stack(blocks)[outputs.order.argsort()], bias=matrix.bias)
