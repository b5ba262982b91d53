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
_GELU_SATURATED = 8.0  # its tanh is 1 from here on, and the cube would overflow from 114
_SERIES_TERMS = {torch.float16: 3, torch.float32: 7}  # each is over nine times smaller


def _silu(x: Tensor) -> Tensor:
    half = x * 0.5
    return half * (half.tanh() + 1.0)


def _gelu(x: Tensor) -> Tensor:
    bounded = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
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


REFERENCE: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
STATIC: dict[str, Activation] = {"silu": _silu, "gelu_tanh": _gelu}
