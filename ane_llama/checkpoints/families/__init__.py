"""The model families. Each is one module here that defines `FAMILY`, and is found by being here."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from ane_llama.checkpoints.settings import Keys, Settings
from ane_llama.model.mixers.base import Shape
from ane_llama.model.spec import LayerSpec, ModelConfig
from ane_llama.model.table import Table

Reader = Callable[[str], Tensor]  # of a checkpoint's tensors, by our names for them


class Role(NamedTuple):
    """What a tensor is for. Its key is the name that the layer's spec has for it."""

    spellings: tuple[str, ...]  # in Hugging Face's, Meta's and torchtune's files
    axes: tuple[str, ...]  # for messages: the sizes that each is made of, such as n_heads*head_dim
    follows_rope: bool = False  # its rows lie in the order in which RoPE pairs them


class Measure(NamedTuple):
    """A size that the settings may omit: a tensor's rows, over another size if it names one."""

    tensor: str
    per: str | None = None


class TableForm(NamedTuple):
    """How a family's per-layer embeddings follow from tensors outside its layers."""

    shapes: Callable[[ModelConfig, Settings], dict[str, Shape]]
    open: Callable[[ModelConfig, Reader, Reader], Table]  # the second maps, and does not copy


@dataclass(frozen=True)
class GgufForm:
    """How llama.cpp's converter writes the family, where it does."""

    interleaved: bool  # it pairs Q and K rows 2i and 2i + 1
    modules: Mapping[str, str] = field(default_factory=dict)  # Hugging Face's names for its own
    # From the file's own keys, without their prefix, and the head size: more keys of config.json.
    config: Callable[[Mapping[str, Any], int], dict[str, Any]] = lambda own, head_dim: {}
    has_rope: Callable[[Mapping[str, Any]], bool] = lambda own: True


class MlxForm(NamedTuple):
    """Where mlx-lm's model differs from transformers'."""

    whole_gains: bool = False  # it stores the `offset_gains` with their 1 added
    keeps_tied_head: bool = False  # a head in the files stays apart from the embedding


@dataclass(frozen=True, kw_only=True)
class Family:
    # Its layers, and its names for their tensors.
    layer: Callable[[Mapping[str, int], Settings, int], LayerSpec]  # from the sizes, by number
    roles: Mapping[str, Role]
    measures: Mapping[str, Measure]
    # Hugging Face's modules that have another name than their role's, or hold several roles' rows.
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    offset_gains: tuple[str, ...] = ()  # the norms whose gain is 1 plus what is stored
    # Roles that a file may hold although the layer has no use for them.
    leftovers: Callable[[LayerSpec], tuple[str, ...]] = lambda layer: ()
    table: TableForm | None = None

    # Its config.json.
    wrappers: Mapping[str, bool] = field(default_factory=dict)  # see `WRAPPERS`
    keys: tuple[str, ...]  # beyond those that every family has
    optional: Callable[[Keys], dict[str, bool]]  # which optional roles its layers have
    sliding_window: Callable[[Keys], int | None]
    layer_types: Callable[[Keys], Any] = lambda keys: keys.values.get("layer_types") or []
    mixer_types: tuple[str, ...] = ()  # those among them that are not attention
    # From the model's keys and RoPE's in their flat form: RoPE's keys for the sliding layers.
    sliding_rope: Callable[[Keys, dict[str, Any]], dict[str, Any]] = lambda _, rope: rope
    adjust: Callable[[Keys, Settings], Settings] = lambda _, settings: settings
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own
    only: Mapping[str, tuple] = field(default_factory=dict)  # the values that are implemented
    scalings: Mapping[str, str] = field(default_factory=dict)  # RoPE scalings read as others
    partial_rope: bool = False
    query_growth: str | None = None  # the key beside RoPE's that gives `Rope.query_growth`

    gguf: GgufForm | None = None
    mlx: MlxForm = field(default_factory=MlxForm)

    def leftover_names(self, layers: Sequence[LayerSpec]) -> set[str]:
        return {
            f"layers.{index}.{name}"
            for index, layer in enumerate(layers)
            for name in self.leftovers(layer)
        }


# By "model_type", which is the module's name.
FAMILIES: dict[str, Family] = {
    module.name: import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
# Multimodal model types, whose "text_config" is by default of this family. A family lists its own,
# each with the default of its "tie_word_embeddings".
WRAPPERS = {wrapper: name for name, family in FAMILIES.items() for wrapper in family.wrappers}
# For settings that name no family, such as a params.json.
DEFAULT_FAMILY = FAMILIES["llama"]


def family_of(settings: Settings) -> Family:
    return FAMILIES[settings.model_type] if settings.model_type else DEFAULT_FAMILY
