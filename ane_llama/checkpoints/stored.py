"""A tensor that is still in its file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as the file spells it
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as the file spells it
    load: Callable[[], torch.Tensor]  # returns a copy that the caller owns
