"""Guessing a tree of continuations for the rows that a decode step would leave idle. No draft model.

Three sources vote on what follows a context: the text so far, the model's recent predictions on any
row (rejected guesses too), and the table in the .pte. A wrong guess costs nothing but its row.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ane_llama.pte.ngram_table import MASKS, ORDERS, WIDTH, Guesses, NgramTable, draft_probs, follow
from ane_llama.runtime.grammar import Grammar

# Votes by the length of the matching context.
_TEXT = {8: 8.0, 5: 4.0, 3: 2.0, 2: 1.0, 1: 0.3}
_RECENT = {3: 6.0, 2: 2.0, 1: 0.6}
_SHIPPED = {3: 2.0, 2: 1.0, 1: 0.4}
_STAND_IN, _COMMON, _UNKNOWN = 0.15, 0.15, 0.3
_FEW, _CHOICE = 64, 0.05
_CAPACITY = 100_000  # contexts; bounds the memory of an endless generation


class Drafter:
    def __init__(self, shipped: NgramTable | None = None):
        self._shipped = shipped
        self._context = 0
        self._text: dict[int, tuple[int, ...]] = {}
        self._recent: dict[int, tuple[Guesses, ...]] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens to the text."""
        if len(self._text) > _CAPACITY:
            self._text.clear()
        for token in tokens:
            for key in {self._context & MASKS[n] for n in _TEXT}:
                self._text[key] = (token, *self._text.get(key, ())[:2])
            self._context = follow(self._context, token)

    def learn(self, tokens: Sequence[int], parents: Sequence[int], parts: Sequence[Tensor]) -> None:
        """Remember the predictions of a step whose root follows the text."""
        if len(self._recent) > _CAPACITY:
            self._recent.clear()
        values, ids = top_logits(parts, WIDTH)
        contexts: list[int] = []
        for token, parent in zip(tokens, parents, strict=True):
            contexts.append(follow(contexts[parent] if parent >= 0 else self._context, token))
        rows = list(zip(contexts, ids.tolist(), draft_probs(values).tolist(), strict=True))
        for context, ids_of_row, probs in reversed(rows):  # the likeliest rows last, so that they stay
            guesses = {token: prob for token, prob in zip(ids_of_row, probs, strict=True) if prob > 0.005}
            for n in ORDERS:
                key = context & MASKS[n]
                self._recent[key] = (guesses, *self._recent.get(key, ())[: len(ORDERS) - n])

    def _votes(self, context: int) -> Iterator[tuple[float, Guesses]]:
        for n, weight in _TEXT.items():
            if tokens := self._text.get(context & MASKS[n]):
                yield weight, {token: tokens.count(token) / len(tokens) for token in tokens}
                break
        for n, weight in _RECENT.items():
            for age, guesses in enumerate(self._recent.get(context & MASKS[n], ())):
                yield weight / (1 + age), guesses
        if shipped := self._shipped:
            for n, weight in _SHIPPED.items():
                if found := shipped.lookup(context & MASKS[n]):
                    yield weight * found[1], found[0]
            if not found:
                if found := shipped.lookup(follow(0, int(shipped.stand_ins[(context & MASKS[1]) - 1]))):
                    yield _STAND_IN * found[1], found[0]
                yield _COMMON, shipped.common

    def _guess(self, context: int) -> tuple[Guesses, float]:
        """Tokens with their votes, and the votes that make a certainty."""
        scores: Guesses = {}
        total = _UNKNOWN
        for weight, guesses in self._votes(context):
            total += weight
            for token, prob in guesses.items():
                scores[token] = scores.get(token, 0.0) + weight * prob
        return scores, total

    def _guess_within(self, context: int, grammar: Grammar) -> tuple[Guesses, float]:
        if grammar.finished:
            return {}, 1.0
        if forced := grammar.forced():
            return {forced[0]: 1.0}, 1.0
        allowed = grammar.guessable()
        scores = {
            token: votes for token, votes in self._guess(context)[0].items() if token < len(allowed) and allowed[token]
        }
        if np.count_nonzero(allowed) <= _FEW:  # a choice, such as an enum's: one of them must come
            for token in np.flatnonzero(allowed).tolist():
                scores[token] = scores.get(token, 0.0) + _CHOICE
            return scores, sum(scores.values())
        return scores, sum(scores.values()) + _UNKNOWN

    def draft(self, root: int, rows: int, room: int, grammar: Grammar | None = None) -> tuple[list[int], list[int]]:
        """The likeliest tree of at most `rows` tokens and `room` levels: its tokens, and their parents.

        `grammar` is the place after the root. The tokens that it forces are guesses that cannot miss.
        """
        tokens, parents, places = [root], [-1], [grammar]
        contexts, depths, prob = [follow(self._context, root)], [1], 1.0
        offers: list[tuple[Guesses, float]] = []
        waiting: list[tuple[float, int, int]] = []  # each row's best child not yet in the tree

        def offer(row: int) -> None:
            guesses, scale = offers[row]
            if guesses:
                token = max(guesses, key=guesses.__getitem__)
                heapq.heappush(waiting, (-guesses.pop(token) * scale, row, token))

        while len(tokens) < rows:
            if depths[-1] >= room:
                offers.append(({}, 0))
            else:
                guesses, total = (
                    self._guess_within(contexts[-1], places[-1]) if places[-1] else self._guess(contexts[-1])
                )
                offers.append((guesses, prob / (total or 1)))
            offer(len(tokens) - 1)
            if not waiting:
                break
            priority, parent, token = heapq.heappop(waiting)
            offer(parent)
            prob, place = -priority, places[parent]
            tokens.append(token)
            parents.append(parent)
            places.append(place and place.after(token))
            contexts.append(follow(contexts[parent], token))
            depths.append(depths[parent] + 1)
        return tokens, parents


_RUN = 128


def _best_runs(runs: Sequence[Tensor], count: int) -> Tensor:
    if runs[0].dtype == torch.float16:
        # Positive fp16 values order as their bits do, and integers are scanned five times faster.
        peaks, best = torch.cat([run.view(torch.int16).amax(2) for run in runs], 1).topk(count)
        if peaks.min() >= 0:
            return best
    return torch.cat([run.amax(2) for run in runs], 1).float().topk(count).indices


def top_logits(parts: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits and their ids, without joining or widening the vocabulary's parts."""
    rows, size = len(parts[0]), sum(part.shape[1] for part in parts)
    if any(part.shape[1] % _RUN for part in parts[:-1]) or size < _RUN * count:
        values, ids = torch.cat(list(parts), 1).float().topk(min(count, size))
        return values, ids
    if spare := -size % _RUN:
        parts = [*parts[:-1], torch.nn.functional.pad(parts[-1], (0, spare), value=-torch.inf)]
    # The best ids lie in the runs with the best maxima, and a maximum is far cheaper than a top-k.
    runs = [part.view(rows, -1, _RUN) for part in parts]
    best = _best_runs(runs, count)
    picked, start = torch.empty(rows, count, _RUN, dtype=parts[0].dtype).numpy(), 0
    for run in runs:
        local = best.numpy() - start
        row, rank = ((local >= 0) & (local < run.shape[1])).nonzero()
        picked[row, rank] = run.numpy()[row, local[row, rank]]
        start += run.shape[1]
    values, places = torch.from_numpy(picked).flatten(1).float().topk(count)
    return values, best.gather(1, places // _RUN) * _RUN + places % _RUN
