"""The second moment of a linear's inputs, which tells rounding where errors cancel."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.products import ON_X86, integer_linear, linear, packed
from ane_llama.quantization.gptq import HessianFactor, padding

_STRIP = 512
_EMPHASIZED_ROWS = 128  # in one product, so that all have one shape
_LARGEST_CODE = 90  # what `integer_linear` allows when both sides have the same codes
# A share of the typical input's variance, at this many samples per input. It guards against
# fitting the samples.
_DAMPING = 0.3
_SAMPLES_PER_INPUT = 16
_STABILITY = 1e-5  # of a variance: more than a rotation in float32 can get wrong


def _add_lower_triangle(moment: Tensor, rows: Tensor) -> None:
    """Of XᵀX, in strips: torch has no symmetric product."""
    channels = rows.T.contiguous()
    for start in range(0, len(moment), _STRIP):
        end = start + _STRIP
        moment[start:end, :end] += linear(channels[start:end], channels[:end])


def _add_lower_triangle_in_integers(moment: Tensor, rows: Tensor) -> None:
    """Two to three times as quick. Rounding adds far less to a variance than the damping does."""
    steps = torch.maximum(rows.amax(0), -rows.amin(0)).clamp_(min=1e-30) / _LARGEST_CODE
    channels = (rows / steps).round_().to(torch.int8).T.contiguous()
    unsigned = channels.view(torch.uint8) + _LARGEST_CODE  # it wraps around
    for start in range(0, len(moment), _STRIP):
        strip = slice(start, start + _STRIP)
        weight = packed(channels[strip])
        sums = integer_linear(unsigned[start:], _LARGEST_CODE, weight, steps[strip].clone())
        moment[start:, strip].addcmul_(sums, steps[start:, None])


def _fill_upper_triangle(moment: Tensor) -> None:
    for start in range(_STRIP, len(moment), _STRIP):
        end = start + _STRIP
        moment[:start, start:end] = moment[start:end, :start].T


@dataclass(frozen=True)
class Moment:
    inputs: Tensor  # XᵀX, with each token's emphasis
    energies: Tensor  # each input's sum of squares, over the tokens with no emphasis
    unit: Tensor  # a typical one of those, shrinking as the samples grow

    def after(self, matrix: Tensor) -> "Moment":
        """Of inputs that first pass through a square matrix."""
        inputs = linear(linear(matrix, self.inputs), matrix)
        typical = self.inputs.diagonal().median().clamp(min=1e-30)
        energies = inputs.diagonal()
        return Moment(inputs, energies, self.unit * energies.median() / typical)

    def hessian(self, rotation: InputRotation | None = None) -> HessianFactor:
        """Damped before any rotation, which would spread the outliers into the typical variance."""
        damping = padding(self.inputs, _DAMPING * self.unit)
        if rotation is None:
            return HessianFactor.of(self.inputs, damping)
        rotated = self.inputs.clone()
        rotated.diagonal().add_(damping)
        for side in (rotated, rotated.T):
            for strip in side.split(_STRIP):
                strip.copy_(rotation(strip))
        return HessianFactor.of(rotated, _STABILITY * rotated.diagonal())


class MomentSum:
    """Takes the samples a chunk at a time."""

    def __init__(self, width: int, device: torch.device):
        self._plain = torch.zeros(width, width, device=device)
        self._tokens = 0
        # Kept apart, since they would set the integers' range and the damping.
        self._emphasized: list[Tensor] = []

    def add(self, inputs: Tensor, emphasis: Tensor) -> None:
        """They are [sequences, length, width] and [sequences, length]."""
        emphasis = emphasis.to(inputs.device)
        is_plain = emphasis == 1
        self._emphasized.append(inputs[~is_plain] * emphasis[~is_plain].sqrt()[:, None])
        self._tokens += emphasis.numel()
        in_integers = ON_X86 and inputs.is_cpu and len(self._plain) >= _STRIP
        add = _add_lower_triangle_in_integers if in_integers else _add_lower_triangle
        # Zeroed and not left out: oneDNN compiles a kernel for each new shape, and keeps it.
        add(self._plain, inputs.where(is_plain[..., None], 0).flatten(0, 1))

    def finish(self) -> Moment:
        """Call it once: the sum's memory becomes the moment's."""
        moment = self._plain
        scarcity = (_SAMPLES_PER_INPUT * len(moment) / self._tokens) ** 0.5
        energies = moment.diagonal().clone()
        for rows in torch.cat(self._emphasized).split(_EMPHASIZED_ROWS):
            _add_lower_triangle(moment, pad(rows, (0, 0, 0, _EMPHASIZED_ROWS - len(rows))))
        _fill_upper_triangle(moment)
        return Moment(moment, energies, energies.median() * scarcity)
