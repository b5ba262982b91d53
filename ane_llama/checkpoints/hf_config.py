"""Read a Hugging Face config.json, as transformers 4 or 5 writes it."""

import logging
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.families import DEFAULT_FAMILY, FAMILIES, Family
from ane_llama.checkpoints.generation_config import (
    find_generation_config,
    read_generation_defaults,
)
from ane_llama.checkpoints.settings import Keys, RopeSettings, Settings
from ane_llama.errors import AneLlamaError

log = logging.getLogger(__name__)

_SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
}
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
# These may stand at the top, or nested with the scaling.
_POSITION_KEYS = ("rope_theta", "original_max_position_embeddings")
_ROPE_KEYS = (*_POSITION_KEYS, "partial_rotary_factor")
_READ = (
    *_SIZES.values(),
    *("rms_norm_eps", "tie_word_embeddings", "use_hf_rope", "sliding_window", "layer_types"),
    *("max_position_embeddings", "rope_scaling", "rope_parameters", *_POSITION_KEYS),
)
_LAYER_TYPES = ("attention", "full_attention", "sliding_attention")
# What transformers acts on in every family, and the values of it that we implement.
_ONLY: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    **dict.fromkeys(("quantization_config", "attention_chunk_size", "kv_sharing_modes"), ()),
}
# Not worth a note: bookkeeping, training switches and generation defaults.
_HARMLESS = re.compile(
    r"_.*|architectures|.*(_token_id|dropout|_pdrop|_version|_penalty)|unsloth_.*"
    r"|transformers\.js_config|(torch_)?dtype|initializer_range|use_cache|pretraining_tp"
    r"|is_llama_config|mask_value|max_sequence_length|name_or_path|attn_implementation"
    r"|gradient_checkpointing|(sequence_parallel|selective_checkpoint)_enabled"
    r"|output_(router_logits|attentions|hidden_states|scores|past)|return_dict(_in_generate)?"
    r"|torchscript|use_bfloat16|tf_legacy_loss|is_decoder|tie_encoder_decoder"
    r"|chunk_size_feed_forward|id2label|label2id|tokenizer_class|(max|min)_length|do_sample"
    r"|early_stopping|num_(beams|beam_groups|return_sequences)|temperature|top_[kp]|typical_p"
    r"|(encoder_)?no_repeat_ngram_size|remove_invalid_values|(begin_)?suppress_tokens"
    r"|add_cross_attention|pruned_heads"
)


def read_hf_config(path: Path, values: dict[str, Any], *, alone: bool = False) -> Settings:
    """`alone` is for values from another kind of file, with no generation_config.json."""
    family = FAMILIES.get(str(values.get("model_type")), DEFAULT_FAMILY)
    rope = Keys(str(path), _rope_keys(path, values, family))
    defaults = {key: x for key, x in family.defaults.items() if key not in _ROPE_KEYS}
    keys = Keys(str(path), values | {k: x for k, x in defaults.items() if values.get(k) is None})
    scaling = rope.values.get("rope_type") or "default"
    _refuse_unimplemented(keys, rope, scaling, family)
    _note_ignored(keys, rope, scaling, family)

    stated = {size: key for size, key in _SIZES.items() if key in keys or size == "n_heads"}
    generation = Keys(str(path), {}) if alone else find_generation_config(path.parent)
    share = rope.number("partial_rotary_factor", 1, high=1) if family.partial_rope else 1
    settings = Settings(
        source=str(path),
        model_type=keys.values["model_type"],
        sizes={size: keys.size(key) for size, key in stated.items()},
        quotes={size: keys.show(key) for size, key in stated.items()},
        norm_eps=keys.number("rms_norm_eps", 1e-6, high=1),
        rope=replace(_rope(rope, scaling, keys), share=share, theta_stated="rope_theta" in rope),
        extras=family.optional(keys),
        tied=keys.flag("tie_word_embeddings"),
        half_split=keys.optional_flag("use_hf_rope"),
        files=(path, Path(generation.source)) if generation.values else (path,),
        generation=read_generation_defaults(generation),
        trained_length=keys.optional_size("max_position_embeddings"),
        sliding_window=_sliding_window(keys, family),
        bos_id=next(iter(keys.ids("bos_token_id") + generation.ids("bos_token_id")), None),
        stop_ids=tuple(dict.fromkeys(keys.ids("eos_token_id") + generation.ids("eos_token_id"))),
    )
    return family.adjust(keys, settings)


