"""OLMo 2: norms come after the sublayers, and Q and K each have one over all their heads."""

from collections.abc import Mapping
from dataclasses import replace

from ane_llama.checkpoints.families import llama
from ane_llama.checkpoints.settings import Settings
from ane_llama.model.mixers import Mlp
from ane_llama.model.spec import LayerSpec

POST_NORMS = {
    "attention_post_norm": llama.hf_role("post_attention_layernorm.weight", "dim"),
    "ffn_post_norm": llama.hf_role("post_feedforward_layernorm.weight", "dim"),
}
_ROLES = {
    **{name: role for name, role in llama.FAMILY.roles.items() if not name.endswith("_norm")},
    **POST_NORMS,
    "q_norm": llama.hf_role("self_attn.q_norm.weight", "n_heads*head_dim"),
    "k_norm": llama.hf_role("self_attn.k_norm.weight", "n_kv_heads*head_dim"),
}


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    attention = llama.attention(sizes, settings, index, joint_norm=True)
    return llama.layer_of(attention, Mlp(sizes["hidden_dim"]), pre_norm=False, post_norm=True)


FAMILY = replace(
    llama.FAMILY,
    layer=_layer,
    roles=_ROLES,
    keys=("attention_bias",),
    optional=lambda keys: llama.biases(llama.attention_biases(keys)),
    sliding_window=lambda _: None,
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 2048},
    gguf=None,
)
