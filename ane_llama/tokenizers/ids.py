"""Comparing runs of token ids."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def shared_length(a: Iterable[int], b: Iterable[int]) -> int:
    """How many ids the two have in common from their start."""
    return sum(takewhile(bool, map(operator.eq, a, b)))
