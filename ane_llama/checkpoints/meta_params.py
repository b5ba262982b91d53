"""Read a params.json as Meta, Mistral and ExecuTorch write it, or llama2.c's `model_args`."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from ane_llama.checkpoints.settings import Keys, Multipliers, RopeSettings, Settings
from ane_llama.errors import AneLlamaError

_SIZES = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size")
_READ = (
    *_SIZES,
    *("multiple_of", "ffn_dim_multiplier", "norm_eps", "tie_word_embeddings", "sliding_window"),
    *("rope_theta", "rope_freq_base", "use_scaled_rope", "rope_scale_factor", "high_freq_factor"),
    *(
        "use_hf_rope",
        "attention_qkv_bias",
        "use_qk_norm",
        "qk_norm_before_rope",
        "bos_idx",
        "eos_idx",
    ),
    *("max_position_embeddings", "no_rope_layer_interval"),
    *("embedding_scale_factor", "attention_multiplier", "residual_multiplier", "logits_scaling"),
)
_ONLY: dict[str, tuple] = {
    "act_fn": ("silu",),
    "attention_type": ("mha", "static"),
    "norm_type": ("rmsnorm",),
    "moe": (False,),
    "partial_rotary_factor": (1,),
    "vision_chunk_size": (-1,),
    "vision_num_cross_attention_layers": (-1, 0),
}
# Training switches, and options of other runtimes.
_HARMLESS = re.compile(
    r"_.*|dropout|max_(batch_size|seq_len|context_len)|use_kv_cache|use_sdpa_with_kv_cache_op|device"
    r"|generate_full_logits|enable_dynamic_shape|(bos|eos)_count|vision_max_num_chunks"
)
# Meta's files leave out the factor of "use_scaled_rope". By (dim, n_layers):
_LLAMA_3_2 = ((2048, 16), (3072, 28))
_LLAMA_3_1 = ((4096, 32), (8192, 80), (16384, 126))


def read_meta_params(source: str, values: dict[str, Any]) -> Settings:
    if values.get("vocab_size") == -1:  # Meta's way of leaving it to the tokenizer
        values = values | {"vocab_size": None}
    keys = Keys(source, values)
    keys.screen(_ONLY, keys.unread((*_READ, *_ONLY), _HARMLESS))
    sizes = {key: keys.size(key) for key in _SIZES if key in keys or key == "n_heads"}
    quotes = {key: keys.show(key) for key in sizes}
    if "hidden_dim" not in keys and "multiple_of" in keys and "dim" in keys:
        step = keys.size("multiple_of")
        unrounded = int(keys.number("ffn_dim_multiplier", 1) * (8 * sizes["dim"] // 3))
        sizes["hidden_dim"] = -(-unrounded // step) * step
        quotes["hidden_dim"] = f"{keys.show('multiple_of')} (so hidden_dim {sizes['hidden_dim']})"

    qk_norm = keys.flag("use_qk_norm")
    if qk_norm and not keys.flag("qk_norm_before_rope"):
        raise AneLlamaError(
            f'{source} has "use_qk_norm" without "qk_norm_before_rope": true. Norms after RoPE are '
            "not implemented. If the model's come before it, add that key."
        )
    extras = dict.fromkeys(("q_norm", "k_norm"), qk_norm)
    if "attention_qkv_bias" in keys:
        extras |= dict.fromkeys(("q.bias", "k.bias", "v.bias"), keys.flag("attention_qkv_bias"))

    shape = (sizes.get("dim"), sizes.get("n_layers"))
    rope = replace(
        _rope(keys, shape), theta_stated="rope_theta" in keys or "rope_freq_base" in keys
    )
    tied = keys.optional_flag("tie_word_embeddings")
    interval = keys.optional_size("no_rope_layer_interval")
    factor = partial(keys.number, default=1, low=1e-6, high=1e4)
    return Settings(
        source=source,
        sizes=sizes,
        quotes=quotes,
        norm_eps=keys.number("norm_eps", 1e-5, high=1),
        rope=rope,
        extras=extras,
        tied=True if tied is None and rope.kind == "llama3" and shape in _LLAMA_3_2 else tied,
        half_split=keys.optional_flag("use_hf_rope"),
        trained_length=keys.optional_size("max_position_embeddings"),
        sliding_window=keys.optional_size("sliding_window"),
        bos_id=next(iter(keys.ids("bos_idx")), None),
        stop_ids=keys.ids("eos_idx"),
        multipliers=Multipliers(
            factor("embedding_scale_factor"),
            factor("attention_multiplier") if "attention_multiplier" in keys else None,
            factor("residual_multiplier"),
            1 / factor("logits_scaling"),
        ),
        has_rope=lambda layer: not interval or (layer + 1) % interval != 0,
    )


def read_model_args(source: str, values: dict[str, Any]) -> Settings:
    """llama2.c ties its embeddings and fixes its RoPE. Its stories end in BOS, and have no EOS."""
    settings = read_meta_params(source, values)
    return replace(
        settings,
        rope=replace(settings.rope, theta_stated=True),
        tied=True,
        trained_length=Keys(source, values).optional_size("max_seq_len"),
        bos_id=1,
        stop_ids=(1,),
    )


def _rope(keys: Keys, shape: tuple[int | None, int | None]) -> RopeSettings:
    theta = keys.number("rope_theta", keys.number("rope_freq_base", 10000, low=1), low=1)
    if "rope_scale_factor" in keys and "use_scaled_rope" not in keys:
        raise AneLlamaError(
            f'{keys.source} has "rope_scale_factor" but no "use_scaled_rope". Add that key.'
        )
    if not keys.flag("use_scaled_rope"):
        return RopeSettings(theta)
    known = 32 if shape in _LLAMA_3_2 else 8 if shape in _LLAMA_3_1 else 1
    return RopeSettings(
        theta,
        "llama3",
        keys.number("rope_scale_factor", known, low=1e-3),
        factor_stated="rope_scale_factor" in keys,
        fast_cycles=keys.number("high_freq_factor", 4),
    )
