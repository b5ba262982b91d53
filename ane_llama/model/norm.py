"""RMSNorm as the network has it: rows are scaled to unit length, and the gain carries sqrt(dim)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# fp16 cannot hold eps, but its root. This many more columns, one line of the Neural Engine's
# memory, stand for it.
EPS_COLUMNS = 32


def as_gain(weight: Tensor) -> Tensor:
    """From a checkpoint's RMSNorm weight."""
    return weight.float() * len(weight) ** 0.5


def unit_norm(x: Tensor, eps: float, gain: Tensor | None) -> Tensor:
    """The reference."""
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    y = x * (squares + x.shape[-1] * eps).rsqrt()
    return y if gain is None else y * gain


def joined_width(dim: int) -> int:
    return 2 * dim + EPS_COLUMNS


class Norm(nn.Module):
    """The static form. An fp16 square overflows from 256 up.

    The Neural Engine's LayerNorm is reported not to, and on a row joined to its own negative,
    whose mean is 0, that is RMSNorm.
    """

    floor: Tensor
    gamma: Tensor
    head_gain: Tensor | None

    def __init__(self, shape: Sequence[int], eps: float, gain: Tensor | None, dtype: torch.dtype):
        super().__init__()
        self.dim = shape[-1]
        pairs = EPS_COLUMNS // 2
        root = max(self.dim * eps / pairs, 2.0**-48) ** 0.5
        floor = torch.tensor([root, -root], dtype=dtype).repeat(*shape[:-1], pairs)
        self.register_buffer("floor", floor)

        gamma = torch.full([joined_width(self.dim)], (self.dim + pairs) ** -0.5)
        head_gain = None
        if gain is not None and gain.dim() > 1:
            head_gain = gain.to(dtype)
        elif gain is not None:
            gamma[: self.dim] *= gain
        self.register_buffer("gamma", gamma.to(dtype))
        self.register_buffer("head_gain", head_gain)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([x, x * -1.0, self.floor], -1)
        y = nn.functional.layer_norm(joined, self.gamma.shape, self.gamma, eps=0.0)[..., : self.dim]
        return y if self.head_gain is None else y * self.head_gain
