"""Eviction by KeyDiff (Park et al., 2025): each head drops the keys that are most like its mean key.

The cache is thinned at fixed positions and no step straddles one, so the result does not depend on how a text is
divided into steps. docs/runner-contract.md states the rule.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ane_llama.runtime.input_manager import EMPTY
from ane_llama.runtime.rewinding import RewindingManager


def _likeness(keys: np.ndarray) -> np.ndarray:
    """[heads, slots]. In float64, so that every runner ranks alike."""
    keys = keys.astype(np.float64)
    keys /= np.maximum(np.sqrt(np.einsum("hsd,hsd->hs", keys, keys)), 1e-30)[..., None]
    return np.einsum("hsd,hd->hs", keys, keys.sum(1))


class KeyDiffManager(RewindingManager):
    """Slots stay in the order of the text. The heads differ in what they hold, and share the mask."""

    def reset(self, *, n_sinks: int | None = None) -> None:
        super().reset(n_sinks=n_sinks)
        config = self._signature.config
        # The position that each slot of each head holds, or will hold.
        self._origins = np.tile(np.arange(self.cache_size), (config.n_layers, config.n_kv_heads, 1))
        self._unthinned: tuple[np.ndarray, np.ndarray] | None = (
            None  # the cache and those, before the last thinning
        )
        self._reach = max(
            min(config.trained_length or 2048, config.sliding_window or 2**31), self.cache_size
        )

    @property
    def _batch(self) -> int:
        free = self.cache_size - self.n_sinks
        return max(free // 8, min(free // 2, 32), 1)

    def _dropped(self, length: int) -> int:
        return max((length - self.cache_size) // self._batch + 1, 0) * self._batch

    def _slot(self, position: int) -> int:
        return position - self._dropped(position)

    @property
    def sink_shift(self) -> int:
        return max(self.cache_size + self._dropped(self.position) - self._reach, 0)

    @property
    def room(self) -> int:
        return min(self._signature.seq_length, self.cache_size - self._slot(self.position))

    @property
    def _unevicted(self) -> int:
        return self.cache_size - 1

    @property
    def _earliest(self) -> int:
        dropped = self._dropped(self.position) - self._batch * (self._unthinned is not None)
        return self.cache_size + dropped - self._batch if dropped else 0

    def _write(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None) -> None:
        dropped = self._dropped(self.position)
        super()._write(new_kv, rows)
        if self._dropped(self.position) > dropped:
            self._unthinned = self._cache_array.copy(), self._origins.copy()
            self._thin()
            self._number_slots(self.position)

    def _thin(self) -> None:
        sinks, size, kept = self.n_sinks, self.cache_size, self.cache_size - self._batch
        heads = np.arange(self._origins.shape[1])[:, None]
        layers = zip(
            self._cache_array[0::2, 0], self._cache_array[1::2, 0], self._origins, strict=True
        )
        for keys, values, origins in layers:
            scores = _likeness(keys[:, sinks:size])
            scores[:, scores.shape[1] - (size - sinks) // 4 :] = -np.inf
            scores[origins[:, sinks:] < self.sink_shift + sinks] = (
                np.inf
            )  # further back than the model has learnt
            slots = sinks + np.sort(scores.argsort(stable=True)[:, : kept - sinks])
            for array in (keys, values, origins):
                array[:, sinks:kept] = array[heads, slots]
            keys[:, kept:] = values[:, kept:] = 0
            origins[:, kept:] = self.position + np.arange(self._batch)

    def _number_slots(self, length: int) -> None:
        """As the latest tokens, which is all that the mask needs to show them."""
        end = self._slot(length)
        self.slot_positions[self.n_sinks : end] = np.arange(self.n_sinks, end) + self._dropped(
            length
        )
        self.slot_positions[end:] = EMPTY

    def _restore(self, length: int) -> slice:
        if self._unthinned and self._dropped(length) < self._dropped(self.position):
            (self._cache_array[:], self._origins), self._unthinned = self._unthinned, None
        self._number_slots(length)
        return slice(self._slot(length), self.cache_size)
