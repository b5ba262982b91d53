"""LFM2 and LFM2.5: most layers have a gated short convolution in place of attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import llama
from ane_llama.checkpoints.settings import FULL, Keys, Settings
from ane_llama.model.mixers import Mixer, Mlp, ShortConv
from ane_llama.model.spec import LayerSpec

_CONV, _TAPS = "conv", "conv_L_cache"
_CONV_READERS = ("conv_in_gate", "conv_out_gate", "conv_in")  # the rows of conv.in_proj
_CONV_LINEARS = (*_CONV_READERS, "conv_out")
_RENAMED = {
    "norm": "embedding_norm",
    "attention_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "o": "self_attn.out_proj",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}
_MODULES = dict.fromkeys(_CONV_READERS, "conv.in_proj") | {"conv_out": "conv.out_proj"}
_ROLES = {
    **llama.FAMILY.roles,
    **{
        name: llama.FAMILY.roles[name]._replace(spellings=(f"{module}.weight",) * 3)
        for name, module in _RENAMED.items()
    },
    **{name: llama.hf_role(f"{module}.weight", "dim", "dim") for name, module in _MODULES.items()},
    **{f"{name}.bias": llama.hf_role(f"{module}.bias", "dim") for name, module in _MODULES.items()},
    "conv_weight": llama.hf_role("conv.conv.weight", "dim", "1", _TAPS),
    "conv_bias": llama.hf_role("conv.conv.bias", "dim"),
}
_WIDTH_KEYS = ("ff_dim", "multiple_of", "ffn_dim_multiplier", "auto_adjust_ff_dim")
_UNUSED = (
    *("block_dim", "block_norm_eps", "block_use_swiglu", "block_use_xavier_init", "num_heads"),
    *("block_mlp_init_scale", "block_out_init_scale", "conv_dim", "conv_dim_out", "use_pos_enc"),
    "conv_use_xavier_init",
)


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    mixer: Mixer = llama.attention(sizes, settings, index)
    if settings.layer_types[index] == _CONV:
        keys = settings.keys
        mixer = ShortConv(sizes["dim"], int(keys.number(_TAPS, low=1)), keys.flag("conv_bias"))
    return llama.layer_of(mixer, Mlp(sizes["hidden_dim"]))


def _layer_types(keys: Keys) -> Any:
    layers = range(keys.size("num_hidden_layers"))
    attending = keys.ids("full_attn_idxs") if "full_attn_idxs" in keys else layers
    return keys.values.get("layer_types") or [FULL if i in attending else _CONV for i in layers]


def _optional(keys: Keys) -> dict[str, bool]:
    in_conv = {f"{name}.bias": keys.flag("conv_bias") for name in _CONV_LINEARS}
    return llama.biases() | in_conv | {"q_norm": True, "k_norm": True}


def _adjust(keys: Keys, settings: Settings) -> Settings:
    """The stated width of the MLP is only a start for its true one, which the tensors give."""
    head_dim = keys.size("hidden_size") // keys.size("num_attention_heads")
    sizes = {"head_dim": head_dim} | settings.sizes
    sizes.pop("hidden_dim", None)
    return replace(
        settings,
        sizes=sizes,
        quotes={"head_dim": f"heads of {head_dim}"} | settings.quotes,
        norm_eps=keys.number("norm_eps", 1e-5, high=1),
        tied=keys.flag("tie_embedding", bool(settings.tied)),
    )


FAMILY = replace(
    llama.FAMILY,
    layer=_layer,
    roles=_ROLES,
    modules={"conv.in_proj": _CONV_READERS},
    wrappers={"lfm2_vl": True},
    keys=(
        *(_TAPS, "conv_bias", "full_attn_idxs", "norm_eps", "tie_embedding", *_UNUSED),
        *(f"block_{key}" for key in _WIDTH_KEYS),
    ),
    optional=_optional,
    sliding_window=lambda _: None,
    layer_types=_layer_types,
    mixer_types=(_CONV,),
    adjust=_adjust,
    defaults={
        _TAPS: 3,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
    },
    gguf=None,
)
