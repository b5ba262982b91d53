"""Read a Hugging Face config.json, as transformers 4 or 5 writes it."""

import math
import re
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.families import FAMILIES, Family, llama
from ane_llama.checkpoints.settings import Keys, RopeSettings, Settings
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json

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
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
_READ = (
    *_SIZES.values(),
    *("rms_norm_eps", "tie_word_embeddings", "use_hf_rope", "sliding_window", "layer_types"),
    *("rope_theta", "max_position_embeddings", "original_max_position_embeddings"),
    *(key for family in FAMILIES.values() for key in family.keys),
)
_ONLY: dict[str, tuple] = {
    "model_type": tuple(FAMILIES),
    "architectures": tuple(
        [name + head] for family in FAMILIES.values() for name in family.classes for head in ("ForCausalLM", "Model")
    ),
    "hidden_act": ("silu", "swish"),
    "rope_type": tuple(_SCALING_KEYS),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
# Bookkeeping, training switches and generation defaults.
_HARMLESS = re.compile(
    r"_.*|.*(_token_id|dropout|_pdrop|_version|_penalty)|unsloth_.*|transformers\.js_config|(torch_)?dtype"
    r"|initializer_range|use_cache|pretraining_tp|is_llama_config|mask_value|max_sequence_length|name_or_path"
    r"|attn_implementation|gradient_checkpointing|(sequence_parallel|selective_checkpoint)_enabled"
    r"|output_(attentions|hidden_states|scores|past)|return_dict(_in_generate)?|torchscript|use_bfloat16"
    r"|tf_legacy_loss|is_decoder|tie_encoder_decoder|chunk_size_feed_forward|id2label|label2id|tokenizer_class"
    r"|(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|temperature"
    r"|top_[kp]|typical_p|(encoder_)?no_repeat_ngram_size|remove_invalid_values|(begin_)?suppress_tokens"
)


def read_hf_config(path: Path, values: dict[str, Any]) -> Settings:
    keys = Keys(str(path), _flatten_rope(path, values))
    scaling = str(keys.values.get("rope_type") or "default")
    keys.screen((*_READ, *_SCALING_KEYS.get(scaling, ())), _HARMLESS, _ONLY)
    if "model_type" not in keys:
        raise AneLlamaError(f'{path} lacks "model_type". Add one of: {", ".join(FAMILIES)}.')
    family = FAMILIES[values["model_type"]]
    stated = {size: key for size, key in _SIZES.items() if key in keys or size == "n_heads"}
    generation = path.with_name("generation_config.json")
    tokens = Keys(str(generation), read_json(generation) if generation.exists() else {})
    return Settings(
        source=str(path),
        sizes={size: keys.size(key) for size, key in stated.items()},
        quotes={size: keys.show(key) for size, key in stated.items()},
        norm_eps=keys.number("rms_norm_eps", 1e-6),
        rope=_rope(keys, scaling),
        extras=llama.biases(" ".join(llama.LINEARS), False) | family.optional(keys),
        tied=keys.flag("tie_word_embeddings"),
        half_split=keys.optional_flag("use_hf_rope"),
        trained_length=keys.optional_size("max_position_embeddings"),
        sliding_window=_sliding_window(keys, family),
        bos_id=next(iter(keys.ids("bos_token_id") + tokens.ids("bos_token_id")), None),
        stop_ids=tuple(dict.fromkeys(keys.ids("eos_token_id") + tokens.ids("eos_token_id"))),
    )


def _flatten_rope(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Lift the keys of `rope_scaling` and `rope_parameters` to the top, so that each has one spelling."""
    flat = dict(values)
    for group in ("rope_scaling", "rope_parameters"):
        nested = flat.pop(group, None) or {}
        if not isinstance(nested, dict):
            raise AneLlamaError(f'{path} has "{group}": {nested}. It must be an object or null.')
        for spelling, value in nested.items():
            key = "rope_type" if spelling == "type" else spelling
            if flat.get(key) is None:
                flat[key] = value
            elif value not in (None, flat[key]):
                raise AneLlamaError(
                    f'{path} has a conflict: "{key}" is {flat[key]}, but "{spelling}" in "{group}" '
                    f"is {value}. Remove the wrong one."
                )
    return flat


def _rope(keys: Keys, kind: str) -> RopeSettings:
    theta = keys.number("rope_theta", 10000)
    if kind == "default":
        return RopeSettings(theta)
    factor = keys.number("factor")
    if kind == "linear":
        return RopeSettings(theta, kind, factor)
    length = keys.optional_size("original_max_position_embeddings") or keys.size("max_position_embeddings")
    if kind == "llama3":
        slow, fast = keys.number("low_freq_factor"), keys.number("high_freq_factor")
        return RopeSettings(theta, kind, factor, original_length=length, slow_turns=slow, fast_turns=fast)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if keys.values.get("mscale") and keys.values.get("mscale_all_dim"):
        amplitude = (1 + growth * keys.number("mscale")) / (1 + growth * keys.number("mscale_all_dim"))
    return RopeSettings(
        theta,
        kind,
        factor,
        original_length=length,
        slow_turns=keys.number("beta_slow", 1),
        fast_turns=keys.number("beta_fast", 32),
        whole_channels=keys.flag("truncate", True),
        amplitude=keys.number("attention_factor", amplitude),
    )


def _sliding_window(keys: Keys, family: Family) -> int | None:
    kinds = keys.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise AneLlamaError(
            f"{keys.source} has {keys.show('layer_types')}. Only full and sliding attention are implemented."
        )
    return None if kinds and "sliding_attention" not in kinds else family.sliding_window(keys)
