"""Large float32 matrix products, which are most of an export's time.

On x86 torch gives them to MKL, which on AMD's CPUs has under half the speed of oneDNN.
"""

from typing import Any

import torch
from torch import Tensor

ON_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_SHORTEST_SIDE = 128  # below it, oneDNN's packing costs more than it saves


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
    if not (ON_X86 and x.is_cpu and is_large) or weight.requires_grad:
        return torch.nn.functional.linear(x, weight, bias)
    y = _OneDnnLinear.apply(x, weight)
    return y if bias is None else y + bias


def product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T)
