"""Rotary position embedding, with channel i of a head paired with channel i + head_dim / 2."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ane_llama.config import Rope


def rope_tables(rope: Rope, positions: ArrayLike) -> tuple[Tensor, Tensor]:
    """cos and sin, each float32 [positions, head_dim].

    The angles are float64, so far positions stay exact. The first half of sin is negated, which
    saves the graph a negation in every layer.
    """
    angles = np.outer(np.asarray(positions, np.float64), rope.frequencies)
    cos, sin = np.cos(angles) * rope.amplitude, np.sin(angles) * rope.amplitude
    return (
        torch.from_numpy(np.concatenate([cos, cos], 1, dtype=np.float32)),
        torch.from_numpy(np.concatenate([-sin, sin], 1, dtype=np.float32)),
    )


def query_scales(rope: Rope, positions: ArrayLike) -> Tensor:
    """float32 [positions, head_dim], the same along a row."""
    scales = 1 + rope.query_growth * np.log1p(np.asarray(positions) // rope.query_period)
    return torch.from_numpy(np.outer(scales, np.ones(2 * len(rope.frequencies)))).float()


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.split(x.shape[-1] // 2, -1)
    return x * cos + torch.cat([second, first], -1) * sin
