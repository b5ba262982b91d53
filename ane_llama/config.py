"""The frozen architecture of a model, as the checkpoint loaders settle it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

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
    def from_json(values: dict[str, Any]) -> "GenerationDefaults":
        biases = tuple((tuple(ids), bias) for ids, bias in values.get("sequence_biases", ()))
        return replace(GenerationDefaults(**values), sequence_biases=biases)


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

    def to_json(self) -> dict[str, Any]:
        """Without the later fields that are unset, which an earlier release would not accept."""
        return {
            key: x
            for key, x in asdict(self).items()
            if x or key not in ("layers_without_rope", "rope_limit")
        }

    @staticmethod
    def from_json(values: dict[str, Any]) -> "ModelConfig":
        generation = GenerationDefaults.from_json(values.get("generation", {}))
        return replace(ModelConfig(**values), rope=Rope(**values["rope"]), generation=generation)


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
