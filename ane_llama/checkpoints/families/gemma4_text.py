"""Gemma 4: a Gemma 3 whose later layers borrow K and V, and whose layers have embeddings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ane_llama.checkpoints.families import MlxForm, Reader, TableForm, gemma3_text, llama
from ane_llama.checkpoints.families.gemma3_text import ACTIVATION
from ane_llama.checkpoints.settings import FULL, SLIDING, Keys, Settings
from ane_llama.errors import AneLlamaError
from ane_llama.model.mixers import Attention, LayerInput, Mlp
from ane_llama.model.mixers.base import Shape
from ane_llama.model.norm import as_gain, unit_norm
from ane_llama.model.spec import LayerSpec, ModelConfig, SublayerSpec
from ane_llama.model.table import ALL_LAYERS

_WIDTH, _TABLE_ROWS = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
_BORROWING = "num_kv_shared_layers"
_ROLES = {
    **gemma3_text.FAMILY.roles,
    "stream_scale": llama.hf_role("layer_scalar", "1"),
    "input_gate": llama.hf_role("per_layer_input_gate.weight", _WIDTH, "dim"),
    "input_out": llama.hf_role("per_layer_projection.weight", "dim", _WIDTH),
    "input_post_norm": llama.hf_role("post_per_layer_input_norm.weight", "dim"),
    "table": llama.hf_role("embed_tokens_per_layer.weight", _TABLE_ROWS, f"n_layers*{_WIDTH}"),
    "table_projection": llama.hf_role(
        "per_layer_model_projection.weight", f"n_layers*{_WIDTH}", "dim"
    ),
    "table_norm": llama.hf_role("per_layer_projection_norm.weight", _WIDTH),
}
_OVERRIDDEN = {"head_dim": "head_dim", "num_key_value_heads": "n_kv_heads"}
_DEFAULTS = {
    **gemma3_text.FAMILY.defaults,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_key_value_heads": 4,
    "global_head_dim": 512,
    "sliding_window": 512,
    _WIDTH: 256,
    _TABLE_ROWS: 262144,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default"},
    },
}


def _layer_types(keys: Keys) -> Any:
    kinds = gemma3_text.FAMILY.layer_types(keys)
    return [*kinds[:-1], FULL] if isinstance(kinds, list) else kinds  # as transformers forces


def _head_sizes(settings: Settings, index: int) -> dict[str, int]:
    """Those in which a layer differs from the model."""
    keys = settings.keys
    if "per_layer_config" in keys:
        return _listed_head_sizes(keys, index)
    if settings.layer_types[index] != FULL:
        return {}
    sizes = {"head_dim": keys.size("global_head_dim")}
    if keys.flag("attention_k_eq_v") and "num_global_key_value_heads" in keys:
        sizes["n_kv_heads"] = keys.size("num_global_key_value_heads")
    return sizes


def _listed_head_sizes(keys: Keys, index: int) -> dict[str, int]:
    listed = keys.values["per_layer_config"]
    is_readable = isinstance(listed, dict) and all(
        number.isdecimal() and isinstance(own, dict) and own.keys() <= _OVERRIDDEN.keys()
        for number, own in listed.items()
    )
    if not is_readable:
        raise keys.invalid("per_layer_config", f"{' or '.join(_OVERRIDDEN)}, by layer number")
    own = Keys(keys.source, {int(number): own for number, own in listed.items()}.get(index, {}))
    return {size: own.size(key) for key, size in _OVERRIDDEN.items() if key in own}


def _lender(settings: Settings, index: int) -> int:
    """The last layer of this one's type that has K and V of its own."""
    kinds = settings.layer_types
    owners = range(len(kinds) - settings.keys.count(_BORROWING))
    alike = [layer for layer in owners if kinds[layer] == kinds[index]]
    if not alike:
        raise AneLlamaError(
            f"{settings.source} has {settings.keys.show(_BORROWING)}, so layer {index} would take "
            "K and V from another model, as a drafter does. Use the model that it drafts for."
        )
    return alike[-1]


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    keys, kinds, lender = settings.keys, settings.layer_types, _lender(settings, index)
    borrows = index > lender
    attention = llama.attention(
        {**sizes, **_head_sizes(settings, index)},
        settings,
        index,
        v_norm=True,
        scale=1.0,
        v_from_k=keys.flag("attention_k_eq_v") and kinds[index] == FULL,
        kv_from=lender if borrows else None,
        lends_kv=index == lender and kinds[index] in kinds[index + 1 :],
    )
    is_wide = borrows and keys.flag("use_double_wide_mlp")
    mlp = Mlp(sizes["hidden_dim"] * (2 if is_wide else 1), ACTIVATION)
    sublayers = list(llama.layer_of(attention, mlp, post_norm=True).sublayers)
    if keys.count(_WIDTH):
        mixer = LayerInput(keys.size(_WIDTH), index, ACTIVATION)
        sublayers.append(SublayerSpec("input", mixer, pre_norm=False, post_norm=True))
    sublayers[-1] = replace(sublayers[-1], scales_stream=True)
    return LayerSpec(tuple(sublayers))


def _leftovers(layer: LayerSpec) -> tuple[str, ...]:
    attention = layer.sublayers[0].mixer
    borrows = isinstance(attention, Attention) and attention.kv_from is not None
    return ("k", "v", "k.bias", "v.bias", "k_norm") if borrows else ()


def _table_shapes(config: ModelConfig, settings: Settings) -> dict[str, Shape]:
    rows, width = settings.keys.size(_TABLE_ROWS), settings.keys.size(_WIDTH)
    return {
        "table": (rows, config.n_layers * width),
        "table_projection": (config.n_layers * width, config.dim),
        "table_norm": (width,),
    }


class _Table:
    """A layer's input is its own embedding plus a projection of the main one.

    Both follow from the token alone, so the graph needs no op for the second.
    """

    def __init__(self, config: ModelConfig, read: Reader, mapped: Reader):
        self._eps, self._gain = config.norm_eps, as_gain(read("table_norm"))
        self._own = mapped("table").unflatten(1, (config.n_layers, -1))
        if len(self._own) < config.vocab_size:
            raise AneLlamaError(
                f"the per-layer embeddings have {len(self._own)} rows, for {config.vocab_size} "
                "tokens. Resize both embeddings before training, and save the merged model."
            )
        self._main = read("embedding")
        projection = read("table_projection").float() * config.dim**-0.5
        self._projection = projection.unflatten(0, (config.n_layers, -1))

    def look_up(self, tokens: Tensor, layers: slice = ALL_LAYERS) -> Tensor:
        ids, width = tokens.cpu(), len(self._gain)
        projected = self._main[ids].float() @ self._projection[layers].flatten(0, 1).T
        normed = unit_norm(projected.unflatten(1, (-1, width)), self._eps, self._gain)
        return (normed + self._own[ids, layers].float() * width**0.5) * 0.5**0.5


FAMILY = replace(
    gemma3_text.FAMILY,
    layer=_layer,
    roles=_ROLES,
    offset_gains=(),
    leftovers=_leftovers,
    table=TableForm(_table_shapes, _Table),
    wrappers={"gemma4": True},
    keys=(
        *gemma3_text.FAMILY.keys,
        *(_WIDTH, _TABLE_ROWS, _BORROWING, "attention_k_eq_v", "use_double_wide_mlp"),
        *("global_head_dim", "num_global_key_value_heads", "per_layer_config"),
    ),
    layer_types=_layer_types,
    defaults=_DEFAULTS,
    only={**gemma3_text.FAMILY.only, "enable_moe_block": (False,)},
    mlx=MlxForm(),
)
