"""An InputManager that can go back, so that a prompt is fed only from where it differs from the last one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ane_llama.runtime.input_manager import EMPTY, InputManager, check_sinks
from ane_llama.tokenizers.ids import shared_length

_HISTORY = 1024  # evicted tokens that are kept, at least


class RewindingManager(InputManager, ABC):
    """It keeps the ids that it holds. Each kind of eviction says how far it can be undone, and undoes it."""

    def reset(self, *, n_sinks: int | None = None) -> None:
        super().reset(n_sinks=n_sinks)
        self.ids: list[int] = []
        self._settled = True  # false in the middle of a change, where Ctrl-C may leave it

    def prepare(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> list[Tensor]:
        inputs = super().prepare(tokens, parents)
        self._tokens = list(map(int, tokens))
        return inputs

    def commit(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None = None) -> None:
        self._settled = False
        self._write(new_kv, rows)
        self.ids += self._tokens if rows is None else [self._tokens[row] for row in rows]
        self._settled = True

    def reuse(self, ids: Sequence[int], n_sinks: int) -> int:
        """Become as if only the start of `ids` had been fed, as much of it as can be kept, and return its length.

        The last id is always left to feed: its logits are needed.
        """
        length = shared_length(self.ids, ids[:-1])
        if n_sinks != self.n_sinks:  # which makes no difference until the cache is full
            length = min(length, self._unevicted)
        check_sinks(n_sinks, self.cache_size)
        if not length or not self._settled or length < self._earliest:
            self.reset(n_sinks=n_sinks)
            return 0
        self._settled, shift = False, self.sink_shift
        unused = self._restore(length)
        self.position, self._parents = length, ()
        if self.sink_shift != shift:
            self._move_sinks()
        if not self.sink_shift:
            self._sink_keys = None
        self._cache[:, :, :, unused], self.slot_positions[unused] = 0, EMPTY
        del self.ids[length:]
        self.n_sinks, self._settled = n_sinks, True
        return length

    def _write(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None) -> None:
        super().commit(new_kv, rows)

    @property
    @abstractmethod
    def _unevicted(self) -> int:
        """The most tokens that are held with none evicted."""

    @property
    @abstractmethod
    def _earliest(self) -> int:
        """The shortest length to which it can go back."""

    @abstractmethod
    def _restore(self, length: int) -> slice:
        """Bring back what the tokens after `length` evicted. Returns the slots that were empty then."""


class RingManager(RewindingManager):
    """It keeps the K and V that it evicted last."""

    def reset(self, *, n_sinks: int | None = None) -> None:
        super().reset(n_sinks=n_sinks)
        self._evicted: deque[np.ndarray] = deque(maxlen=max(self.cache_size, _HISTORY))

    @property
    def _unevicted(self) -> int:
        return self.cache_size

    @property
    def _earliest(self) -> int:
        start = self.position - len(self._evicted)
        return start if start > self.cache_size else 0

    def _write(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None) -> None:
        count = len(self._parents if rows is None else rows)
        slots = [
            self._slot(p) for p in range(max(self.position, self.cache_size), self.position + count)
        ]
        evicted = [self._cache_array[:, :, :, slot].copy() for slot in slots]
        super()._write(new_kv, rows)
        self._evicted.extend(evicted)
        if count > self.cache_size - self.n_sinks:  # the step evicted its own first rows
            self._evicted.clear()

    def _restore(self, length: int) -> slice:
        for position in reversed(range(max(length, self.cache_size), self.position)):
            self._cache_array[:, :, :, self._slot(position)] = self._evicted.pop()
            self.slot_positions[self._slot(position)] = position - (self.cache_size - self.n_sinks)
        return slice(length, min(self.position, self.cache_size))
