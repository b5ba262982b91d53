"""Where in the text a reply may be copying from, even across small edits.

Each place of the text has a score for how well what precedes it aligns with the latest tokens, as
in Smith and Waterman's algorithm. A match adds to a score, and an edit halves it.
"""

import numpy as np

from ane_llama.pte.ngram_table import FULL_STRENGTH, STRENGTH_BITS, WIDTH

LOOK_BACK = 4096  # tokens that are always kept
_MOST_TOKENS = LOOK_BACK + 1024
_MATCH = 8
_BEST_SCORE = 255
_PLACE_BITS = 16
_HIT_WEIGHT = 0.1  # of the latest token, in the rate of hits
_STRENGTHS = np.sqrt(np.arange(_BEST_SCORE + 1) * FULL_STRENGTH).astype(np.uint32)


class Copies:
    """Scores come in rows, one for each context. The last place is the text's end."""

    def __init__(self) -> None:
        self._text = np.zeros(_MOST_TOKENS, np.int32)
        self._length = 0
        self.scores = np.zeros((1, 1), np.uint8)  # after the text itself
        self.hit_rate = 0.0  # of the best aligned place

    def after(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        matches = self._text[: self._length] == tokens[:, None]
        matched = np.minimum(scores[:, :-1], _BEST_SCORE - _MATCH) + _MATCH
        # The token took the place of the text's, or was put in.
        edited = np.maximum(scores[:, :-1], scores[:, 1:]) >> 1
        moved = np.zeros_like(scores)
        moved[:, 1:] = np.where(matches, matched, edited)
        # Or one or two of the text's tokens are left out next.
        following = moved.copy()
        for skipped in (1, 2):
            rest = following[:, skipped:]
            np.maximum(rest, moved[:, :-skipped] >> skipped, out=rest)
        return following

    def propose(self, scores: np.ndarray) -> np.ndarray:
        """[contexts, 2, WIDTH]: the token at the best place, and those at the next best."""
        keys = scores[:, :-1].astype(np.int32) << _PLACE_BITS
        keys |= np.arange(self._length, dtype=np.int32)  # later places win ties
        if self._length > WIDTH:
            keys = np.partition(keys, -WIDTH)[:, -WIDTH:]
        best_scores, places = np.divmod(np.sort(keys)[:, ::-1], 1 << _PLACE_BITS)
        best = self._text[places] << STRENGTH_BITS | _STRENGTHS[best_scores]
        proposals = np.zeros((len(scores), 2, WIDTH), np.uint32)
        proposals[:, 0, : min(self._length, 1)] = best[:, :1]
        proposals[:, 1, : max(best.shape[1] - 1, 0)] = best[:, 1:]
        return proposals

    def follow(self, token: int) -> None:
        """Align with a token, and add it to the text."""
        backwards = self.scores[0, :-1][::-1]
        is_hit = backwards.any() and self._text[self._length - 1 - backwards.argmax()] == token
        self.hit_rate += _HIT_WEIGHT * (float(is_hit) - self.hit_rate)
        self.scores = self.after(self.scores, np.array([token]))
        self.add(token)

    def add(self, token: int) -> None:
        if self._length == _MOST_TOKENS:
            self._text[:LOOK_BACK] = self._text[-LOOK_BACK:]
            self.scores = self.scores[:, -LOOK_BACK - 1 :]
            self._length = LOOK_BACK
        self._text[self._length] = token
        self._length += 1
        self.scores = np.concatenate([self.scores, np.zeros((1, 1), np.uint8)], axis=1)
