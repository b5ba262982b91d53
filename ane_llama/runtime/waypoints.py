"""Snapshots along the text, of the states that cannot rewind. The runner contract has the rule."""

from collections.abc import Mapping, Sequence

from ane_llama.runtime.state.base import Arrays, GroupState

MOST_WAYPOINTS = 5  # a recurrent state takes tens of megabytes
PROMPT_TAIL = 8  # tokens at a prompt's end that a template may rewrite in the next turn

Waypoint = Mapping[str, Arrays]  # by group


class Waypoints:
    """Each is taken between two steps, so it costs no call. `taken` has them by position."""

    def __init__(self, states: Sequence[GroupState]):
        self.states = states
        self.taken: dict[int, Waypoint] = {}
        # If set, a prompt with no system part gets more waypoints before its end, so far apart.
        self.spacing = 0
        self._wanted: tuple[int, ...] = ()

    def clear(self) -> None:
        self.taken = {}
        self._wanted = ()

    def plan(self, length: int, shared: int, reused: int, system_end: int) -> None:
        """For a new prompt. Where it left the last text, the next prompt may well leave it too."""
        end = max(length - PROMPT_TAIL, reused)
        self._wanted = (end, shared) if shared > reused else (end,)
        if self.spacing and not reused and not system_end:
            self._wanted += tuple(end - self.spacing * k for k in range(1, MOST_WAYPOINTS - 1))

    def before_commit(self, start: int, count: int, system_end: int) -> None:
        is_wanted = any(start <= position < start + count for position in self._wanted)
        if is_wanted or start == system_end:
            self.take(start, system_end)

    def take(self, start: int, system_end: int) -> None:
        if not self.states or not start or start in self.taken:
            return
        self.taken[start] = {state.spec.name: state.snapshot() for state in self.states}
        if len(self.taken) > MOST_WAYPOINTS:
            _, *later = sorted(self.taken)
            del self.taken[next(position for position in later if position != system_end)]

    def go_back(self, position: int) -> None:
        for state in self.states:
            state.restore(self.taken[position][state.spec.name])
        self.taken = {at: waypoint for at, waypoint in self.taken.items() if at <= position}
