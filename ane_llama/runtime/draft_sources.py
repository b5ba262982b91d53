"""The drafter's sources: what may follow a context. Each works on a batch of contexts at once.

A context is a row of its last tokens, each plus 1, the latest first. A source matches some places
of it, and gives WIDTH proposals. `pte/draft_scorer.py` lists the sources.
"""

import numpy as np

from ane_llama.pte.draft_scorer import RECENT_AGES, TABLE_LENGTHS, TEXT_LENGTHS
from ane_llama.pte.ngram_table import (
    FULL_STRENGTH,
    STRENGTH_BITS,
    TOKEN_BITS,
    WIDTH,
    NgramTable,
)

CONTEXT_LENGTH = 5

# One hash table for each way of matching a context: the text's, then the recent predictions'.
_MATCHED_PLACES = [*(range(length) for length in TEXT_LENGTHS), *RECENT_AGES]
_ALL_TABLES = slice(None)
_TEXT_TABLES = slice(len(TEXT_LENGTHS))
_RECENT_TABLES = slice(len(TEXT_LENGTHS), None)
# A newer context takes an older one's slot, so an endless generation needs no more memory.
_SLOT_BITS = 13
_EMPTY_SLOT = 0  # never written, and read for every miss
_FIRST_SLOTS = 1 + (np.arange(len(_MATCHED_PLACES)) << _SLOT_BITS)
_FILE_SOURCES = len(TABLE_LENGTHS) + 2  # with the stand-in and the common tokens
_AGES = 3  # lists of proposals in a slot
_FADING = 32  # the strength that a token of the text loses when another follows its context
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Fibonacci hashing's multiplier


def _hash_factors() -> np.ndarray:
    """[places, tables]: a context times this is its key in each hash table."""
    factors = np.zeros((CONTEXT_LENGTH, len(_MATCHED_PLACES)), np.uint64)
    for table, places in enumerate(_MATCHED_PLACES):
        for place in places:
            factors[place, table] = pow(_GOLDEN_RATIO, place + 1, 2**64)
    return factors


def _ngram_factors() -> np.ndarray:
    """[places, lengths]: the same for the file's table. The last column is for the stand-in."""
    lengths = (*TABLE_LENGTHS, 1)
    factors = np.zeros((CONTEXT_LENGTH, len(lengths)), np.int64)
    for column, length in enumerate(lengths):
        for place in range(length):
            factors[place, column] = 1 << (TOKEN_BITS * place)
    return factors


def _hashed_sources() -> np.ndarray:
    """Two rows: each source's hash table, and the age that it reads there."""
    sources = [(table, 0) for table in range(len(TEXT_LENGTHS))]
    for table, ages in enumerate(RECENT_AGES.values(), len(TEXT_LENGTHS)):
        sources += [(table, age) for age in range(ages)]
    return np.array(sources).T


_HASH_FACTORS = _hash_factors()
_NGRAM_FACTORS = _ngram_factors()
_SOURCE_TABLES, _SOURCE_AGES = _hashed_sources()


class Sources:
    def __init__(self, table: NgramTable | None):
        self._table = table if table and len(table.contexts) else None
        slots = 1 + (len(_MATCHED_PLACES) << _SLOT_BITS)
        self._keys = np.zeros(slots, np.uint64)
        self._proposals = np.zeros((slots, _AGES, WIDTH), np.uint32)

    def _locate(self, contexts: np.ndarray, tables: slice) -> tuple[np.ndarray, np.ndarray]:
        """Each context's key and slot in each of the hash tables."""
        keys = contexts.view(np.uint64) @ _HASH_FACTORS[:, tables]
        top_bits = (keys >> (64 - _SLOT_BITS)).view(np.int64)
        return keys, _FIRST_SLOTS[tables] + top_bits

    def _readable(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The slots, with the empty one in place of any that another context holds."""
        return np.where(self._keys[slots] == keys, slots, _EMPTY_SLOT)

    def add_text(self, context: np.ndarray, token: int) -> None:
        keys, slots = self._locate(context, _TEXT_TABLES)
        earlier = self._proposals[self._readable(keys, slots), 0, :-1]
        self._proposals[slots, 0, 1:] = np.maximum(earlier, _FADING) - _FADING
        self._proposals[slots, 0, 0] = token << STRENGTH_BITS | FULL_STRENGTH
        self._keys[slots] = keys

    def add_predictions(self, contexts: np.ndarray, proposals: np.ndarray) -> None:
        """One step's rows, likeliest first. Where several want a slot, the first decides."""
        keys, slots = self._locate(contexts, _RECENT_TABLES)
        order = slots.ravel().argsort(stable=True)
        rows = order // len(RECENT_AGES)
        keys, slots = keys.ravel()[order], slots.ravel()[order]
        first_in_slot = slots.searchsorted(slots)
        ranks = np.arange(len(slots)) - first_in_slot

        # The first row claims the slot, and what its context had there grows older.
        first = ranks == 0
        claimed, new_keys = slots[first], keys[first]
        self._proposals[claimed, 1:] = self._proposals[self._readable(new_keys, claimed), :-1]
        self._keys[claimed] = new_keys

        # Further rows with the same context take the place of the older predictions.
        kept = (ranks < _AGES) & (keys == keys[first_in_slot])
        self._proposals[slots[kept], ranks[kept], : proposals.shape[1]] = proposals[rows[kept]]

    def propose(self, contexts: np.ndarray) -> np.ndarray:
        """[contexts, sources, WIDTH]."""
        slots = self._readable(*self._locate(contexts, _ALL_TABLES))
        lists = slots.take(_SOURCE_TABLES, axis=1) * _AGES + _SOURCE_AGES
        hashed = self._proposals.reshape(-1, WIDTH).take(lists, axis=0)
        if self._table is None:
            return np.pad(hashed, [(0, 0), (0, _FILE_SOURCES), (0, 0)])
        common = self._table.common[None, None].repeat(len(contexts), axis=0)
        return np.concatenate([hashed, _look_up(self._table, contexts), common], axis=1)


def _look_up(table: NgramTable, contexts: np.ndarray) -> np.ndarray:
    """The table's proposals for each length of context, and then for the stand-in."""
    keys = contexts @ _NGRAM_FACTORS
    keys[:, -1] = table.stand_ins[contexts[:, 0] - 1] + 1
    rows = table.contexts[:-1].searchsorted(keys)  # without the last, no row is past the end
    found = table.contexts[rows] == keys
    found[:, -1] &= ~found[:, -2]  # a stand-in serves only a token that has no row
    return table.proposals.take(rows, axis=0) * found[..., None]
