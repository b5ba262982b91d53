"""Comparing runs of token ids."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def shared_length(a: Iterable[object], b: Iterable[object]) -> int:
    """How many items the two have in common from their start."""
    return sum(takewhile(bool, map(operator.eq, a, b)))
