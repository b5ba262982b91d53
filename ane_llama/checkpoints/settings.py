"""What a params.json or config.json states, before it meets the tensors."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ane_llama.config import GLOBAL, LOCAL, GenerationDefaults, Rope
from ane_llama.errors import AneLlamaError

FULL, SLIDING = "full_attention", "sliding_attention"  # of "layer_types"


@dataclass(frozen=True)
class Keys:
    """Typed access to a file's keys, with errors that name both. A null counts as absent."""

    source: str
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def show(self, key: str) -> str:
        value = json.dumps(self.values.get(key), default=str)
        return f'"{key}": {value if len(value) <= 60 else value[:57] + "..."}'

    def screen(self, only: Mapping[str, tuple], unknown: Collection[str] = ()) -> None:
        """Refuse the `unknown` keys, and each that is not at a value that `only` allows."""
        stated = [key for key in self.values if key in self]
        disallowed = {key for key in stated if key in only and self.values[key] not in only[key]}
        refused = [key for key in stated if key in unknown or key in disallowed]
        if refused:
            raise AneLlamaError(
                f"{self.source} has settings that are not implemented and could change the "
                f"results: {', '.join(map(self.show, refused))}. Use an unquantized model of a "
                "supported family, or remove a key that you know to have no effect."
            )

    def unread(self, read: Collection[str], harmless: re.Pattern[str]) -> list[str]:
        return [
            key
            for key in self.values
            if key in self and key not in read and not harmless.fullmatch(key)
        ]

    def size(self, key: str) -> int:
        value = self.number(key)
        if value != int(value):
            raise self.invalid(key, "a whole number")
        return int(value)

    def count(self, key: str) -> int:
        """A size that may be 0, as it is when absent."""
        return self.size(key) if self.values.get(key) else 0

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def number(
        self, key: str, default: float | None = None, low: float = 1e-30, high: float = 1e18
    ) -> float:
        if key not in self:
            if default is None:
                raise AneLlamaError(
                    f'{self.source} lacks "{key}". Add it, or give the model\'s own file.'
                )
            return default
        value = self.values[key]
        if type(value) not in (int, float) or not value > 0:
            raise self.invalid(key, "a positive number, without quotes")
        if not low < value <= high:
            raise self.invalid(key, f"over {low:g} and at most {high:g}")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        values = self.values.get(key)
        if not isinstance(values, list) or not values:
            raise self.invalid(key, "a list of positive numbers")
        return tuple(Keys(self.source, {key: value}).number(key, low=1e-3) for value in values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values[key] if key in self else default
        if value not in (True, False):
            raise self.invalid(key, "true or false, without quotes")
        return bool(value)

    def optional_flag(self, key: str) -> bool | None:
        return self.flag(key) if key in self else None

    def ids(self, key: str) -> tuple[int, ...]:
        value = self.values[key] if key in self else []
        ids = value if isinstance(value, list) else [value]
        if any(type(id_) not in (int, float) or id_ % 1 or id_ >= 2**31 for id_ in ids):
            raise self.invalid(key, "a token id or a list of them")
        return tuple(int(id_) for id_ in ids if id_ >= 0)

    def invalid(self, key: str, expected: str) -> AneLlamaError:
        return AneLlamaError(f"{self.source} has {self.show(key)}. It must be {expected}.")


@dataclass(frozen=True)
class RopeSettings:
    """Every scaling divides slow channels by `factor`. They differ in how they spare fast ones."""

    theta: float
    kind: str = "default"  # or linear, llama3, yarn, longrope, proportional
    factor: float = 1.0
    theta_stated: bool = True
    factor_stated: bool = True  # Meta's params omit it
    original_length: float = 8192
    # In `original_length`: a channel with fewer cycles is fully scaled, and one with more is not.
    slow_cycles: float = 1.0
    fast_cycles: float = 4.0
    whole_channels: bool = True  # YaRN's "truncate"
    amplitude: float = 1.0
    # One more for each channel: longrope's, or any scaling that a GGUF has worked out.
    divisors: tuple[float, ...] = ()
    share: float = 1.0  # of a head's channels, that rotate
    limit: int | None = None  # tokens up to which the divisors hold
    # Of proportional RoPE: a head's frequencies are the usual ones, but only this share is not 0.
    proportion: float = 1.0
    query_growth: float = 0.0  # see `Rope`
    query_period: int = 1

    def width(self, head_dim: int) -> int:
        return int(head_dim * self.share)

    def build(self, head_dim: int) -> Rope:
        """Channels that do not rotate have frequency 0. The weights then carry the amplitude."""
        width = self.width(head_dim)
        if width % 2 or not width or 2 * len(self.divisors) not in (0, width):
            raise AneLlamaError(
                f"RoPE rotates {width} of a head's {head_dim} channels, with {len(self.divisors)} "
                "factors. It needs an even number of channels, and a factor for each pair or none. "
                "Give the model's own config."
            )
        base = self.theta ** (-np.arange(0, width, 2) / width)
        spared = self._spared(base)
        rotary = base * (spared + (1 - spared) / self.factor) / np.array(self.divisors or 1.0)
        frequencies = np.pad(rotary, (0, (head_dim - width) // 2))
        frequencies[int(self.proportion * head_dim // 2) :] = 0
        amplitude = self.amplitude if width == head_dim else 1.0
        return Rope(tuple(frequencies.tolist()), amplitude, self.query_growth, self.query_period)

    def _spared(self, base: np.ndarray) -> np.ndarray:
        """For each channel, the share of its frequency that is not scaled."""
        cycles_of_first = self.original_length / math.tau
        if self.kind == "llama3":
            return np.interp(base * cycles_of_first, (self.slow_cycles, self.fast_cycles), (0, 1))
        if self.kind == "yarn":
            start, end = (
                len(base) * math.log(cycles_of_first / cycles, self.theta)
                for cycles in (self.fast_cycles, self.slow_cycles)
            )
            if self.whole_channels:
                start, end = math.floor(start), math.ceil(end)
            start, end = max(start, 0), min(end, 2 * len(base) - 1)
            return 1 - np.clip((np.arange(len(base)) - start) / (end - start or 1e-3), 0, 1)
        return np.zeros_like(base)


@dataclass(frozen=True)
class Multipliers:
    """Constant factors in a model's arithmetic. All of them fold into the weights."""

    embedding: float = 1.0
    attention: float | None = None  # in place of 1 / sqrt(head_dim)
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Settings:
    source: str
    sizes: dict[str, int]  # always n_heads; the tensors supply those that it lacks
    quotes: dict[str, str]  # the file's own words for each size
    norm_eps: float
    rope: RopeSettings
    extras: dict[str, bool]  # whether layers have `q.bias`, `q_norm` and so on, where it says
    tied: bool | None
    half_split: bool | None  # "use_hf_rope"
    model_type: str | None = None
    trained_length: int | None = None
    sliding_window: int | None = None
    bos_id: int | None = None
    stop_ids: tuple[int, ...] = ()
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    files: tuple[Path, ...] = ()
    multipliers: Multipliers = Multipliers()
    has_rope: Callable[[int], bool] = lambda layer: True
    layer_types: tuple[str, ...] = ()  # by layer, where the settings tell them apart
    local_rope: RopeSettings | None = None  # of the local cache group, where there is one
    logit_cap: float | None = None
    keys: Keys = field(default_factory=lambda: Keys("", {}))  # for a family's own sizes

    def group(self, layer: int) -> str:
        """The cache group of a layer's attention."""
        return LOCAL if self.local_rope and self.layer_types[layer] == SLIDING else GLOBAL
