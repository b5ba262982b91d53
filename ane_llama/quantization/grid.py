"""The integer grid: symmetric, with scales that fp16 holds exactly."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.model.weights import Matrix


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int | None = None  # None is one scale per output channel

    @property
    def top(self) -> int:
        """Codes run from -top to top - 1."""
        return 2 ** (self.bits - 1)

    def groups(self, weight: Tensor) -> Tensor:
        return weight.unflatten(1, (-1, self.group_size or weight.shape[1]))

    def peak_scales(self, weight: Tensor) -> Tensor:
        """The scales that clip nothing by more than half a step."""
        return self.storable(self.groups(weight).abs().amax(2) / (self.top - 0.5))

    def codes(self, weight: Tensor, scales: Tensor) -> Tensor:
        return (self.groups(weight) / scales[..., None]).round_().clamp_(-self.top, self.top - 1).flatten(1)

    def nearest(self, matrix: Matrix) -> Matrix:
        weight = matrix.dense()
        scales = self.peak_scales(weight)
        return Matrix(self.codes(weight, scales).to(torch.int8), matrix.bias, scales, self.bits)

    def storable(self, scales: Tensor) -> Tensor:
        """Scales as the file will hold them: in fp16, and XNNPACK keeps those of groups in bfloat16."""
        return (scales.bfloat16() if self.group_size else scales).clamp(min=2.0**-24).half().float()
