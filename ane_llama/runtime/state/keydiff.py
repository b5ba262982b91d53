"""Eviction by KeyDiff (Park et al., 2025): each head drops the keys most like its mean key.

It evicts a batch at fixed positions and no step straddles one, so the result does not depend on
how a text is divided into steps.
"""

import numpy as np

from ane_llama.runtime.state.policy import Policy
from ane_llama.runtime.state.store import KEYS, Store, UndoLog

ASSUMED_REACH = 2048
BATCHES = 8  # a batch is this part of the slots after the sinks,
MIN_BATCH = 32  # or this many, up to half of them


def _likeness(keys: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """[heads, slots]. In float64, so that every runner ranks alike."""
    keys = keys.astype(np.float64)
    if offset.any():
        keys += offset
    lengths = np.sqrt(np.einsum("hsd,hsd->hs", keys, keys))
    keys /= np.maximum(lengths, 1e-30)[..., None]
    return np.einsum("hsd,hd->hs", keys, keys.sum(1))


class KeyDiff(Policy):
    """Slots stay in the order of the text. The heads hold different tokens, and share the mask."""

    @property
    def _span(self) -> int:
        return max(self.reach or ASSUMED_REACH, self.size)

    @property
    def batch(self) -> int:
        free = self.size - self.n_sinks
        return max(free // BATCHES, min(free // 2, MIN_BATCH), 1)

    @property
    def capacity(self) -> int:
        return self.size - 1

    @property
    def window(self) -> int:
        return self._span  # which hides nothing: a key is evicted before it is that far

    @property
    def sure_window(self) -> int:
        return (self.size - self.n_sinks) // 4

    def evicted(self, length: int) -> int:
        if length < self.size:
            return 0
        return ((length - self.size) // self.batch + 1) * self.batch

    def sink_shift(self, length: int) -> int:
        return max(self.size + self.evicted(length) - self._span, 0)

    def room(self, length: int) -> int:
        return self.size + self.evicted(length) - length

    def make_way(self, store: Store, log: UndoLog, position: int) -> int:
        return position - self.evicted(position)

    def after_commit(self, store: Store, log: UndoLog, length: int, offsets: np.ndarray) -> None:
        if self.evicted(length) == self.evicted(length - 1):
            return
        ranked = slice(self.n_sinks, self.size)
        oldest = self.sink_shift(length) + self.n_sinks
        for layer, offset in enumerate(offsets):
            scores = _likeness(store.array[layer, KEYS, :, ranked], offset)
            scores[:, scores.shape[1] - self.sure_window :] = -np.inf
            scores[store.positions[layer, :, ranked] < oldest] = np.inf
            # The kept slots, in their order, and then the evicted ones.
            order = scores.argsort(stable=True)
            order[:, : -self.batch].sort()
            store.reorder(layer, self.n_sinks, order)
        log.extend(store.take(slot) for slot in self._last_batch)
        store.clear(self._last_batch.start)

    def bring_back(self, store: Store, log: UndoLog, count: int) -> None:
        for _ in range(count // self.batch):
            for slot in self._last_batch:
                store.put(slot, log.pop())
            for layer, positions in enumerate(store.positions):
                order = positions[:, self.n_sinks : self.size].argsort()
                store.reorder(layer, self.n_sinks, order)

    @property
    def _last_batch(self) -> range:
        return range(self.size - self.batch, self.size)
