"""The options of decoding, and choosing the next token from one row of logits."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ane_llama.config import BANNED, GenerationDefaults
from ane_llama.options import OPTIONS, checked
from ane_llama.runtime.grammar import Grammar
from ane_llama.runtime.steering import Steering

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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token's own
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

    def stop_texts(self, defaults: GenerationDefaults, is_held: bool = False) -> tuple[str, ...]:
        """The model's own would cut short an answer that a grammar holds."""
        if is_held or self.json_schema is not None:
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
        steering: Steering | None = None,
        numbers: random.Random | None = None,
        defaults: GenerationDefaults = _NO_DEFAULTS,
    ):
        self.options = options
        self._steering = steering
        self._vocab_size = vocab_size  # a head may have spare rows that the tokenizer cannot print
        self._random = numbers or random.Random(options.seed)

        self._temperature = first_stated(options.temperature, defaults.temperature, TEMPERATURE)
        self._top_p = first_stated(options.top_p, defaults.top_p, TOP_P)
        self._top_k = first_stated(options.top_k, defaults.top_k, 0)
        self._min_p = first_stated(options.min_p, defaults.min_p, 0.0)
        self._penalty = first_stated(options.repetition_penalty, defaults.repetition_penalty, 1.0)
        callers_biases = (((token,), bias) for token, bias in (options.logit_bias or {}).items())
        self._biases = (*defaults.sequence_biases, *callers_biases)
        self._always_suppressed = defaults.suppress_ids
        self._suppressed = (*defaults.suppress_ids, *defaults.begin_suppress_ids)

        self._text = list(prompt)
        self._seen = set(self._text)
        self._counts: Counter[int] = Counter()  # of the new tokens

    @property
    def grammar(self) -> Grammar | None:
        """The one that holds the next token."""
        return self._steering.grammar if self._steering else None

    def __call__(self, logits: Tensor) -> int:
        """Sample the next token, which then counts as part of the text."""
        token = self._sample(self._adjusted(logits.numpy()[: self._vocab_size]))
        self._text.append(token)
        self._seen.add(token)
        self._suppressed = self._always_suppressed
        self._counts[token] += 1
        if self._steering:
            self._steering.push(token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        """In transformers' order. A ban is finite, so a token that a schema forces still comes."""
        presence, frequency = self.options.presence_penalty, self.options.frequency_penalty
        if self._biases or self._penalty != 1 or self._suppressed or presence or frequency:
            logits = logits.copy()
        for (*before, token), bias in self._biases:
            if token < len(logits) and self._text_ends_in(before):
                logits[token] += np.float32(bias)
        if self._penalty != 1:
            seen, penalty = list(self._seen), np.float32(self._penalty)
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if presence or frequency:
            counts = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= presence + frequency * counts
        if self._suppressed:
            logits[[token for token in self._suppressed if token < len(logits)]] = BANNED
        allowed = self._steering.allowed(int(logits.argmax())) if self._steering else None
        return logits if allowed is None else np.where(allowed, logits, -np.inf)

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
