"""What an eviction policy decides. It holds no state: all follows from the length of the text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ane_llama.runtime.state.store import Store, UndoLog


@dataclass(frozen=True)
class Policy(ABC):
    size: int  # slots in use
    n_sinks: int
    reach: int | None  # in training, a token saw at most this many, itself included

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The longest text of which nothing is evicted."""

    @property
    @abstractmethod
    def window(self) -> int:
        """From how far a token may see a key that is not a sink."""

    @property
    @abstractmethod
    def sure_window(self) -> int:
        """How many of the latest tokens are certain to be held."""

    @abstractmethod
    def evicted(self, length: int) -> int:
        """How many tokens are no longer held. The rest fill the first slots."""

    @abstractmethod
    def sink_shift(self, length: int) -> int:
        """How far the sinks' keys are rotated forward, to stay within reach."""

    @abstractmethod
    def room(self, length: int) -> int | None:
        """How many positions a step may span, if there is a limit."""

    @abstractmethod
    def make_way(self, store: Store, log: UndoLog, position: int) -> int:
        """The slot for the token at `position`. What that held goes to the log."""

    @abstractmethod
    def after_commit(self, store: Store, log: UndoLog, length: int, offsets: np.ndarray) -> None:
        """Evict ahead of the next step. `offsets` is what the stored keys lack."""

    @abstractmethod
    def bring_back(self, store: Store, log: UndoLog, count: int) -> None:
        """Undo the last `count` evictions, over the tokens that came after them."""
