"""Qwen2 and Qwen2.5: biases on Q, K and V, and perhaps a sliding window in the later layers."""

from dataclasses import replace

from ane_llama.checkpoints.families import GgufForm, llama, mistral
from ane_llama.checkpoints.settings import Keys


def _sliding_window(keys: Keys) -> int | None:
    first_windowed = keys.values.get("max_window_layers", 28)
    never_reached = (
        not keys.values.get("layer_types")
        and type(first_windowed) is int
        and first_windowed >= keys.size("num_hidden_layers")
    )
    if never_reached or not keys.flag("use_sliding_window"):
        return None
    return mistral.sliding_window(keys)


FAMILY = replace(
    llama.FAMILY,
    keys=("use_sliding_window", "max_window_layers"),
    optional=lambda _: llama.biases("q k v"),
    sliding_window=_sliding_window,
    gguf=GgufForm(interleaved=False),
)
