"""What a digest holds."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

NO_ID = -1
# A merge is one number: the left id, then the right id, then its rank.
ID_BITS = 21
RANK_BITS = 22

Step = dict[str, Any]


class Undigestible(Exception):
    """The tokenizer does something that the tables cannot say. The message names it."""


class Op(IntEnum):
    """Of a pattern's program. An instruction is one of these and its argument."""

    TAKE = 0  # one character of that class
    FORK = 1  # go on, and if that fails go to the argument
    JUMP = 2
    MATCH = 3
    # These three run the instructions that follow, up to their MATCH, and then go to the argument.
    AHEAD = 4
    NOT_AHEAD = 5
    ATOMIC = 6
    BEHIND = 7  # the character before is of that class


@dataclass
class Digest:
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, kind: str, array: np.ndarray) -> int:
        """Stores it as `kind` and a number, which is returned. Equal arrays are stored once."""
        number = 0
        while not np.array_equal(self.arrays.setdefault(f"{kind}{number}", array), array):
            number += 1
        return number
