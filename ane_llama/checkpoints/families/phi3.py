"""Phi-3 to Phi-4: fused projections, and RoPE that may rotate only a head's first channels."""

from dataclasses import replace

from ane_llama.checkpoints.families import GgufForm, llama

FAMILY = replace(
    llama.FAMILY,
    keys=("partial_rotary_factor",),
    optional=lambda _: llama.biases(),
    modules={"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")},
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    scalings={"su": "longrope", "yarn": "longrope"},
    partial_rope=True,
    gguf=GgufForm(interleaved=False, modules={"ffn_up": "mlp.gate_up_proj"}),
)
