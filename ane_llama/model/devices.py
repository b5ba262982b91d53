"""Where sampling, calibration and the eager engine compute."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ane_llama.errors import AneLlamaError

T = TypeVar("T")
CPU = torch.device("cpu")


def choose_device(name: str | None) -> torch.device:
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name is None or name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present[name]:
        need = (
            "an NVIDIA GPU, its driver and a CUDA build of torch"
            if name == "cuda"
            else "a Mac with Apple silicon"
        )
        raise AneLlamaError(
            f"`device={name}` needs {need}, and torch finds none here. Use `device=cpu`."
        )
    return torch.device(name)


def moved(item: T, device: torch.device) -> T:
    """A tensor, or a record of weights, on that device."""
    value: Any = item
    if isinstance(value, Tensor):
        value = value.to(device)
    elif isinstance(value, tuple):
        value = tuple(moved(part, device) for part in value)
    elif isinstance(value, dict):
        value = {name: moved(part, device) for name, part in value.items()}
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: moved(getattr(value, field.name), device) for field in fields(value)}
        value = replace(value, **parts)
    return value


def linear_algebra(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Factorize or solve. On a Mac the CPU does it: torch's Metal kernels for these are young."""
    device = tensors[0].device
    if device.type == "mps":
        return function(*(tensor.cpu() for tensor in tensors)).to(device)
    return function(*tensors)
