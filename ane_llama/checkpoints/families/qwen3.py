"""Qwen3: a norm on each head of Q and K, before RoPE."""

from ane_llama.checkpoints.families import Family, Role, llama, qwen2

_NORMS = {
    name: Role(
        (f"self_attn.{name}.weight", f"attention.{name}_fn.weight", f"attn.{name}.scale"),
        ("head_dim",),
        True,
    )
    for name in ("q_norm", "k_norm")
}

FAMILY = Family(
    keys=("attention_bias", *qwen2.FAMILY.keys),
    optional=lambda keys: (
        dict.fromkeys(_NORMS, True) | llama.biases("q k v o", keys.flag("attention_bias"))
    ),
    sliding_window=qwen2.FAMILY.sliding_window,
    roles=_NORMS,
)
