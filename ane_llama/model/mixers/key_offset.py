"""Taking a large bias off attention's keys, where fp16 would lose the scores to it."""

import torch
from torch import Tensor, nn

from ane_llama.config import Rope
from ane_llama.model.mixers.base import Matrices

# K's bias is taken off in the channels that add this much to a score, and rotate this slowly.
_LARGE_SCORE = 8
_SLOW_FREQUENCY = 1 / 1024


def large_key_bias(n_kv_heads: int, matrices: Matrices, rope: Rope) -> Tensor | None:
    """The part of K's bias that fp16 cannot carry, [kv_heads, 1, head_dim].

    It is large, and in channels that barely rotate, so it adds nearly the same to every score of a
    row. Softmax ignores that, but it drowns the differences in rounding.
    """
    k_bias, q_bias = matrices["k"].bias, matrices["q"].bias
    if k_bias is None:
        return None
    key = k_bias.view(n_kv_heads, 1, 2, -1)  # RoPE's pairs lie along the third axis
    query = torch.zeros_like(key) if q_bias is None else q_bias.view(len(key), -1, *key.shape[2:])
    largest_query = query.norm(dim=2, keepdim=True).amax(1, keepdim=True).clamp(min=1)
    score = key.norm(dim=2, keepdim=True) * largest_query
    chosen = (score > _LARGE_SCORE) & (torch.tensor(rope.frequencies) < _SLOW_FREQUENCY)
    return (key * chosen).flatten(2).half().float() if chosen.any() else None


class KeyOffset(nn.Module):
    """RoPE of a bias less the bias itself, found without ever holding a number as large as that."""

    straight: Tensor
    swapped: Tensor

    def __init__(self, offset: Tensor, amplitude: float):
        super().__init__()
        self.amplitude = amplitude
        self.register_buffer("straight", (offset / 1024).half())
        self.register_buffer("swapped", offset.roll(offset.shape[-1] // 2, -1).half())

    def forward(self, cos: Tensor, sin: Tensor) -> Tensor:
        # 1024 (cos - 1). Near 1, cos has no digits left and sin has.
        # The factor keeps sin's square from underflowing.
        size, wide = cos.abs(), sin * 32
        quotient = (wide * wide / (size + self.amplitude)).to(cos.dtype, copy=True)
        below_one = (cos - size) * 1024 - quotient
        return below_one * self.straight + sin * self.swapped
