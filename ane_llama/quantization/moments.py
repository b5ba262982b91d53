"""The second moments of a linear's inputs and targets, and the ridge regression that they give."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra
from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.products import linear
from ane_llama.quantization.gptq import HessianFactor, cholesky_, padding

_STRIP = 256
# Shares of the typical input's variance, at this many samples per input. Both guard against
# fitting the samples.
_DAMPING = 0.25
_RIDGE = 1.5
_SAMPLES_PER_INPUT = 16
_STABILITY = 1e-5  # of a variance: more than a rotation in float32 can get wrong


def _solve(lower: Tensor, rows: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(lower, rows.T, upper=False)
    return torch.linalg.solve_triangular(lower.T, half, upper=True).T


def _add_lower_triangle(moment: Tensor, channels: Tensor) -> None:
    """Of XᵀX from Xᵀ, in strips: torch has no symmetric product."""
    for start in range(0, len(moment), _STRIP):
        end = start + _STRIP
        moment[start:end, :end] += linear(channels[start:end], channels[:end])


def _fill_upper_triangle(moment: Tensor) -> None:
    for start in range(_STRIP, len(moment), _STRIP):
        end = start + _STRIP
        moment[:start, start:end] = moment[start:end, :start].T


@dataclass
class Moments:
    """Of inputs X and targets Y. Each sequence's first token counts only by `count_first`."""

    inputs: Tensor  # XᵀX
    cross: Tensor  # YᵀX
    unit: Tensor  # the size of a typical diagonal entry, shrinking as the samples grow
    first_inputs: Tensor
    first_targets: Tensor
    first_weight: float = 0.0

    @staticmethod
    def of(pairs: Iterable[tuple[Tensor, Tensor]]) -> "Moments":
        """Each pair is a chunk of X and of Y, [sequences, length, width]."""
        first_inputs: list[Tensor] = []
        first_targets: list[Tensor] = []
        tokens = 0
        for x, y in pairs:
            if not tokens:
                width = x.shape[-1]
                inputs, cross = x.new_zeros(width, width), x.new_zeros(y.shape[-1], width)
            tokens += x.shape[0] * x.shape[1]
            first_inputs.append(x[:, 0].clone())
            first_targets.append(y[:, 0].clone())
            channels = x[:, 1:].flatten(0, 1).T.contiguous()
            cross += linear(y[:, 1:].flatten(0, 1).T, channels)
            _add_lower_triangle(inputs, channels)
        _fill_upper_triangle(inputs)
        unit = inputs.diagonal().median() * (_SAMPLES_PER_INPUT * width / tokens) ** 0.5
        return Moments(inputs, cross, unit, torch.cat(first_inputs), torch.cat(first_targets))

    def count_first(self, weight: float) -> None:
        x, y, change = self.first_inputs, self.first_targets, weight - self.first_weight
        self.inputs.addmm_(x.T, x, alpha=change)
        self.cross.addmm_(y.T, x, alpha=change)
        self.first_weight = weight

    def regress(self, prior: Tensor | None = None) -> Tensor:
        """The matrix that best gives Y from X, pulled towards `prior`, or else towards zero."""
        ridge = padding(self.inputs, _RIDGE * self.unit)
        padded = self.inputs.clone()
        padded.diagonal().add_(ridge)
        targets = self.cross if prior is None else self.cross + prior * ridge
        return linear_algebra(_solve, cholesky_(padded), targets)

    def after(self, matrix: Tensor) -> "Moments":
        """For the Hessian of inputs that first pass through a square matrix."""
        inputs = matrix @ self.inputs @ matrix.T
        typical = self.inputs.diagonal().median().clamp(min=1e-30)
        return replace(self, inputs=inputs, unit=self.unit * inputs.diagonal().median() / typical)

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
