"""4-bit codes, two to a byte along the last axis. The earlier one is in the low half."""

import torch
from torch import Tensor

_OFFSET = 8  # makes a code unsigned


def to_nibbles(codes: Tensor) -> Tensor:
    """From int8. An odd length is padded."""
    unsigned = torch.nn.functional.pad(codes + _OFFSET, (0, codes.shape[-1] % 2)).to(torch.uint8)
    return unsigned[..., ::2] + unsigned[..., 1::2] * 16


def from_nibbles(data: Tensor) -> Tensor:
    """To int8, with any padding."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).view(torch.int8).sub_(_OFFSET)
