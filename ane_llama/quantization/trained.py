"""Weights from quantization-aware training: already 4-bit integers times a scale per row."""

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, read_layer
from ane_llama.model.matrix import Matrix
from ane_llama.model.reference import Reference, final_states
from ane_llama.model.weights import Head, Weights
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.rounding import in_groups, nearest, storable
from ane_llama.quantization.scheme import EIGHT_BIT, Scheme

_SLACK = 2.0**-7  # relative: a weight and its row's peak may each have been rounded to bfloat16
_TOP = 8  # codes run from -8 to 7
_QUICK_ROWS, _JUDGED_ROWS = 8, 32
_LARGEST_SHIFT = 16


def _integers(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """Codes and scales, if every row is a multiple of 4-bit integers."""
    relative = weight / weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
    codes, left = torch.zeros_like(weight), torch.arange(len(weight))
    for peak in range(1, _TOP + 1):  # the row's largest size, in steps
        exact = relative[left] * peak
        whole = exact.round()
        near = (exact - whole).abs() <= _SLACK * whole.abs() + 1e-4
        fits = (near & (whole < _TOP)).all(1)
        codes[left[fits]] = whole[fits]
        left = left[~fits]
    if len(left):
        return None
    squares = codes.square().sum(1, keepdim=True).clamp(min=1)
    return codes, (weight * codes).sum(1, keepdim=True) / squares


def with_own_integers(matrix: Matrix, scheme: Scheme) -> Matrix | None:
    """The matrix in the form of `scheme` with no rounding, if it was trained for that."""
    found = _integers(matrix[:_QUICK_ROWS].dense()) and _integers(matrix.dense())
    if not found:
        return None
    codes, scales = found
    scales = storable(scales, scheme).expand(in_groups(codes, scheme).shape[:2]).contiguous()
    table = torch.arange(-_TOP, _TOP, dtype=torch.float32) if scheme.tabled else None
    return Matrix(codes.to(torch.int8), matrix.bias, scales, scheme.bits, table=table)


def trained_for_4_bits(checkpoint: Checkpoint) -> bool:
    """Judged by a middle layer: some recipes spare the first and the last."""
    matrices = read_layer(checkpoint, checkpoint.config.n_layers // 2).matrices.values()
    samples = [matrix.values[:_JUDGED_ROWS] for matrix in matrices]
    trained = [rows for rows in samples if rows.any() and _integers(rows)]
    return len(trained) > len(samples) / 2


def kept(matrix: Matrix, scheme: Scheme) -> Matrix:
    """What was not trained for 4 bits gets 8: with no rotation, 4 would ruin it."""
    return with_own_integers(matrix, scheme) or nearest(matrix, EIGHT_BIT)


@torch.no_grad()
def kept_head(weights: Weights, scheme: Scheme, tokens: Tensor) -> Head:
    """A head that was not trained for it is calibrated to 8 bits.

    Rounded to nearest, it alone costs a 135M model a KL of 0.002.
    """
    head = weights.head
    own = [with_own_integers(block, scheme) for block in head.blocks]
    if all(own):
        return Head(tuple(filter(None, own)), head.gain)
    assert head.gain is not None
    centre = sum(block.dense().sum(0) for block in head.blocks) / weights.config.vocab_size
    spreads = [(block.dense() - centre).norm(dim=0) for block in head.blocks]
    spread = torch.stack(spreads).norm(dim=0)
    # Half of the norm's gain moves into the rows, which evens out the inputs.
    shift = (head.gain.abs() / spread.clamp(min=1e-30)).sqrt()
    shift = (shift / shift.median().clamp(min=1e-30)).clamp(1 / _LARGEST_SHIFT, _LARGEST_SHIFT)
    gain = head.gain / shift

    normed = Reference(weights.config).norm(final_states(weights, tokens), gain)
    inputs = normed[:, 1:].flatten(0, 1)
    hessian = HessianFactor.damped(inputs.T @ inputs, 1)
    shifted = (Matrix((block.dense() - centre) * shift) for block in head.blocks)
    blocks = tuple(round_matrix(block, hessian, EIGHT_BIT, tries=1) for block in shifted)
    return Head(blocks, gain, centre=Matrix((centre * shift)[None]))
