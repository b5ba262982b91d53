"""What may follow a context, as many sources see it. Each works on a batch of contexts at once.

A context is a row of its last tokens, each plus 1, the latest first. A source looks at some places of it, and holds
WIDTH packed guesses for them.
"""

import numpy as np

from ane_llama.pte.ngram_table import BITS, ORDERS, WIDTH, NgramTable

LONGEST = 5
# The text so far, by the length of the match.
TEXT = tuple(range(n) for n in (5, 3, 2, 1))
# The model's recent predictions on any row, rejected guesses too: the places that must match, and how many are used.
# Where the latest token need not match, a wrong guess has shown what follows the right one.
RECENT = (((0, 1, 2), 1), ((0, 1), 3), ((0,), 3), ((1, 2, 3), 3), ((1, 2), 1), ((0, 2, 3), 1))
_PLACES = (*TEXT, *(places for places, _ in RECENT))
_USED = (*[1] * len(TEXT), *(used for _, used in RECENT))
_KEPT, _FADING = 3, 32
_SLOT_BITS = (
    13  # a newer context takes an older one's slot, so an endless generation needs no more memory
)

_FACTORS = np.array(
    [
        [pow(0x9E3779B97F4A7C15, place + 1, 2**64) * (place in used) for used in _PLACES]
        for place in range(LONGEST)
    ],
    np.uint64,
)
_STARTS = (np.arange(len(_PLACES)) << _SLOT_BITS) + 1  # slot 0 stays empty, and serves every miss
_TABLES, _AGES = np.array(
    [(table, age) for table, used in enumerate(_USED) for age in range(used)]
).T
_PACKING = np.array(
    [[(place < n) << BITS * min(place, n - 1) for n in (*ORDERS, 1)] for place in range(LONGEST)]
)


class Guesses:
    def __init__(self, shipped: NgramTable | None):
        self._shipped = shipped
        self._keys = np.zeros((len(_PLACES) << _SLOT_BITS) + 1, np.uint64)
        self._guesses = np.zeros((len(self._keys), _KEPT, WIDTH), np.uint32)

    def _find(
        self, contexts: np.ndarray, tables: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each context's key and slot in each table, and whether the slot is that context's."""
        keys = contexts.view(np.uint64) @ _FACTORS[:, tables]
        slots = (keys >> 64 - _SLOT_BITS).view(np.int64) + _STARTS[tables]
        return keys, slots, self._keys[slots] == keys

    def add_text(self, context: np.ndarray, token: int) -> None:
        keys, slots, known = self._find(context, slice(len(TEXT)))
        self._guesses[slots, 0, 1:] = (
            np.maximum(self._guesses[slots * known, 0, :-1], _FADING) - _FADING
        )
        self._keys[slots], self._guesses[slots, 0, 0] = keys, token << 8 | 255

    def add_predictions(self, contexts: np.ndarray, guesses: np.ndarray) -> None:
        """The rows come likeliest first, and those are the ones that stay."""
        keys, slots, known = (
            array.ravel() for array in self._find(contexts, slice(len(TEXT), None))
        )
        order = slots.argsort(stable=True)
        keys, slots = keys[order], slots[order]
        first = slots.searchsorted(slots)
        rank = np.arange(len(slots)) - first
        heads = rank == 0
        self._guesses[slots[heads], 1:] = self._guesses[(slots * known[order])[heads], :-1]
        self._keys[slots[heads]] = keys[heads]
        kept = (rank < _KEPT) & (keys == keys[first])
        self._guesses[slots[kept], rank[kept], : guesses.shape[1]] = guesses[
            order[kept] // len(RECENT)
        ]

    def __call__(self, contexts: np.ndarray) -> np.ndarray:
        """[contexts, sources, WIDTH]"""
        _, slots, known = self._find(contexts)
        found = self._guesses.reshape(-1, WIDTH).take(
            (slots * known).take(_TABLES, 1) * _KEPT + _AGES, 0
        )
        if not (table := self._shipped):
            return found
        keys = contexts @ _PACKING
        keys[:, -1] = table.stand_ins[keys[:, -1] - 1] + 1
        rows = table.contexts[:-1].searchsorted(keys)
        known = table.contexts[rows] == keys
        known[:, -1] &= ~known[:, -2]  # a stand-in serves only a token that has no row
        shipped, common = (
            table.guesses.take(rows, 0) * known[..., None],
            table.common[None].repeat(len(keys), 0),
        )
        return np.concatenate([found, shipped, common], 1)
