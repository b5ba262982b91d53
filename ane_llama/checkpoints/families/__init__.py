"""The model families. Each is one module here that defines `FAMILY`, and is found by being here."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from ane_llama.checkpoints.settings import Keys, Settings


class Role(NamedTuple):
    """What a tensor is for."""

    spellings: tuple[str, ...]  # in Hugging Face's, Meta's and torchtune's files
    axes: tuple[str, ...]  # each a product of ModelConfig's sizes, such as n_heads*head_dim
    follows_rope: bool = False  # its rows lie in the order in which RoPE pairs them


@dataclass(frozen=True)
class Family:
    keys: tuple[str, ...]  # of config.json, beyond those that every family has
    optional: Callable[[Keys], dict[str, bool]]  # which biases and roles of its own its layers have
    sliding_window: Callable[[Keys], int | None]
    roles: Mapping[str, Role] = field(default_factory=dict)  # a layer's tensors, beyond Llama's
    adjust: Callable[[Keys, Settings], Settings] = lambda _, settings: (
        settings
    )  # what its own keys change
    # Hugging Face's modules that hold the rows of several roles, or that have another name than Llama's.
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(
        default_factory=dict
    )  # transformers', where they are not Llama's
    only: Mapping[str, tuple] = field(
        default_factory=dict
    )  # the values of its own keys that are implemented
    scalings: Mapping[str, str] = field(
        default_factory=dict
    )  # names of RoPE scalings that it reads as others
    partial_rope: bool = False


# By "model_type", which is the module's name.
FAMILIES: dict[str, Family] = {
    module.name: import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
