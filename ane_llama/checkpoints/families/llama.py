"""Llama, TinyLlama and SmolLM2. The other families state how they differ from it."""

from ane_llama.checkpoints.families import Family, Role
from ane_llama.checkpoints.settings import Keys


def _role(hf: str, meta: str, torchtune: str, axes: str, follows_rope: bool = False) -> Role:
    last = "weight" if " " in axes else "scale"
    return Role(
        (f"{hf}.weight", f"{meta}.weight", f"{torchtune}.{last}"), tuple(axes.split()), follows_rope
    )


OUTSIDE_LAYERS = {
    "embedding": _role("embed_tokens", "tok_embeddings", "tok_embeddings", "vocab_size dim"),
    "norm": _role("norm", "norm", "norm", "dim"),
    "head": _role("lm_head", "output", "output", "vocab_size dim"),
}
NORMS = {
    "attention_norm": _role("input_layernorm", "attention_norm", "sa_norm", "dim"),
    "ffn_norm": _role("post_attention_layernorm", "ffn_norm", "mlp_norm", "dim"),
}
LINEARS = {
    "q": _role(
        "self_attn.q_proj", "attention.wq", "attn.q_proj", "n_heads*head_dim dim", follows_rope=True
    ),
    "k": _role(
        "self_attn.k_proj",
        "attention.wk",
        "attn.k_proj",
        "n_kv_heads*head_dim dim",
        follows_rope=True,
    ),
    "v": _role("self_attn.v_proj", "attention.wv", "attn.v_proj", "n_kv_heads*head_dim dim"),
    "o": _role("self_attn.o_proj", "attention.wo", "attn.output_proj", "dim n_heads*head_dim"),
    "gate": _role("mlp.gate_proj", "feed_forward.w1", "mlp.w1", "hidden_dim dim"),
    "up": _role("mlp.up_proj", "feed_forward.w3", "mlp.w3", "hidden_dim dim"),
    "down": _role("mlp.down_proj", "feed_forward.w2", "mlp.w2", "dim hidden_dim"),
}
_BIASES = {
    f"{name}.bias": Role(
        tuple(s.replace(".weight", ".bias") for s in role.spellings),
        role.axes[:1],
        role.follows_rope,
    )
    for name, role in LINEARS.items()
}


def biases(names: str, present: bool = True) -> dict[str, bool]:
    return {f"{name}.bias": present for name in names.split()}


def _optional(keys: Keys) -> dict[str, bool]:
    return biases("q k v o", keys.flag("attention_bias")) | biases(
        "gate up down", keys.flag("mlp_bias")
    )


FAMILY = Family(
    keys=("attention_bias", "mlp_bias"),
    optional=_optional,
    sliding_window=lambda keys: keys.optional_size("sliding_window"),
    roles=OUTSIDE_LAYERS | NORMS | LINEARS | _BIASES,
)
