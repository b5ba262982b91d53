"""The default policy: the first tokens stay as attention sinks, and the other slots are a ring."""

import numpy as np

from ane_llama.runtime.state.policy import Policy
from ane_llama.runtime.state.store import Store, UndoLog

MAX_STRIDE = 1024
STRIDE_PAST_REACH = 32  # the cache alone is longer than training was, so no stride stays within it
STRIDE_FOR_UNKNOWN_REACH = 256


class Ring(Policy):
    """A token sees the sinks, the `size - n_sinks` tokens before it, and itself."""

    @property
    def capacity(self) -> int:
        return self.size

    @property
    def window(self) -> int:
        return self.size - self.n_sinks

    @property
    def sure_window(self) -> int:
        return self.window

    @property
    def stride(self) -> int:
        """The sinks move this far at a time. The first is seen from `size + stride - 1` at most."""
        if self.reach is None:
            return STRIDE_FOR_UNKNOWN_REACH
        if self.size >= self.reach:
            return STRIDE_PAST_REACH
        return min(self.reach - self.size, MAX_STRIDE)

    def evicted(self, length: int) -> int:
        return max(length - self.size, 0)

    def sink_shift(self, length: int) -> int:
        if not self.n_sinks:
            return 0
        return self.evicted(length) // self.stride * self.stride

    def room(self, length: int) -> int | None:
        if not self.n_sinks:
            return None
        next_move = self.size + self.sink_shift(length) + self.stride
        return next_move - length

    def make_way(self, store: Store, log: UndoLog, position: int) -> int:
        slot = self.slot(position)
        if position >= self.size:
            log.append(store.take(slot))
        return slot

    def after_commit(self, store: Store, log: UndoLog, length: int, offsets: np.ndarray) -> None:
        """A ring evicts only to make way."""

    def bring_back(self, store: Store, log: UndoLog, count: int) -> None:
        for _ in range(count):
            entry = log.pop()
            store.put(self.slot(entry.positions[0, 0]), entry)

    def slot(self, position: int) -> int:
        if position < self.n_sinks:
            return position
        return self.n_sinks + (position - self.n_sinks) % self.window
