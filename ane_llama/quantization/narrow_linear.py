"""Linears in fewer bits, for the passes whose results need not be exact."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ane_llama.model.devices import moved
from ane_llama.model.matrix import Matrix
from ane_llama.model.products import HAS_BFLOAT16, ON_X86, integer_linear, linear, packed
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import EIGHT_BIT

_LARGEST_WEIGHT = 63  # what `integer_linear` allows beside 8-bit inputs
_FEWEST_VALUES = 2**16  # in a smaller matrix, narrowing costs more than it saves


@cache
def _rotation(size: int) -> Tensor:
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise).Q.contiguous()


def _rotated(rows: Tensor) -> Tensor:
    """Rotate each run of channels, so that an outlier does not take a row's whole range."""
    size = math.gcd(rows.shape[-1], 64)
    return linear(rows.reshape(-1, size), _rotation(size)).view(-1, rows.shape[-1])


@dataclass(frozen=True)
class _IntegerMatrix(Matrix):
    """Multiplies in integers, which is 2 to 5 times as quick."""

    def __call__(self, x: Tensor) -> Tensor:
        assert self.scales is not None
        rows = _rotated(self.rotation(x) if self.rotation else x)
        steps = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
        codes = rows.div_(steps).add_(128.5).to(torch.uint8)
        y = integer_linear(codes, 128, self.values, self.scales)
        y = y.mul_(steps).view(*x.shape[:-1], -1)
        return y if self.bias is None else y.add_(self.bias)


def _gains_by_integers(matrix: Matrix, device: torch.device) -> bool:
    return ON_X86 and device.type == "cpu" and matrix.values.numel() >= _FEWEST_VALUES


def _in_integers(matrix: Matrix) -> Matrix:
    weight = _rotated(matrix.dense())
    scales = weight.abs().amax(1).clamp_(min=1e-30).div_(_LARGEST_WEIGHT)
    codes = weight.div_(scales[:, None]).round_().to(torch.int8)
    return _IntegerMatrix(packed(codes), matrix.bias, scales, 8, rotation=matrix.rotation)


def narrowed(matrix: Matrix, device: torch.device) -> Matrix:
    """For the sampler: near enough to float to write text, at a quarter of the memory."""
    if _gains_by_integers(matrix, device):
        return _in_integers(matrix)
    return nearest(moved(matrix, device), EIGHT_BIT)


def quickest(matrix: Matrix) -> Matrix:
    """For gathering statistics, with no gradient."""
    return _in_integers(matrix) if _gains_by_integers(matrix, matrix.values.device) else matrix


@dataclass(frozen=True)
class _Bfloat16Matrix(Matrix):
    def __call__(self, x: Tensor) -> Tensor:
        y = linear(x.bfloat16(), self.values).float()
        return y if self.bias is None else y + self.bias


def coarse(matrix: Matrix) -> Matrix:
    """For gathering statistics of gradients: twice as quick where the CPU has bfloat16."""
    values = matrix.values
    if not (HAS_BFLOAT16 and values.is_cpu) or values.numel() < _FEWEST_VALUES:
        return matrix
    return _Bfloat16Matrix(values.bfloat16(), matrix.bias)
