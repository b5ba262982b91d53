"""Granite 3: a Llama with four constant multipliers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import GgufForm, llama
from ane_llama.checkpoints.settings import Keys, Multipliers, Settings

_KEYS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _adjust(keys: Keys, settings: Settings) -> Settings:
    factors = (keys.number(key, 1, low=1e-6, high=1e4) for key in _KEYS)
    embedding, attention, residual, divisor = factors
    return replace(settings, multipliers=Multipliers(embedding, attention, residual, 1 / divisor))


def _gguf_config(own: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    return {"attention_multiplier": own.get("attention.scale") or head_dim**-0.5}


FAMILY = replace(
    llama.FAMILY,
    keys=(*llama.FAMILY.keys, *_KEYS),
    adjust=_adjust,
    gguf=GgufForm(
        interleaved=True,
        config=_gguf_config,
        # llama.cpp uses this key as the switch for Granite's RoPE.
        has_rope=lambda own: own.get("rope.scaling.finetuned") is not False,
    ),
)
