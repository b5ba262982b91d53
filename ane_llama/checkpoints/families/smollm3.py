"""SmolLM3: some layers, by default every fourth, have no RoPE."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import GgufForm, llama
from ane_llama.checkpoints.settings import FULL, SLIDING, Keys
from ane_llama.errors import AneLlamaError


def _has_rope(keys: Keys) -> Callable[[int], bool]:
    if "no_rope_layers" not in keys:
        interval = keys.size("no_rope_layer_interval")
        return lambda layer: (layer + 1) % interval != 0
    flags, count = keys.values["no_rope_layers"], keys.size("num_hidden_layers")
    is_list = isinstance(flags, list) and len(flags) >= count
    if not is_list or any(flag not in (0, 1) for flag in flags):
        raise AneLlamaError(
            f"{keys.source} has {keys.show('no_rope_layers')}. "
            f"It must hold 0 or 1 for each of {count} layers."
        )
    # Despite the key's name, 1 is a layer with RoPE.
    return lambda layer: bool(flags[layer])


def _layer_types(keys: Keys) -> Any:
    """A window is for the layers without RoPE."""
    if "layer_types" in keys or not _sliding_window(keys):
        return keys.values.get("layer_types") or []
    rotated = map(_has_rope(keys), range(keys.size("num_hidden_layers")))
    return [FULL if has_rope else SLIDING for has_rope in rotated]


def _sliding_window(keys: Keys) -> int | None:
    if keys.flag("use_sliding_window") or "layer_types" in keys:
        return keys.optional_size("sliding_window")
    return None


FAMILY = replace(
    llama.FAMILY,
    keys=(*llama.FAMILY.keys, "no_rope_layers", "no_rope_layer_interval", "use_sliding_window"),
    sliding_window=_sliding_window,
    layer_types=_layer_types,
    adjust=lambda keys, settings: replace(settings, has_rope=_has_rope(keys)),
    defaults={
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
    },
    gguf=GgufForm(
        interleaved=True,
        config=lambda own, _: {"no_rope_layers": own.get("attention.rope_pattern")},
    ),
)
