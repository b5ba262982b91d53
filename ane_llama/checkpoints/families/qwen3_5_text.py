"""Qwen3.5, dense: three layers of four have gated DeltaNet, and the fourth gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ane_llama.checkpoints.families import MlxForm, llama, qwen3
from ane_llama.checkpoints.settings import Keys, Settings
from ane_llama.model.mixers import DeltaNet, Mixer, Mlp
from ane_llama.model.spec import LayerSpec

_LINEAR, _TAPS = "linear_attention", "linear_conv_kernel_dim"
_KEY_HEADS, _VALUE_HEADS = "linear_num_key_heads", "linear_num_value_heads"
_KEY_DIM, _VALUE_DIM = "linear_key_head_dim", "linear_value_head_dim"
_VALUES = f"{_VALUE_HEADS}*{_VALUE_DIM}"
_QKV = f"{_KEY_HEADS}*{_KEY_DIM}*{_VALUES}"
_ROLES = {
    **llama.FAMILY.roles,
    "delta_qkv": llama.hf_role("linear_attn.in_proj_qkv.weight", _QKV, "dim"),
    "delta_gate": llama.hf_role("linear_attn.in_proj_z.weight", _VALUES, "dim"),
    "delta_beta": llama.hf_role("linear_attn.in_proj_b.weight", _VALUE_HEADS, "dim"),
    "delta_decay": llama.hf_role("linear_attn.in_proj_a.weight", _VALUE_HEADS, "dim"),
    "delta_out": llama.hf_role("linear_attn.out_proj.weight", "dim", _VALUES),
    "conv_weight": llama.hf_role("linear_attn.conv1d.weight", _QKV, "1", _TAPS),
    "log_decay_rate": llama.hf_role("linear_attn.A_log", _VALUE_HEADS),
    "decay_bias": llama.hf_role("linear_attn.dt_bias", _VALUE_HEADS),
    "delta_norm": llama.hf_role("linear_attn.norm.weight", _VALUE_DIM),
}
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    _TAPS: 4,
    _KEY_HEADS: 16,
    _VALUE_HEADS: 32,
    _KEY_DIM: 128,
    _VALUE_DIM: 128,
}
# For text, multimodal RoPE is plain RoPE.
_UNUSED = (
    *("mrope_section", "mrope_interleaved", "mamba_ssm_dtype", "mlp_only_layers"),
    *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "attn_output_gate"),
)


def _delta_net(keys: Keys) -> DeltaNet:
    if keys.size(_VALUE_HEADS) % keys.size(_KEY_HEADS):
        raise keys.invalid(_VALUE_HEADS, f"a multiple of {keys.show(_KEY_HEADS)}")
    return DeltaNet(
        key_heads=keys.size(_KEY_HEADS),
        value_heads=keys.size(_VALUE_HEADS),
        key_dim=keys.size(_KEY_DIM),
        value_dim=keys.size(_VALUE_DIM),
        taps=int(keys.number(_TAPS, low=1)),
    )


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    mixer: Mixer = llama.attention(sizes, settings, index, gated=True)
    if settings.layer_types[index] == _LINEAR:
        mixer = _delta_net(settings.keys)
    return llama.layer_of(mixer, Mlp(sizes["hidden_dim"]))


def _layer_types(keys: Keys) -> Any:
    return llama.full_every(keys, keys.size("full_attention_interval"), _LINEAR)


FAMILY = replace(
    qwen3.FAMILY,
    layer=_layer,
    roles=_ROLES,
    offset_gains=("norm", "attention_norm", "ffn_norm", "q_norm", "k_norm"),
    wrappers={"qwen3_5": False},
    keys=("attention_bias", *_DEFAULTS, *_UNUSED),
    sliding_window=lambda _: None,
    layer_types=_layer_types,
    mixer_types=(_LINEAR,),
    defaults=_DEFAULTS,
    partial_rope=True,
    gguf=None,
    mlx=MlxForm(whole_gains=True),
)
