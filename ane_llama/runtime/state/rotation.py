"""Moving cached keys to other positions."""

import numpy as np
import torch
from torch import Tensor

from ane_llama.config import Rope
from ane_llama.model.rope import apply_rope


def rotate_keys(keys: Tensor, offset: np.ndarray, distances: np.ndarray, rope: Rope) -> Tensor:
    """Keys [heads, slots, head_dim], each as if its position were later by its distance.

    The graph took `offset` off them after RoPE. It can be a thousand times their size, so it is put
    back and taken off again in float64. The keys already carry RoPE's amplitude.
    """
    distinct, index = np.unique(distances, return_inverse=True)
    angles = torch.from_numpy(np.outer(distinct, rope.frequencies))
    cos, sin = angles.cos(), angles.sin()
    rows = torch.from_numpy(index.reshape(distances.shape))
    tables = torch.cat([cos, cos], 1)[rows], torch.cat([-sin, sin], 1)[rows]
    bias = torch.from_numpy(offset)
    return apply_rope(keys + bias, *tables) - bias
