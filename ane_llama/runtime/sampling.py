"""The options of decoding, and choosing the next token from one row of logits."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ane_llama.config import BANNED, GenerationDefaults
from ane_llama.options import OPTIONS, checked
from ane_llama.runtime.grammar import Grammar

# For a value that neither the caller nor the model states.
TEMPERATURE = 0.6
TOP_P = 0.9

_GREEDY_BELOW = 1e-6
_NO_DEFAULTS = GenerationDefaults()

T = TypeVar("T")


@dataclass(frozen=True)
class DecodingOptions:
    """What a caller asks of one generation. None leaves a value to the model, or else to us."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    n_steps: int | None = None
    max_seq_length: int | None = None
    speculation: bool = True
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None  # checked when it is compiled

    def __post_init__(self) -> None:
        for option in fields(self):
            given = getattr(self, option.name)
            if given is None:
                object.__setattr__(self, option.name, option.default)
            elif option.name in OPTIONS:
                object.__setattr__(self, option.name, checked(option.name, given))

    def stop_texts(self, defaults: GenerationDefaults) -> tuple[str, ...]:
        """The model's own would cut an answer under a schema short."""
        if self.json_schema is not None:
            return tuple(self.stop)
        return (*self.stop, *defaults.stop_texts)


def first_stated(callers: T | None, models: T | None, ours: T) -> T:
    if callers is not None:
        return callers
    return ours if models is None else models


class Sampler:
    """Uses one random number per token, so how the calls were arranged does not bear on a seed."""

    def __init__(
        self,
        options: DecodingOptions,
        vocab_size: int | None = None,
        prompt: Iterable[int] = (),
        grammar: Grammar | None = None,
        numbers: random.Random | None = None,
        defaults: GenerationDefaults = _NO_DEFAULTS,
    ):
        self.options = options
        self.grammar = grammar
        self._vocab_size = vocab_size  # a head may have spare rows that the tokenizer cannot print
        self._random = numbers or random.Random(options.seed)

        self._temperature = first_stated(options.temperature, defaults.temperature, TEMPERATURE)
        self._top_p = first_stated(options.top_p, defaults.top_p, TOP_P)
        self._top_k = first_stated(options.top_k, defaults.top_k, 0)
        self._min_p = first_stated(options.min_p, defaults.min_p, 0.0)
        self._penalty = first_stated(options.repetition_penalty, defaults.repetition_penalty, 1.0)
        self._biases = defaults.sequence_biases
        self._always_suppressed = defaults.suppress_ids
        self._suppressed = (*defaults.suppress_ids, *defaults.begin_suppress_ids)

        self._text = list(prompt)
        self._seen = set(self._text)

    def __call__(self, logits: Tensor) -> int:
        """Sample the next token, which then counts as part of the text."""
        token = self._sample(self._adjusted(logits.numpy()[: self._vocab_size]))
        self._text.append(token)
        self._seen.add(token)
        self._suppressed = self._always_suppressed
        if self.grammar:
            self.grammar = self.grammar.after(token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        """In transformers' order. A ban is finite, so a token that a schema forces still comes."""
        if self._biases or self._penalty != 1 or self._suppressed:
            logits = logits.copy()
        for (*before, token), bias in self._biases:
            if token < len(logits) and self._text_ends_in(before):
                logits[token] += np.float32(bias)
        if self._penalty != 1:
            seen, penalty = list(self._seen), np.float32(self._penalty)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._suppressed:
            logits[[token for token in self._suppressed if token < len(logits)]] = BANNED
        if self.grammar:
            logits = np.where(self.grammar.allowed(), logits, -np.inf)
        return logits

    def _text_ends_in(self, ids: list[int]) -> bool:
        return not ids or self._text[-len(ids) :] == ids

    def _sample(self, logits: np.ndarray) -> int:
        if self._temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        weights = logits - logits.max()
        with np.errstate(over="ignore"):  # a ban may become -inf
            weights /= np.float32(self._temperature)
        np.exp(weights, out=weights)

        ids = self._within_top_k_and_p(weights)
        if self._min_p:
            ids = ids[weights[ids] >= self._min_p]  # the heaviest weight is 1
        mass = weights[ids].cumsum(dtype=np.float64)
        return int(ids[mass.searchsorted(self._random.random() * mass[-1], side="right")])

    def _within_top_k_and_p(self, weights: np.ndarray) -> np.ndarray:
        """Ids, in rising order."""
        total = weights.sum()
        # Tokens this light add up to less than top_p discards, so only the others need sorting.
        negligible = 0 if self._top_k else (1 - self._top_p) * total / (2 * len(weights))
        ids = np.flatnonzero(weights > negligible)
        if not self._top_k and self._top_p == 1:
            return ids

        candidates = weights[ids]
        ranked = np.sort(candidates)[::-1][: min(self._top_k, len(ids)) or None]
        mass = ranked.cumsum(dtype=np.float64)
        wanted = self._top_p * (mass[-1] if self._top_k else total)
        count = min(int(mass.searchsorted(wanted)) + 1, len(ranked))

        lightest = ranked[count - 1]
        keep = candidates > lightest
        ties = np.flatnonzero(candidates == lightest)  # common in fp16; the lowest ids are kept
        keep[ties[: count - keep.sum()]] = True
        return ids[keep]
