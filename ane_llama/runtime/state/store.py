"""The memory of a K/V cache. It knows nothing of which token belongs where."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

EMPTY = -1
KEYS, VALUES, ORIGINAL_KEYS = range(3)  # a layer's planes


class Entry(NamedTuple):
    """A copy of one slot."""

    planes: np.ndarray  # [layers, planes, heads, head_dim]
    positions: np.ndarray  # [layers, heads]


UndoLog = deque[Entry]  # what was evicted, the latest last


class Store:
    """One block, so that a commit is one write. A step's inputs are views of it, never copies.

    With `keeps_originals`, a third plane holds each key as the model gave it.
    """

    def __init__(
        self, layers: int, shape: Sequence[int], dtype: torch.dtype, keeps_originals: bool
    ):
        _, heads, slots, head_dim = shape
        self.keeps_originals = keeps_originals
        planes = 3 if keeps_originals else 2
        self._hold(torch.zeros(layers, planes, heads, slots, head_dim, dtype=dtype))
        # Under KeyDiff, the heads differ in what they hold.
        self.positions = np.full((layers, heads, slots), EMPTY, np.int64)

    def _hold(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.array = tensor.numpy()  # the same memory; NumPy indexes quicker
        self._planes = self.array.reshape(-1, *tensor.shape[2:])

    @property
    def width(self) -> int:
        """How many of the first slots the block has. Any others are empty."""
        return self.tensor.shape[3]

    def resize(self, width: int) -> None:
        layers, planes, heads, _, head_dim = self.tensor.shape
        block = self.tensor.new_zeros(layers, planes, heads, width, head_dim)
        block[:, :, :, : self.width] = self.tensor[:, :, :, :width]
        self._hold(block)

    def write(self, slot: int, position: int, planes: Sequence[np.ndarray], row: int) -> None:
        """`planes` has every plane of every layer, each [1, heads, rows, head_dim]."""
        np.concatenate([plane[:, :, row] for plane in planes], out=self._planes[:, :, slot])
        self.positions[:, :, slot] = position

    def take(self, slot: int) -> Entry:
        return Entry(self.array[:, :, :, slot].copy(), self.positions[:, :, slot].copy())

    def put(self, slot: int, entry: Entry) -> None:
        self.array[:, :, :, slot] = entry.planes
        self.positions[:, :, slot] = entry.positions

    def reorder(self, layer: int, first: int, order: np.ndarray) -> None:
        """Rearrange the slots from `first` on. `order` is [heads, slots], counted from `first`."""
        heads = np.arange(len(order))[:, None]
        end = first + order.shape[1]
        for plane in (*self.array[layer], self.positions[layer]):
            plane[:, first:end] = plane[heads, first + order]

    def clear(self, first: int = 0) -> None:
        """Empty the slots from `first` on, with zeros: a mask does not hide an inf or a NaN."""
        self.tensor[:, :, :, first:] = 0
        self.positions[:, :, first:] = EMPTY
