"""Gemma 3: norms on both sides of a sublayer, GELU, and mostly layers with a sliding window."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import MlxForm, llama, olmo2, qwen3
from ane_llama.checkpoints.settings import SLIDING, Keys, Multipliers, Settings
from ane_llama.model.mixers import Mlp
from ane_llama.model.spec import LayerSpec

ACTIVATION = "gelu_tanh"
_ROLES = {
    **llama.FAMILY.roles,
    **olmo2.POST_NORMS,
    "ffn_norm": llama.hf_role("pre_feedforward_layernorm.weight", "dim"),
}
_CAP = "final_logit_softcapping"
# Published files state only what differs from these.
_DEFAULTS = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
}


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    scale = settings.keys.number("query_pre_attn_scalar") ** -0.5
    attention = llama.attention(sizes, settings, index, scale=scale)
    return llama.layer_of(attention, Mlp(sizes["hidden_dim"], ACTIVATION), post_norm=True)


def _sliding_rope(keys: Keys, rope: dict[str, Any]) -> dict[str, Any]:
    return {"rope_theta": keys.values.get("rope_local_base_freq") or 1e4}


def _adjust(keys: Keys, settings: Settings) -> Settings:
    return replace(
        settings,
        multipliers=Multipliers(embedding=settings.sizes["dim"] ** 0.5),
        logit_cap=keys.number(_CAP, high=1e4) if _CAP in keys else None,
    )


FAMILY = replace(
    qwen3.FAMILY,
    layer=_layer,
    roles=_ROLES,
    offset_gains=tuple(name for name in _ROLES if name.endswith("norm")),
    wrappers={"gemma3": True},
    keys=(
        *("attention_bias", "query_pre_attn_scalar", "sliding_window_pattern", _CAP),
        *("rope_local_base_freq", "hidden_act", "cache_implementation"),
    ),
    sliding_window=lambda keys: keys.size("sliding_window"),
    layer_types=lambda keys: llama.full_every(keys, keys.size("sliding_window_pattern"), SLIDING),
    sliding_rope=_sliding_rope,
    adjust=_adjust,
    defaults=_DEFAULTS,
    only={
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False, "vision"),
    },
    gguf=None,
    mlx=MlxForm(keeps_tied_head=True),
)
