"""Large matrix products, which are most of an export's time.

On x86 torch gives them to MKL, which does not use AVX-512 on AMD's CPUs. oneDNN does.
"""

from typing import Any

import torch
from torch import Tensor

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
ON_X86 = _CAPABILITY.startswith("AVX")
HAS_AVX512 = _CAPABILITY == "AVX512"
HAS_BFLOAT16 = HAS_AVX512 and torch.cpu._is_avx512_bf16_supported()
_SHORTEST_SIDE = 64  # below it, oneDNN's packing costs more than it saves


class _OneDnnLinear(torch.autograd.Function):
    """Only activations ever need a gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        packed = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, context.weight.T), None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, with a weight of [outputs, inputs]."""
    is_large = min(*weight.shape, x.shape[:-1].numel()) >= _SHORTEST_SIDE
    if not (HAS_AVX512 and x.is_cpu and is_large) or weight.requires_grad:
        return torch.nn.functional.linear(x, weight, bias)
    y = _OneDnnLinear.apply(x, weight)
    return y if bias is None else y + bias


def packed(weight: Tensor) -> Tensor:
    """Int8 [outputs, inputs], for `integer_linear`."""
    return torch.ops.onednn.qlinear_prepack(weight, None)


def integer_linear(codes: Tensor, zero: int, weight: Tensor, scales: Tensor) -> Tensor:
    """In float32, from uint8 rows less `zero`, and a packed weight with a scale for each output.

    For x86 alone. Without VNNI, a CPU adds pairs of products in 16 bits, so twice the largest code
    times the largest weight must be under 2**15.
    """
    no_zero_point = torch.zeros(1).long()
    return torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, zero, weight, scales, no_zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


def product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)