def _refuse_unimplemented(keys: Keys, rope: Keys, scaling: str, family: Family) -> None:
    of_rope: dict[str, tuple] = {"rope_type": tuple(_SCALING_KEYS)}
    # In such a family only the scalings read a partial factor, and then they do not fit the heads.
    if scaling != "default" and not family.partial_rope:
        of_rope["partial_rotary_factor"] = (1,)
    values = {**keys.values, **{key: rope.values.get(key) for key in of_rope}}
    only = {"model_type": tuple(FAMILIES), **_ONLY, **of_rope, **family.only}
    Keys(keys.source, values).screen(only)
    if "model_type" not in keys:
        raise AneLlamaError(f'{keys.source} lacks "model_type". Add one of: {", ".join(FAMILIES)}.')


def _note_ignored(keys: Keys, rope: Keys, scaling: str, family: Family) -> None:
    unread = keys.unread(("model_type", *_READ, *_ONLY, *family.keys, *family.only), _HARMLESS)
    of_rope = ("rope_type", *_POSITION_KEYS, *_SCALING_KEYS[scaling], *family.keys)
    unread += rope.unread(of_rope, _HARMLESS)
    # A key that is switched off is not worth a note either.
    ignored = [key for key in dict.fromkeys(unread) if keys.values.get(key) is not False]
    if ignored:
        log.info(
            "%s: not used, as in transformers for a %s: %s.",
            keys.source,
            keys.values["model_type"],
            ", ".join(ignored),
        )


def _rope_keys(path: Path, values: dict[str, Any], family: Family) -> dict[str, Any]:
    """RoPE's keys, from the top and from either nested form, each in one spelling."""
    flat = {key: values.get(key) for key in _ROPE_KEYS}
    for group in ("rope_scaling", "rope_parameters"):
        nested = values.get(group) or {}
        if not isinstance(nested, dict):
            raise AneLlamaError(f'{path} has "{group}": {nested}. It must be an object or null.')
        for spelling, value in nested.items():
            if isinstance(value, dict):
                raise AneLlamaError(
                    f'{path} sets RoPE by layer type ("{spelling}"), which is not implemented.'
                )
            key = "rope_type" if spelling == "type" else spelling
            value = family.scalings.get(str(value), value) if key == "rope_type" else value
            if flat.get(key) is None:
                flat[key] = value
            elif value not in (None, flat[key]):
                raise AneLlamaError(
                    f'{path} has a conflict: "{key}" is {flat[key]}, but "{spelling}" in '
                    f'"{group}" is {value}. Remove the wrong one.'
                )
    return flat | {key: family.defaults.get(key) for key in _ROPE_KEYS if flat[key] is None}


def _rope(keys: Keys, kind: str, model: Keys) -> RopeSettings:
    theta = keys.number("rope_theta", 10000, low=1)
    if kind == "default":
        return RopeSettings(theta)
    if kind == "linear":
        return RopeSettings(theta, kind, keys.number("factor", low=1e-3))
    original = keys.optional_size("original_max_position_embeddings")
    length = original or model.size("max_position_embeddings")
    implied = None
    if kind != "llama3" and "factor" not in keys:
        implied = model.size("max_position_embeddings") / length
    factor = keys.number("factor", implied, low=1e-3)
    if kind == "llama3":
        slow, fast = keys.number("low_freq_factor"), keys.number("high_freq_factor")
        return RopeSettings(
            theta, kind, factor, original_length=length, slow_cycles=slow, fast_cycles=fast
        )
    if kind == "longrope":
        short, long = keys.numbers("short_factor"), keys.numbers("long_factor")
        usual = math.sqrt(1 + math.log(max(factor, 1), max(length, 2)))
        amplitude = keys.number("attention_factor", usual, high=100)
        return RopeSettings(
            theta,
            kind,
            amplitude=amplitude,
            divisors=short,
            limit=None if short == long else length,
        )
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if keys.values.get("mscale") and keys.values.get("mscale_all_dim"):
        amplitude = 1 + growth * keys.number("mscale")
        amplitude /= 1 + growth * keys.number("mscale_all_dim")
    return RopeSettings(
        theta,
        kind,
        factor,
        original_length=length,
        slow_cycles=keys.number("beta_slow", 1),
        fast_cycles=keys.number("beta_fast", 32),
        whole_channels=keys.flag("truncate", True),
        amplitude=keys.number("attention_factor", amplitude, high=100),
    )


def _sliding_window(keys: Keys, family: Family) -> int | None:
    kinds = keys.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind not in _LAYER_TYPES for kind in kinds):
        raise AneLlamaError(
            f"{keys.source} has {keys.show('layer_types')}. Only full and sliding attention are "
            "implemented, and not Mamba or linear attention."
        )
    return None if kinds and "sliding_attention" not in kinds else family.sliding_window(keys)
