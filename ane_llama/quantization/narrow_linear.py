"""The sampler's linears: near enough to float to write text, at a quarter of the memory."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ane_llama.model.devices import moved
from ane_llama.model.matrix import Matrix
from ane_llama.model.products import ON_X86
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import EIGHT_BIT


@cache
def _rotation(size: int) -> Tensor:
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise).Q.contiguous()


def _rotated(rows: Tensor) -> Tensor:
    """Rotate each run of channels, so that an outlier does not take a row's whole range."""
    size = math.gcd(rows.shape[-1], 64)
    return (rows.reshape(-1, size) @ _rotation(size)).view(-1, rows.shape[-1])


@dataclass(frozen=True)
class _IntegerMatrix(Matrix):
    """Multiplies in integers with oneDNN: for a sampling step's few rows, 3 to 5 times quicker."""

    def __call__(self, x: Tensor) -> Tensor:
        rows = _rotated(self.rotation(x) if self.rotation else x)
        steps = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
        codes = rows.div_(steps).add_(128.5).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(
            codes,
            1.0,
            128,
            self.values,
            self.scales,
            torch.zeros(1).long(),
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        y = y.mul_(steps).view(*x.shape[:-1], -1)
        return y if self.bias is None else y.add_(self.bias)


def narrowed(matrix: Matrix, device: torch.device) -> Matrix:
    x86 = device.type == "cpu" and ON_X86
    if not x86 or matrix.values.numel() < 2**16:
        return nearest(moved(matrix, device), EIGHT_BIT)
    weight = _rotated(matrix.dense())
    # Seven bits: without VNNI, a CPU adds pairs of products in 16 bits, which eight would saturate.
    scales = weight.abs().amax(1).clamp_(min=1e-30).div_(63)
    codes = weight.div_(scales[:, None]).round_().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(codes, None)
    return _IntegerMatrix(packed, matrix.bias, scales, 8, rotation=matrix.rotation)
