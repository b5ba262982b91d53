"""Guessing a tree of continuations for the rows that a decode step would leave idle. No draft model.

The sources in `guesses.py` vote on what follows each node, and the tree holds the nodes that are likeliest to be
reached. A wrong guess costs nothing but its row.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ane_llama.pte.ngram_table import WIDTH, NgramTable, draft_probs, packed
from ane_llama.runtime.grammar import Grammar
from ane_llama.runtime.guesses import LONGEST, Guesses
from ane_llama.runtime.top_logits import top_logits

# For each source, in the order of `Guesses`: the text, recent predictions, the file's table. They are fitted by
# benchmarks/fit_drafter.py, and the C++ runner has a copy.
VOTES = np.array(
    [183, 137, 75, 21, 107, 102, 86, 44, 85, 49, 42, 8, 35, 33, 31, 119, 56, 43, 37, 23, 38]
)
UNKNOWN = 25500.0**2  # what a token that no source names counts for
_FEW, _CHOICE = 64, 0.05


def _after(contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return np.concatenate([tokens[:, None] + 1, contexts[:, :-1]], 1)


class Drafter:
    def __init__(self, shipped: NgramTable | None = None):
        self._guesses = Guesses(shipped)
        self._context = np.zeros((1, LONGEST), np.int64)

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens to the text."""
        for token in tokens:
            self._guesses.add_text(self._context[0], token)
            self._context = _after(self._context, np.array([token]))

    def learn(self, tokens: Sequence[int], parents: Sequence[int], parts: Sequence[Tensor]) -> None:
        """Remember the predictions of a step whose root follows the text."""
        values, ids = top_logits(parts, WIDTH)
        self.remember(
            tokens, parents, packed(ids.numpy(), draft_probs(values).nan_to_num(0).numpy())
        )

    def remember(self, tokens: Sequence[int], parents: Sequence[int], guesses: np.ndarray) -> None:
        # The text's last tokens go before the rows, as the root's ancestors.
        nodes = np.concatenate([self._context[0, ::-1], np.add(tokens, 1)])
        above = np.concatenate([np.arange(-1, LONGEST - 1), np.add(parents, LONGEST)])
        lineage = [np.arange(LONGEST, len(nodes))]
        while len(lineage) < LONGEST:
            lineage.append(above[lineage[-1]])
        self._guesses.add_predictions(nodes[np.stack(lineage, 1)], guesses)

    def _children(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Guesses as three flat arrays: the context's number, a token, and its chance of being next."""
        found = self._guesses(contexts)
        found = found.reshape(len(found), -1).astype(np.int64)
        votes = (found & 255) * VOTES.repeat(WIDTH)[: found.shape[1]]
        # Context, token and vote in one integer, so that a plain sort groups the votes.
        cast = (
            (np.arange(len(found))[:, None] << 40 | found >> 8 << 16 | votes)
            .ravel()
            .compress(votes.ravel() > 0)
        )
        cast.sort()
        pairs = cast >> 16
        starts = np.flatnonzero(pairs != np.concatenate([[-1], pairs[:-1]]))
        scores, whose = np.square(np.add.reduceat(cast & 0xFFFF, starts)), pairs[starts] >> 24
        return (
            whose,
            pairs[starts] & 0xFFFFFF,
            scores / (np.bincount(whose, scores) + UNKNOWN)[whose],
        )

    def draft(
        self, root: int, rows: int, room: int, grammar: Grammar | None = None
    ) -> tuple[list[int], list[int]]:
        """A likely tree of at most `rows` tokens and `room` levels: its tokens, and their parents.

        `grammar` is the place after the root. The tokens that it forces are guesses that cannot miss.
        """
        tokens, parents, chances = np.array([root]), np.array([-1]), np.ones(1)
        growing, contexts, places, best = (
            np.array([0]),
            _after(self._context, tokens),
            [grammar],
            np.array([0]),
        )
        for _ in range(min(room, rows) - 1):
            whose, guessed, chance = self._children(contexts)
            if grammar:
                within = [
                    _within(place, guessed[whose == i], chance[whose == i])
                    for i, place in enumerate(places)
                ]
                whose = np.repeat(np.arange(len(places)), [len(own) for own, _ in within])
                guessed, chance = map(np.concatenate, zip(*within, strict=True))
            start, chance = len(tokens), chance * chances[growing][whose]
            new = np.flatnonzero(chance > (chances[best[-1]] if len(best) == rows else 0))
            tokens, parents = (
                np.concatenate([tokens, guessed[new]]),
                np.concatenate([parents, growing[whose[new]]]),
            )
            chances = np.concatenate([chances, chance[new]])
            # No child is likelier than its parent, so a stable sort puts every node after its parent.
            best = (-chances).argsort(stable=True)[:rows]
            # The children of a level's least likely nodes would seldom get a row.
            if not len(growing := best[best >= start][: max(rows // 3, 2)]):
                break
            sources = whose[new[growing - start]]
            contexts = _after(contexts[sources], tokens[growing])
            if grammar:
                above = (places[source] for source in sources)
                places = [
                    at and at.after(token)
                    for at, token in zip(above, tokens[growing].tolist(), strict=True)
                ]
        row_of = np.full(len(tokens) + 1, -1)
        row_of[best] = np.arange(len(best))
        return tokens[best].tolist(), row_of[parents[best]].tolist()


def _within(
    grammar: Grammar | None, tokens: np.ndarray, chances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The guesses that a grammar leaves, with their chances."""
    if grammar is None or grammar.finished:
        return tokens[:0], chances[:0]
    if forced := grammar.forced():
        return np.array(forced[:1]), np.ones(1)
    allowed = grammar.guessable()
    kept = (tokens < len(allowed)) & allowed[tokens.clip(max=len(allowed) - 1)]
    unknown = max(1 - chances.sum(), 1e-6)
    if np.count_nonzero(allowed) > _FEW:
        return tokens[kept], chances[kept] / (chances[kept].sum() + unknown)
    choices = np.flatnonzero(allowed)  # such as an enum's: one of them must come
    votes = np.full(len(choices), _CHOICE * unknown)
    votes[choices.searchsorted(tokens[kept])] += chances[kept]
    return choices, votes / (votes.sum() or 1)
