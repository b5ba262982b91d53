"""Mistral: a Llama with no biases, and a sliding window."""

from ane_llama.checkpoints.families import Family
from ane_llama.checkpoints.settings import Keys


def sliding_window(keys: Keys) -> int | None:
    """transformers has a default, and only an explicit null switches it off."""
    return keys.optional_size("sliding_window") if "sliding_window" in keys.values else 4096


FAMILY = Family(keys=(), optional=lambda _: {}, sliding_window=sliding_window)
