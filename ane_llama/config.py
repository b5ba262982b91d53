"""Small records and constants that several packages share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ane_llama.records import record

GLOBAL = "global"  # the cache group whose size the user chooses
LOCAL = "local"  # that of the layers with a sliding window, where the others have none
# The longest tensor axis that every Neural Engine generation accepts.
MAX_AXIS = 16384
AXIS_MULTIPLE = 32  # it pads a tensor's last axis to so many values


@dataclass(frozen=True)
class Rope:
    """Rotary embedding with all scaling applied, so that no runner needs the scaling formulas.

    Channels i and i + head_dim / 2 of a head rotate by `position * frequencies[i]` radians.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # YaRN multiplies cos and sin by this
    # Queries are multiplied by 1 + query_growth * log(1 + position // query_period).
    query_growth: float = 0.0
    query_period: int = 1


SequenceBias = tuple[tuple[int, ...], float]
BANNED = -1e30  # the bias of a banned sequence: JSON has no infinity


@dataclass(frozen=True)
class GenerationDefaults:
    """The model's own settings for decoding. None is a value that it does not state."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_texts: tuple[str, ...] = ()
    suppress_ids: tuple[int, ...] = ()
    begin_suppress_ids: tuple[int, ...] = ()  # for the first generated token only
    # Each bias is added to its last id's logit, when the text ends in the ids before that.
    sequence_biases: tuple[SequenceBias, ...] = ()

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "GenerationDefaults":
        return record(GenerationDefaults, stored)


@dataclass(frozen=True)
class Splitting:
    """How linears are divided by output."""

    target_size: int = 1024
    max_splits: int = 8

    def edges(self, size: int) -> list[int]:
        """Where the parts begin and end. The axis limit overrides `max_splits`."""
        parts = max(min(-(-size // self.target_size), self.max_splits), -(-size // MAX_AXIS))
        # The host scans logits in runs of 128.
        unit = next(unit for unit in (128, AXIS_MULTIPLE, 1) if size >= unit * parts)
        units = -(-size // unit)
        return [min(size, unit * -(-units * i // parts)) for i in range(parts + 1)]
