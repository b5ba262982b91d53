"""Guessing a tree of continuations for the rows that a decode step would leave idle. No draft model.

Three sources vote on what follows a context: the text so far, the model's recent predictions on any
row (rejected guesses too), and the table in the .pte. A wrong guess costs nothing but its row.
"""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from ane_llama.runtime.successors import MASKS, ORDERS, WIDTH, Guesses, Successors, follow, likely

# Votes by the length of the matching context.
_TEXT = {8: 8.0, 5: 4.0, 3: 2.0, 2: 1.0, 1: 0.3}
_RECENT = {3: 6.0, 2: 2.0, 1: 0.6}
_SHIPPED = {3: 2.0, 2: 1.0, 1: 0.4}
_STAND_IN, _COMMON, _UNKNOWN = 0.15, 0.15, 0.3
_CAPACITY = 100_000  # contexts; bounds the memory of an endless generation
_RUN = 128


def top_logits(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's WIDTH largest logits and their ids, without joining or widening the parts."""
    rows = len(parts[0])
    if any(part.shape[1] % _RUN for part in parts[:-1]) or sum(p.shape[1] for p in parts) < _RUN * WIDTH:
        logits = torch.cat(list(parts), 1).float()
        return tuple(logits.topk(min(WIDTH, logits.shape[1])))  # type: ignore[return-value]
    if spare := -parts[-1].shape[1] % _RUN:
        parts = [*parts[:-1], torch.nn.functional.pad(parts[-1], (0, spare), value=-torch.inf)]
    # The best ids lie in the runs with the best maxima, and a maximum is far cheaper than a top-k.
    runs = [part.view(rows, -1, _RUN) for part in parts]
    best = torch.cat([run.amax(2) for run in runs], 1).float().topk(WIDTH).indices
    picked, start = torch.empty(rows, WIDTH, _RUN, dtype=parts[0].dtype).numpy(), 0
    for run in runs:
        local = best.numpy() - start
        row, rank = ((local >= 0) & (local < run.shape[1])).nonzero()
        picked[row, rank] = run.numpy()[row, local[row, rank]]
        start += run.shape[1]
    values, places = torch.from_numpy(picked).flatten(1).float().topk(WIDTH)
    return values, best.gather(1, places // _RUN) * _RUN + places % _RUN


class Drafter:
    def __init__(self, shipped: Successors | None = None):
        self._shipped = shipped
        self._context = 0
        self._text: dict[int, list[int]] = {}
        self._recent: dict[int, list[Guesses]] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens to the text."""
        if len(self._text) > _CAPACITY:
            self._text.clear()
        for token in tokens:
            for key in {self._context & MASKS[n] for n in _TEXT}:
                self._text[key] = [token, *self._text.get(key, ())[:2]]
            self._context = follow(self._context, token)

    def learn(self, tokens: Sequence[int], parents: Sequence[int], parts: Sequence[Tensor]) -> None:
        """Remember the predictions of a step whose root follows the text."""
        if len(self._recent) > _CAPACITY:
            self._recent.clear()
        values, ids = top_logits(parts)
        contexts: list[int] = []
        for token, parent in zip(tokens, parents, strict=True):
            contexts.append(follow(contexts[parent] if parent >= 0 else self._context, token))
        rows = list(zip(contexts, ids.tolist(), likely(values).tolist(), strict=True))
        for context, successors, chances in reversed(rows):  # the likeliest rows last, so that they stay
            guesses = [guess for guess in zip(successors, chances, strict=True) if guess[1] > 0.005]
            for n in ORDERS:
                key = context & MASKS[n]
                self._recent[key] = [guesses, *self._recent.get(key, ())[: len(ORDERS) - n]]

    def _votes(self, context: int) -> Iterator[tuple[float, Guesses]]:
        for n, weight in _TEXT.items():
            if tokens := self._text.get(context & MASKS[n]):
                yield weight, [(token, 1 / len(tokens)) for token in tokens]
                break
        for n, weight in _RECENT.items():
            for age, guesses in enumerate(self._recent.get(context & MASKS[n], ())):
                yield weight / (1 + age), guesses
        if shipped := self._shipped:
            for n, weight in _SHIPPED.items():
                if found := shipped.lookup(context & MASKS[n]):
                    yield weight * min(found[1], 16) ** 0.5, found[0]
            if not found:
                if found := shipped.lookup(follow(0, int(shipped.stand_ins[(context & MASKS[1]) - 1]))):
                    yield _STAND_IN * min(found[1], 16) ** 0.5, found[0]
                yield _COMMON, shipped.common

    def _guess(self, context: int) -> tuple[Guesses, float]:
        """Tokens with their votes, best first, and the votes that make a certainty."""
        scores: dict[int, float] = {}
        total = _UNKNOWN
        for weight, guesses in self._votes(context):
            total += weight
            for token, chance in guesses:
                scores[token] = scores.get(token, 0.0) + weight * chance
        return sorted(scores.items(), key=itemgetter(1), reverse=True), total

    def draft(self, root: int, rows: int, room: int) -> tuple[list[int], list[int]]:
        """The likeliest tree of at most `rows` tokens and `room` levels: its tokens, and their parents."""
        tokens, parents = [root], [-1]
        contexts, depths, chance = [follow(self._context, root)], [1], 1.0
        offers: list[tuple[Guesses, float]] = []
        waiting: list[tuple[float, int, int]] = []  # each row's best child not yet in the tree

        def offer(row: int, rank: int) -> None:
            guesses, scale = offers[row]
            if rank < len(guesses):
                heapq.heappush(waiting, (-guesses[rank][1] * scale, row, rank))

        while len(tokens) < rows:
            guesses, total = self._guess(contexts[-1]) if depths[-1] < room else ([], 1.0)
            offers.append((guesses, chance / total))
            offer(len(tokens) - 1, 0)
            if not waiting:
                break
            priority, parent, rank = heapq.heappop(waiting)
            offer(parent, rank + 1)
            token, chance = offers[parent][0][rank][0], -priority
            tokens.append(token)
            parents.append(parent)
            contexts.append(follow(contexts[parent], token))
            depths.append(depths[parent] + 1)
        return tokens, parents
