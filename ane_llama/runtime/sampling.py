"""The options of decoding, and choosing the next token from one row of logits."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ane_llama.options import check_fields
from ane_llama.runtime.grammar import Grammar


@dataclass(frozen=True)
class DecodingOptions:
    temperature: float = 0.6
    top_p: float = 0.9
    top_k: int = 0
    seed: int | None = None
    n_steps: int | None = None
    max_seq_length: int | None = None
    speculation: bool = True
    stop: Sequence[str] = ()
    repetition_penalty: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        check_fields(self)


class Sampler:
    """Draws one random number per token, so a seed gives the same text however the calls were arranged."""

    def __init__(
        self,
        options: DecodingOptions,
        vocab_size: int | None = None,
        prompt: Iterable[int] = (),
        grammar: Grammar | None = None,
        numbers: random.Random | None = None,
    ):
        self.options, self.grammar = options, grammar
        self._vocab_size = vocab_size  # a head may have spare rows that the tokenizer cannot print
        self._random = numbers or random.Random(options.seed)
        self._seen = set(prompt)

    def __call__(self, logits: Tensor) -> int:
        """Draw the next token. It then counts as part of the text, for the penalty and the grammar."""
        row, penalty = (
            logits.numpy()[: self._vocab_size],
            np.float32(self.options.repetition_penalty),
        )
        if penalty != 1:
            row, seen = row.copy(), list(self._seen)
            row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        if self.grammar:
            row = np.where(self.grammar.allowed(), row, -np.inf)
        self._seen.add(token := self._draw(row))
        if self.grammar:
            self.grammar = self.grammar.after(token)
        return token

    def _draw(self, row: np.ndarray) -> int:
        options = self.options
        if options.temperature < 1e-6:
            return int(row.argmax())
        weights = row - row.max()
        np.exp(np.divide(weights, np.float32(options.temperature), out=weights), out=weights)
        # Tokens this light add up to less than top_p discards, so only the others need sorting.
        total = weights.sum()
        ids = np.flatnonzero(
            weights > (0 if options.top_k else (1 - options.top_p) * total / (2 * len(row)))
        )
        weights = weights[ids]
        if options.top_k or options.top_p < 1:
            ranked = np.sort(weights)[::-1][: min(options.top_k, len(row)) or None]
            mass = ranked.cumsum(dtype=np.float64)
            count = (
                int(mass.searchsorted(options.top_p * (mass[-1] if options.top_k else total))) + 1
            )
            count = min(count, len(ranked))
            keep = weights > ranked[count - 1]
            keep[np.flatnonzero(weights == ranked[count - 1])[: count - keep.sum()]] = (
                True  # fp16 ties
            )
            ids, weights = ids[keep], weights[keep]
        if options.min_p:  # the heaviest weight is 1
            ids, weights = ids[weights >= options.min_p], weights[weights >= options.min_p]
        mass = weights.cumsum(dtype=np.float64)
        return int(ids[mass.searchsorted(self._random.random() * mass[-1], side="right")])
