"""The frozen architecture of a model, as the checkpoint loaders settle it."""

from dataclasses import dataclass

# The longest tensor axis that every Neural Engine generation accepts.
MAX_AXIS = 16384


@dataclass(frozen=True)
class Rope:
    """Rotary embedding with all scaling applied, so that no runner needs the scaling formulas.

    Channels i and i + head_dim / 2 of a head turn by `position * frequencies[i]` radians.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # YaRN multiplies cos and sin by this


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
