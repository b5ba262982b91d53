"""Turn a RoPE base and its scaling into final frequencies."""

import math
from dataclasses import dataclass

import numpy as np

from ane_llama.config import Rope


@dataclass(frozen=True)
class RopeRecipe:
    """Every scaling divides slow channels by `factor`; they differ in how they spare the fast ones."""

    theta: float
    kind: str = "default"  # or linear, llama3, yarn
    factor: float = 1.0
    factor_stated: bool = True  # Meta's params omit it
    original_length: float = 8192
    slow_turns: float = 1.0  # a channel that turns less often than this in `original_length` is fully scaled
    fast_turns: float = 4.0  # one that turns more often than this is left alone
    whole_channels: bool = True  # YaRN's "truncate"
    amplitude: float = 1.0

    def build(self, head_dim: int) -> Rope:
        base = self.theta ** (-np.arange(0, head_dim, 2) / head_dim)
        spared = self._spared(base)
        return Rope(tuple((base * (spared + (1 - spared) / self.factor)).tolist()), self.amplitude)

    def _spared(self, base: np.ndarray) -> np.ndarray:
        """For each channel, the share of its frequency that is not scaled."""
        turns_of_first = self.original_length / math.tau
        if self.kind == "llama3":
            return np.interp(base * turns_of_first, (self.slow_turns, self.fast_turns), (0, 1))
        if self.kind == "yarn":
            start, end = (
                len(base) * math.log(turns_of_first / turns, self.theta) for turns in (self.fast_turns, self.slow_turns)
            )
            if self.whole_channels:
                start, end = math.floor(start), math.ceil(end)
            start, end = max(start, 0), min(end, 2 * len(base) - 1)
            return 1 - np.clip((np.arange(len(base)) - start) / (end - start or 1e-3), 0, 1)
        return np.zeros_like(base)
