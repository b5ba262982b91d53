"""Mistral: a Llama with no biases, and a sliding window."""

from dataclasses import replace

from ane_llama.checkpoints.families import llama
from ane_llama.checkpoints.settings import Keys


def sliding_window(keys: Keys) -> int | None:
    """transformers has a default, and only an explicit null switches it off."""
    return keys.optional_size("sliding_window") if "sliding_window" in keys.values else 4096


FAMILY = replace(
    llama.FAMILY,
    keys=(),
    optional=lambda _: llama.biases(),
    sliding_window=sliding_window,
    layer_types=lambda _: [],  # its window holds in every layer, whatever the key says
    wrappers={"mistral3": True},
    gguf=None,  # the converter writes it as a Llama
)
