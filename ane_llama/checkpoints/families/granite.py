"""Granite 3: a Llama with four constant multipliers."""

from dataclasses import replace

from ane_llama.checkpoints.families import Family, llama
from ane_llama.checkpoints.settings import Keys, Multipliers, Settings

_KEYS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _adjust(keys: Keys, settings: Settings) -> Settings:
    embedding, attention, residual, divisor = (
        keys.number(key, 1, low=1e-6, high=1e4) for key in _KEYS
    )
    return replace(settings, multipliers=Multipliers(embedding, attention, residual, 1 / divisor))


FAMILY = Family(
    keys=(*llama.FAMILY.keys, *_KEYS),
    optional=llama.FAMILY.optional,
    sliding_window=llama.FAMILY.sliding_window,
    adjust=_adjust,
)
