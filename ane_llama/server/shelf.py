"""Conversations that the cache has had to put aside, for clients that take turns."""

from collections.abc import Sequence

from ane_llama.runtime.input_manager import InputManager, Snapshot
from ane_llama.tokenizers.ids import shared_length

MOST_SNAPSHOTS = 4  # each takes as much memory as the cache


class Shelf:
    def __init__(self) -> None:
        self._snapshots: list[Snapshot] = []  # the latest last

    def bring(self, manager: InputManager, ids: Sequence[int]) -> None:
        """Give the manager the text that shares most with a prompt, and keep what it would lose."""
        held = _shared_steps(manager, ids)
        best = max(self._snapshots, key=lambda each: _shared_steps(each, ids), default=None)
        if best and _shared_steps(best, ids) <= held:
            best = None
        if best:
            self._snapshots = [each for each in self._snapshots if each is not best]
            if _loses_steps(best, ids):
                self._snapshots.append(best)
        if manager.is_intact and _loses_steps(manager, ids):
            self._put(manager.snapshot())
        if best:
            manager.restore(best)

    def _put(self, new: Snapshot) -> None:
        others = [each for each in self._snapshots if _loses_steps(each, new.ids)]
        self._snapshots = [*others, new][-MOST_SNAPSHOTS:]


def _shared_steps(text: InputManager | Snapshot, ids: Sequence[int]) -> int:
    """How many tokens they share, in whole steps."""
    shared = shared_length(text.ids, ids)
    return max(end for end in text.step_ends if end <= shared)


def _loses_steps(text: InputManager | Snapshot, ids: Sequence[int]) -> bool:
    return _shared_steps(text, ids) < text.step_ends[-1]
