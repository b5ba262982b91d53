"""The frozen architecture of a model, as the checkpoint loaders settle it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ane_llama.records import record

if TYPE_CHECKING:
    from ane_llama.model.interface import CacheGroup

# The longest tensor axis that every Neural Engine generation accepts.
MAX_AXIS = 16384


@dataclass(frozen=True)
class Rope:
    """Rotary embedding with all scaling applied, so that no runner needs the scaling formulas.

    Channels i and i + head_dim / 2 of a head turn by `position * frequencies[i]` radians.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # YaRN multiplies cos and sin by this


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
class ModelConfig:
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    rope: Rope
    trained_length: int | None = None
    sliding_window: int | None = None  # the model was trained to see at most this many tokens
    bos_id: int | None = None  # as the config names it; the tokenizer knows whether prompts use it
    stop_ids: tuple[int, ...] = ()
    layers_without_rope: tuple[int, ...] = ()
    rope_limit: int | None = None  # beyond this many tokens, the model has other frequencies
    generation: GenerationDefaults = GenerationDefaults()

    @property
    def reach(self) -> int | None:
        """How many tokens, itself included, a token was trained to see."""
        return min(filter(None, (self.trained_length, self.sliding_window)), default=None)

    def cache_groups(self, cache_size: int) -> dict[str, "CacheGroup"]:
        from ane_llama.model.interface import CacheGroup

        return {
            "global": CacheGroup(cache_size, self.rope, self.sliding_window, self.trained_length)
        }

    def describe(self) -> str:
        return (
            f"{self.n_layers} layers, dim {self.dim}, {self.n_heads} heads over {self.n_kv_heads} "
            f"KV heads, vocabulary {self.vocab_size}"
        )

    def difference(self, other: "ModelConfig") -> str | None:
        """The first way in which the arithmetic differs, as "NAME is OURS, not THEIRS"."""
        sizes = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size")
        for name in (*sizes, "norm_eps"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if not math.isclose(ours, theirs, rel_tol=1e-6):
                return f"{name} is {ours}, not {theirs}"
        ropes = [(*rope.frequencies, rope.amplitude) for rope in (self.rope, other.rope)]
        if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(*ropes, strict=True)):
            return (
                f"RoPE's slowest frequency is {ropes[0][-2]:.3g}, not {ropes[1][-2]:.3g} "
                "(see rope_theta, the scaling keys and `rope_scale_factor`)"
            )
        if self.layers_without_rope != other.layers_without_rope:
            return "other layers have RoPE"
        return None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "ModelConfig":
        generation = GenerationDefaults.from_json(stored.get("generation", {}))
        return record(ModelConfig, stored, rope=record(Rope, stored["rope"]), generation=generation)


@dataclass(frozen=True)
class Splitting:
    """How linears are divided by output."""

    target_size: int = 1024
    max_splits: int = 8

    def edges(self, size: int) -> list[int]:
        """Where the parts begin and end. The axis limit overrides `max_splits`."""
        parts = max(min(-(-size // self.target_size), self.max_splits), -(-size // MAX_AXIS))
        # The Neural Engine pads the last axis to 32 values; the host scans logits in runs of 128.
        unit = next(unit for unit in (128, 32, 1) if size >= unit * parts)
        units = -(-size // unit)
        return [min(size, unit * -(-units * i // parts)) for i in range(parts + 1)]
