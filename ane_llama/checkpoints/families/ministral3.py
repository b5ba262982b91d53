"""Ministral 3: a Mistral whose queries grow with their position, past its first trained length."""

from dataclasses import replace

from ane_llama.checkpoints.families import mistral

_GROWTH = "llama_4_scaling_beta"

FAMILY = replace(
    mistral.FAMILY,
    wrappers={},  # Mistral's, with this type in its "text_config"
    keys=(_GROWTH, "max_position_embeddings"),
    sliding_window=lambda keys: keys.optional_size("sliding_window"),
    defaults={"rms_norm_eps": 1e-5, "head_dim": 128, "max_position_embeddings": 262144},
    query_growth=_GROWTH,
)
