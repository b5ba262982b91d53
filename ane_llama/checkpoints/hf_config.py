"""Read a Hugging Face config.json, as transformers 4 or 5 writes it."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.families import DEFAULT_FAMILY, FAMILIES, WRAPPERS, Family
from ane_llama.checkpoints.generation_config import (
    find_generation_config,
    read_generation_defaults,
)
from ane_llama.checkpoints.hf_rope import NESTS, POSITION_KEYS, ROPE_KEYS, StatedRope
from ane_llama.checkpoints.settings import FULL, SLIDING, Keys, Settings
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
_READ = (
    *_SIZES.values(),
    *("rms_norm_eps", "tie_word_embeddings", "use_hf_rope", "sliding_window", "layer_types"),
    *("max_position_embeddings", *NESTS, *POSITION_KEYS),
)
_ATTENTION_TYPES = ("attention", FULL, SLIDING)
# What a multimodal model states for its text model too.
_OUTER_KEYS = ("bos_token_id", "quantization", "quantization_config")
# What transformers acts on in every family, and the values of it that we implement.
_ONLY: dict[str, tuple] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    **dict.fromkeys(("quantization_config", "attention_chunk_size", "kv_sharing_modes"), ()),
}
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts")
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
    outer = Keys(str(path), values)
    values = _without_storage_keys(_text_config(outer))
    family = FAMILIES.get(str(values.get("model_type")), DEFAULT_FAMILY)
    defaults = {key: x for key, x in family.defaults.items() if key not in ROPE_KEYS}
    keys = Keys(str(path), values | {k: x for k, x in defaults.items() if values.get(k) is None})
    _refuse_other_families(keys)
    ropes = StatedRope.by_layer_type(keys, family)
    _refuse_unimplemented(keys, ropes.values(), family)
    _note_ignored(keys, ropes[FULL], family)

    layer_types = _layer_types(keys, family)
    window = None if layer_types and SLIDING not in layer_types else family.sliding_window(keys)
    attention_types = set(layer_types) & set(_ATTENTION_TYPES)
    all_slide = attention_types == {SLIDING}
    some_slide = window is not None and SLIDING in attention_types and not all_slide

    stated = {size: key for size, key in _SIZES.items() if key in keys or size == "n_heads"}
    generation = Keys(str(path), {}) if alone else find_generation_config(path.parent)
    stop_ids = (id_ for source in (keys, outer, generation) for id_ in source.ids("eos_token_id"))
    settings = Settings(
        source=str(path),
        model_type=keys.values["model_type"],
        sizes={size: keys.size(key) for size, key in stated.items()},
        quotes={size: keys.show(key) for size, key in stated.items()},
        norm_eps=keys.number("rms_norm_eps", 1e-6, high=1),
        rope=ropes[SLIDING if all_slide else FULL].settings(keys),
        local_rope=ropes[SLIDING].settings(keys) if some_slide else None,
        extras=family.optional(keys),
        tied=keys.flag("tie_word_embeddings"),
        half_split=keys.optional_flag("use_hf_rope"),
        files=(path, Path(generation.source)) if generation.values else (path,),
        generation=read_generation_defaults(generation),
        trained_length=keys.optional_size("max_position_embeddings"),
        sliding_window=window,
        layer_types=layer_types,
        bos_id=next(iter(keys.ids("bos_token_id") + generation.ids("bos_token_id")), None),
        stop_ids=tuple(dict.fromkeys(stop_ids)),
        keys=keys,
    )
    return family.adjust(keys, settings)


def _text_config(outer: Keys) -> dict[str, Any]:
    """Of a multimodal model, its text model's keys. A converter may have moved them to the top."""
    wrapper = str(outer.values.get("model_type"))
    if wrapper not in WRAPPERS:
        return dict(outer.values)
    inner = outer.values.get("text_config") or outer.values
    if not isinstance(inner, Mapping):
        raise outer.invalid("text_config", "an object")
    text = {key: outer.values[key] for key in _OUTER_KEYS if key in outer} | dict(inner)
    if text.get("model_type") in (None, wrapper):
        text["model_type"] = WRAPPERS[wrapper]
    if outer.flag("tie_word_embeddings", FAMILIES[WRAPPERS[wrapper]].wrappers[wrapper]):
        text["tie_word_embeddings"] = True
    return text


def _without_storage_keys(values: dict[str, Any]) -> dict[str, Any]:
    """MLX's and FP8's say only how the tensors are stored, and those are read as floats."""

    def is_read(scheme: Any) -> bool:
        if not isinstance(scheme, dict):
            return False
        is_mlx = {"group_size", "bits"} <= scheme.keys() and "quant_method" not in scheme
        return is_mlx or scheme.get("quant_method") == "fp8"

    storage = [key for key in ("quantization", "quantization_config") if is_read(values.get(key))]
    return {key: value for key, value in values.items() if key not in storage}


def _refuse_other_families(keys: Keys) -> None:
    known = ", ".join(sorted({*FAMILIES, *WRAPPERS}))
    if "model_type" not in keys:
        raise AneLlamaError(f'{keys.source} lacks "model_type". Add one of: {known}.')
    if str(keys.values["model_type"]) in FAMILIES:
        return
    text = keys.values.get("text_config")
    text = Keys(keys.source, text) if isinstance(text, dict) else keys
    experts = [
        text.show(key) for key in text.values if _EXPERTS.fullmatch(key) and text.values[key]
    ]
    why = f", and neither are experts ({experts[0]})" if experts else ""
    raise AneLlamaError(
        f"{keys.source} has {keys.show('model_type')}, which is not implemented{why}. "
        f"Use a dense model of one of these types: {known}."
    )


def _refuse_unimplemented(keys: Keys, ropes: Iterable[StatedRope], family: Family) -> None:
    general = {key: allowed for key, allowed in _ONLY.items() if key not in family.keys}
    for rope in ropes:
        values = {**keys.values, **{key: rope.keys.values.get(key) for key in rope.implemented}}
        Keys(keys.source, values).screen(general | rope.implemented | dict(family.only))


def _note_ignored(keys: Keys, rope: StatedRope, family: Family) -> None:
    unread = keys.unread(("model_type", *_READ, *_ONLY, *family.keys, *family.only), _HARMLESS)
    unread += rope.keys.unread(rope.read, _HARMLESS)
    # A key that is switched off is not worth a note either.
    ignored = [key for key in dict.fromkeys(unread) if keys.values.get(key) is not False]
    if ignored:
        log.info(
            "%s: not used, as in transformers for a %s: %s.",
            keys.source,
            keys.values["model_type"],
            ", ".join(ignored),
        )


def _layer_types(keys: Keys, family: Family) -> tuple[str, ...]:
    kinds, allowed = family.layer_types(keys), (*_ATTENTION_TYPES, *family.mixer_types)
    if not isinstance(kinds, list):
        raise keys.invalid("layer_types", "a list")
    for kind in kinds:
        if kind not in allowed:
            raise AneLlamaError(
                f'{keys.source} has "{kind}" among its "layer_types". For a '
                f"{keys.values['model_type']} only {', '.join(allowed[1:])} are implemented, and "
                "no other mixer, such as Mamba. Use a model that has only those."
            )
    return tuple(kinds)
