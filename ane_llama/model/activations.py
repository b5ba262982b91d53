"""Activations: torch's own for the reference, and forms that keep their digits in fp16.

The Neural Engine's SiLU is reported to err by 1e-3 near zero, where most of its inputs are. Its
tanh is accurate there.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# From these on, the tanh is 1 even in float32.
_SILU_SATURATED, _GELU_SATURATED = 32.0, 8.0
_SERIES_TERMS = {torch.float16: 3, torch.float32: 7}  # each is over nine times smaller
_TORCHS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def reference(name: str, x: Tensor, scale: float = 1) -> Tensor:
    """`scale` is the factor that headroom put on the input. The output has it too."""
    return _TORCHS[name](x) if scale == 1 else _TORCHS[name](x / scale) * scale


def static(name: str, scale: float = 1) -> Activation:
    return partial({"silu": _silu, "gelu_tanh": _gelu}[name], scale=scale)


def _unscaled(x: Tensor, scale: float, limit: float) -> Tensor:
    bounded = x.clamp(-limit * scale, limit * scale)
    return bounded if scale == 1 else bounded * (1 / scale)


def _silu(x: Tensor, scale: float) -> Tensor:
    half = x * 0.5
    inner = half if scale == 1 else _unscaled(half, scale, _SILU_SATURATED / 2)
    return half * (inner.tanh() + 1.0)


def _gelu(x: Tensor, scale: float) -> Tensor:
    bounded = _unscaled(x, scale, _GELU_SATURATED)  # or the cube would overflow from 114 up
    slope = bounded * bounded * (_GELU_SLOPE * _GELU_CUBIC) + _GELU_SLOPE
    return x * 0.5 * ((bounded * slope).tanh() + 1.0)


def static_softplus(x: Tensor) -> Tensor:
    """In fp16, log(1 + exp(x)) overflows from 11 up, and is 0 from -8 down.

    So it is max(x, 0) + 2 atanh(z), with z = e / (e + 2) and e = exp(-|x|), by atanh's series.
    """
    e = (x.abs() * -1.0).exp()
    z = e / (e + 2.0)
    square = z * z
    first, *middle, last = (2 / (2 * term + 1) for term in range(_SERIES_TERMS[x.dtype]))
    series = square * last
    for coefficient in reversed(middle):
        series = (series + coefficient) * square
    return x.relu() + z * (series + first)
