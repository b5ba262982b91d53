"""SmolLM3: some layers, by default every fourth, have no RoPE."""

from dataclasses import replace

from ane_llama.checkpoints.families import GgufForm, llama
from ane_llama.checkpoints.settings import Keys, Settings
from ane_llama.errors import AneLlamaError


def _adjust(keys: Keys, settings: Settings) -> Settings:
    if "no_rope_layers" not in keys:
        interval = keys.size("no_rope_layer_interval")
        return replace(settings, has_rope=lambda layer: (layer + 1) % interval != 0)
    flags, count = keys.values["no_rope_layers"], keys.size("num_hidden_layers")
    is_list = isinstance(flags, list) and len(flags) >= count
    if not is_list or any(flag not in (0, 1) for flag in flags):
        raise AneLlamaError(
            f"{keys.source} has {keys.show('no_rope_layers')}. "
            f"It must hold 0 or 1 for each of {count} layers."
        )
    # Despite the key's name, 1 is a layer with RoPE.
    return replace(settings, has_rope=lambda layer: bool(flags[layer]))


def _sliding_window(keys: Keys) -> int | None:
    if keys.flag("use_sliding_window") or "layer_types" in keys:
        return keys.optional_size("sliding_window")
    return None


FAMILY = replace(
    llama.FAMILY,
    keys=(*llama.FAMILY.keys, "no_rope_layers", "no_rope_layer_interval", "use_sliding_window"),
    sliding_window=_sliding_window,
    adjust=_adjust,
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
