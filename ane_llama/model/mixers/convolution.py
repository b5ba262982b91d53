"""A short causal convolution of each channel by itself, for the mixers that have one.

Its state is the last `taps - 1` input rows. Weights are [taps, channels], the oldest tap first.
"""

import torch
from torch import Tensor, nn

from ane_llama.model.builder import Builder
from ane_llama.model.interface import CacheGroup, State, TensorSpec

GROUP = "conv"


def cache_group(taps: int) -> dict[str, CacheGroup]:
    return {GROUP: CacheGroup(slots=taps - 1, sinks=False)}


def by_tap(weight: Tensor) -> Tensor:
    """From a checkpoint's [channels, 1, taps]."""
    return weight[:, 0].T.contiguous()


def convolve(rows: Tensor, weight: Tensor) -> Tensor:
    """The reference, over [batch, tokens, channels]."""
    padded = nn.functional.pad(rows, (0, 0, len(weight) - 1, 0))
    length = rows.shape[1]
    first, *others = (padded[:, tap : tap + length] * weight[tap] for tap in range(len(weight)))
    return sum(others, first)


def convolve_next(row: Tensor, weight: Tensor, memory: Tensor) -> Tensor:
    """For one more row of each sequence. `memory` is [batch, taps - 1, channels], and moves on."""
    window = torch.cat([memory.float(), row], 1)
    largest = torch.finfo(memory.dtype).max
    memory.copy_(window[:, 1:].clamp(-largest, largest))
    return (window * weight).sum(1, keepdim=True)


def first_input(tensor: TensorSpec, taps: int) -> Tensor:
    """For a step that holds the start of a text."""
    if tensor.role != "taps":
        return torch.zeros(tensor.shape)
    slots, columns = taps - 1, tensor.shape[-1]
    picks = [torch.eye(columns)[slot : slot + columns - slots] for slot in range(slots)]
    return torch.cat(picks)[None]


class StaticConvolution(nn.Module):
    """A one-hot matrix from the host picks each row's ancestors, so a tree of rows is exact.

    Core ML's own depthwise convolution is reported to fall to the CPU.
    """

    weight: Tensor
    own_weight: Tensor

    def __init__(self, weight: Tensor, builder: Builder, layer: int):
        super().__init__()
        slots, channels, rows = len(weight) - 1, weight.shape[1], builder.rows
        self.register_buffer("weight", weight[:-1, None].to(builder.torch_dtype, copy=True))
        self.register_buffer("own_weight", weight[-1].to(builder.torch_dtype, copy=True))
        taps = builder.tensor("taps", (1, slots * rows, slots + rows), "taps", GROUP)
        held = builder.tensor(f"conv_state_{layer}", (1, slots, channels), "state", GROUP)
        self.inputs = (taps, held)
        self.output = builder.tensor(f"conv_new_{layer}", (1, rows, channels), "state_rows", GROUP)
        self.state = State("conv", GROUP, (held.name,), (self.output.name,))

    def forward(self, rows: Tensor, given: dict[str, Tensor]) -> Tensor:
        taps, held = (given[tensor.name] for tensor in self.inputs)
        ancestors = (taps @ torch.cat([held, rows], 1)).reshape(-1, *rows.shape[1:])
        return sum((ancestors * self.weight).split(1), rows * self.own_weight)
