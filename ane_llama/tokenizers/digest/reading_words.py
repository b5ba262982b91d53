"""A digest's model, from a word to its ids, so that export can check it. It is not quick."""

import bisect
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import numpy as np

from ane_llama.tokenizers.digest.reading_steps import token_text, unsplit_start
from ane_llama.tokenizers.digest.record import ID_BITS, NO_ID, RANK_BITS, Digest

_Symbol = TypeVar("_Symbol")


def _merged(
    symbols: list[_Symbol], merge_of: Callable[[_Symbol, _Symbol], tuple[int, _Symbol] | None]
) -> list[_Symbol]:
    """Joins the neighbours of lowest rank, the leftmost first, until none can be."""
    while True:
        offers = enumerate(itertools.starmap(merge_of, itertools.pairwise(symbols)))
        ranked = [(offer[0], place, offer[1]) for place, offer in offers if offer]
        if not ranked:
            return symbols
        _, place, joined = min(ranked)
        symbols[place : place + 2] = [joined]


class WordModel:
    def __init__(self, digest: Digest):
        self._digest, self._arrays, self._model = digest, digest.arrays, digest.fields["model"]
        self._text = partial(token_text, digest)
        self._piece = cache(self._find_piece)

    def encode(self, word: str) -> list[int]:
        if self._model["kind"] == "merges":
            alphabet = dict(self._arrays["alphabet"].tolist())
            ids = self._known([(c.encode(), alphabet.get(ord(c), NO_ID)) for c in word])
            whole = self._whole(b"".join(map(self._text, ids)))
            return whole or _merged(ids, cache(self._listed_merge))
        if whole := self._whole(word.encode()):
            return whole
        texts = self._likeliest(word) if self._model["kind"] == "unigram" else self._joined(word)
        return self._known([(text, self._piece(text)) for text in texts])

    def _whole(self, text: bytes) -> list[int]:
        is_found = self._model.get("whole_words") and self._piece(text) != NO_ID
        return [self._piece(text)] if is_found else []

    def _find_piece(self, text: bytes) -> int:
        by_text, ranks = self._arrays["by_text"], self._arrays["ranks"]
        place = min(bisect.bisect_left(by_text, text, key=self._text), len(by_text) - 1)
        id_ = int(by_text[place])
        is_piece = id_ < len(ranks) and ranks[id_] != NO_ID
        return id_ if is_piece and self._text(id_) == text else NO_ID

    def _known(self, symbols: list[tuple[bytes, int]]) -> list[int]:
        """With bytes, or the unknown token, in place of what has no id."""
        byte_ids = self._arrays.get("byte_ids", np.full(256, NO_ID))
        unknown_id, was_unknown = self._model.get("unknown_id", NO_ID), False
        ids: list[int] = []
        for text, id_ in symbols:
            own = byte_ids[list(text)].tolist() if id_ == NO_ID else [id_]
            if NO_ID not in own:
                ids += own
            elif unknown_id != NO_ID and not (was_unknown and self._model["fuses_unknown"]):
                ids.append(unknown_id)
            was_unknown = NO_ID in own
        return ids

    def _listed_merge(self, left: int, right: int) -> tuple[int, int] | None:
        merges, pair = self._arrays["merges"], left << ID_BITS | right
        end = merges.searchsorted(np.uint64(pair + 1 << RANK_BITS))
        found, rank = divmod(int(merges[end - 1]), 1 << RANK_BITS) if end else (NO_ID, 0)
        return (rank, int(self._arrays["merged"][rank])) if found == pair else None

    def _joined(self, word: str) -> list[bytes]:
        rest, symbols, unsplit = word.encode(), [], set()
        while rest:
            symbol = unsplit_start(self._digest, rest)
            unsplit.add(symbol)
            if not symbol:
                symbol = (
                    rest[:1] if "starts_from_bytes" in self._model else rest.decode()[0].encode()
                )
            symbols.append(symbol)
            rest = rest[len(symbol) :]

        def merge_of(left: bytes, right: bytes) -> tuple[int, bytes] | None:
            id_ = NO_ID if unsplit & {left, right} else self._piece(left + right)
            return None if id_ == NO_ID else (self._arrays["ranks"][id_], left + right)

        return _merged(symbols, merge_of)

    def _likeliest(self, word: str) -> list[bytes]:
        best: dict[int, tuple[np.float32, list[bytes]]] = {0: (np.float32(0), [])}  # by its end
        for start, end in itertools.combinations(range(len(word) + 1), 2):
            text = word[start:end].encode()
            id_ = self._piece(text)
            if id_ == NO_ID and end == start + 1:
                id_ = self._model["unknown_id"]
            if id_ != NO_ID:
                score = best[start][0] + self._arrays["scores"][id_]
                if end not in best or score > best[end][0]:
                    best[end] = score, [*best[start][1], text]
        return best[len(word)][1]
