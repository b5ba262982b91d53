"""Qwen3: a norm on each head of Q and K, before RoPE."""

from dataclasses import replace

from ane_llama.checkpoints.families import llama, qwen2
from ane_llama.checkpoints.settings import Keys


def _optional(keys: Keys) -> dict[str, bool]:
    return llama.biases(llama.attention_biases(keys)) | {"q_norm": True, "k_norm": True}


FAMILY = replace(qwen2.FAMILY, keys=("attention_bias", *qwen2.FAMILY.keys), optional=_optional)
