"""A change of basis that the graph itself makes before a linear, to spread outliers.

Most rotations fold into the weights on both sides. This one is for where a norm's gain or a gate
is in the way.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from ane_llama.model.products import linear

BLOCK = 128  # channels that are mixed with each other


@cache
def _hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric. The size is a power of two."""
    matrix, doubling = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(doubling, matrix)
    return matrix / math.sqrt(size)


@dataclass(frozen=True)
class InputRotation:
    """Multiply each channel by its scale, then each block of channels by a Hadamard matrix."""

    scales: Tensor  # [blocks, channels of a block]

    @staticmethod
    def of(scales: Tensor) -> "InputRotation":
        return InputRotation(scales.view(-1, math.gcd(len(scales), BLOCK)))

    def columns(self, columns: slice) -> "InputRotation":
        """For a run of whole blocks."""
        return InputRotation(self.scales.flatten()[columns].view(-1, self.scales.shape[1]))

    def __call__(self, x: Tensor) -> Tensor:
        return self._mixed(x * self.scales.flatten())

    def undone(self, weight: Tensor) -> Tensor:
        """The rows that give, from rotated inputs, what these gave from the plain ones."""
        return self._mixed(weight / self.scales.flatten())

    def _mixed(self, rows: Tensor) -> Tensor:
        size = self.scales.shape[1]
        return linear(rows.reshape(-1, size), _hadamard(size).to(rows.device)).view(rows.shape)


class StaticRotation(nn.Module):
    scales: Tensor
    hadamard: Tensor

    def __init__(self, rotation: InputRotation, dtype: torch.dtype):
        super().__init__()
        self.register_buffer("scales", rotation.scales.to(dtype, copy=True))
        self.register_buffer("hadamard", _hadamard(rotation.scales.shape[1]).to(dtype, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.reshape(-1, *self.scales.shape) * self.scales
        return nn.functional.linear(blocks, self.hadamard).reshape(x.shape)
