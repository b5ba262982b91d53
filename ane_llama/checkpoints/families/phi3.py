"""Phi-3 to Phi-4: fused projections, and RoPE that may turn only the first channels of a head."""

from ane_llama.checkpoints.families import Family, llama

FAMILY = Family(
    keys=("partial_rotary_factor",),
    optional=lambda _: {},
    sliding_window=llama.FAMILY.sliding_window,
    modules={"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")},
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    scalings={"su": "longrope", "yarn": "longrope"},
    partial_rope=True,
)
