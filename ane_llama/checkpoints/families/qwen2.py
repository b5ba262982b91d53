"""Qwen2 and Qwen2.5: biases on Q, K and V, and perhaps a sliding window in the later layers."""

from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import GgufForm, llama, mistral
from ane_llama.checkpoints.settings import FULL, SLIDING, Keys


def _sliding_window(keys: Keys) -> int | None:
    return mistral.sliding_window(keys) if keys.flag("use_sliding_window") else None


def _layer_types(keys: Keys) -> Any:
    if keys.values.get("layer_types") or not _sliding_window(keys):
        return keys.values.get("layer_types") or []
    first = keys.count("max_window_layers") if "max_window_layers" in keys else 28
    return [FULL if layer < first else SLIDING for layer in range(keys.size("num_hidden_layers"))]


FAMILY = replace(
    llama.FAMILY,
    keys=("use_sliding_window", "max_window_layers"),
    optional=lambda _: llama.biases("q k v"),
    sliding_window=_sliding_window,
    layer_types=_layer_types,
    gguf=GgufForm(interleaved=False),
)
