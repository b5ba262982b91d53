"""What a kind of state is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor

from ane_llama.model.interface import CacheGroup, State, TensorSpec
from ane_llama.model.table import Table

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class GroupSpec:
    """One cache group of a signature, with the host's choices for it."""

    name: str
    group: CacheGroup
    states: tuple[State, ...]
    inputs: Mapping[str, TensorSpec]  # the step's tensors that name this group, by name
    outputs: Mapping[str, TensorSpec]
    seq_length: int
    slots: int  # how many of the group's slots to use
    eviction: str
    most_rows: int = field(compare=False)  # of any step
    flexible: bool = field(compare=False)  # whether the network takes only the first slots
    table: Table | None = field(default=None, compare=False, repr=False)  # the signature's


@dataclass(frozen=True)
class StepRows:
    """The tree of one step, over all of its rows. Padding rows repeat row 0."""

    start: int  # the position of row 0, which is the number of tokens committed
    parents: Sequence[int]  # -1 for a row that follows the last committed token
    depths: np.ndarray
    span: int  # how many positions the rows cover
    ancestors: np.ndarray  # bool [rows, rows]: whether the column is on the path to the row
    tokens: np.ndarray  # each row's id

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def positions(self) -> np.ndarray:
        return self.start + self.depths


class GroupState(ABC):
    """The states of one cache group. It fills every input that names the group."""

    roles: ClassVar[frozenset[str]]  # of the inputs that it can fill

    def __init__(self, spec: GroupSpec):
        self.spec = spec

    @abstractmethod
    def reset(self) -> None:
        """Hold no tokens. It is called before the first step."""

    @abstractmethod
    def inputs(self, step: StepRows) -> Mapping[str, Tensor]:
        """By name. They are borrowed until the next call."""

    @abstractmethod
    def commit(self, outputs: Mapping[str, Tensor], path: Sequence[int]) -> None:
        """Take in these rows of the last step, in order. Copy what is kept."""

    @abstractmethod
    def snapshot(self) -> Arrays:
        """All that it holds, in arrays that later steps do not change."""

    @abstractmethod
    def restore(self, snapshot: Arrays) -> None:
        """Become what it was at a snapshot. Copy what is kept: the arrays are borrowed."""

    @property
    def room(self) -> int:
        """How many positions the next step may span."""
        return self.spec.most_rows

    def can_rewind(self, length: int) -> bool:
        """Whether it can go back to its first `length` tokens.

        One that says no even when it is empty goes back by snapshots, which the manager takes.
        """
        return False

    def rewind(self, length: int) -> None:
        """Go back to a length that `can_rewind` allowed."""
        raise NotImplementedError
