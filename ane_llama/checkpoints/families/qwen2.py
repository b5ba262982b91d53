"""Qwen2 and Qwen2.5: biases on Q, K and V, and a sliding window in the later layers if it is switched on."""

from ane_llama.checkpoints.families import Family, llama, mistral
from ane_llama.checkpoints.settings import Keys


def _sliding_window(keys: Keys) -> int | None:
    first = keys.values.get("max_window_layers", 28)
    unreached = (
        not keys.values.get("layer_types")
        and type(first) is int
        and first >= keys.size("num_hidden_layers")
    )
    return (
        mistral.sliding_window(keys) if keys.flag("use_sliding_window") and not unreached else None
    )


FAMILY = Family(
    keys=("use_sliding_window", "max_window_layers"),
    optional=lambda _: llama.biases("q k v"),
    sliding_window=_sliding_window,
)
