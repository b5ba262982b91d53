"""Ending a number or a stretch of white space that a grammar would let run on for ever."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

MOST_DIGITS = 20  # in a row: enough for any 64-bit integer, and for any double's fraction
MOST_EXPONENT_DIGITS = 2  # with more, a double may overflow
MOST_SPACES = 64

_DIGITS, _SPACES = b"0123456789", b" \t\r\n"
_EXPONENT = re.compile(rb"\d[eE][+-]?\d*\Z")
_ONLY_IN_A_STRING = (b'"', b"z")  # where either may follow the digits, they are no number


class RunOnGuard:
    def __init__(self, printed: Sequence[bytes]):
        """`printed` has each token's bytes."""
        self._printed = printed

    @staticmethod
    def tail(text: bytes) -> bytes:
        """As much of a text's end as `limited` looks at."""
        return text[-MOST_SPACES:]

    def limited(self, allowed: np.ndarray, tail: bytes) -> np.ndarray:
        """The allowed tokens without those that go on too long, as far as that leaves any."""
        if spaces := len(tail) - len(tail.rstrip(_SPACES)):
            return _first_with_any(allowed & (self._spaces <= MOST_SPACES - spaces), allowed)
        digits = len(tail) - len(tail.rstrip(_DIGITS))
        is_exponent = _EXPONENT.search(tail)
        if not (digits or is_exponent) or allowed[self._string_ids].any():
            return allowed
        most = MOST_EXPONENT_DIGITS if is_exponent else MOST_DIGITS
        within = allowed & (self._digits <= max(most - digits, 0))
        if within.any():
            return within
        # A number that must exceed 0 cannot end while it has only zeros.
        is_all_zeros = not tail[-MOST_DIGITS:].strip(b"0")
        return _first_with_any(allowed & ~(self._zeros & is_all_zeros), allowed)

    @cached_property
    def _spaces(self) -> np.ndarray:
        return self._leading(_SPACES)

    @cached_property
    def _digits(self) -> np.ndarray:
        return self._leading(_DIGITS)

    @cached_property
    def _zeros(self) -> np.ndarray:
        return self._leading(b"0") > 0

    @cached_property
    def _string_ids(self) -> list[int]:
        return [id_ for id_, data in enumerate(self._printed) if data in _ONLY_IN_A_STRING]

    def _leading(self, characters: bytes) -> np.ndarray:
        return np.array([len(data) - len(data.lstrip(characters)) for data in self._printed])


def _first_with_any(preferred: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return preferred if preferred.any() else otherwise
