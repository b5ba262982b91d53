"""The model families. Each is one module here that defines `FAMILY`, and is found by being here."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import NamedTuple

from ane_llama.checkpoints.settings import Keys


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


# By "model_type", which is the module's name.
FAMILIES: dict[str, Family] = {
    module.name: import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
}
