"""A LoRA adapter, merged into each tensor as that is read, as in its library's forward pass."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ane_llama.checkpoints.adapter_config import AdapterConfig
from ane_llama.checkpoints.adapter_files import adapter_files
from ane_llama.checkpoints.adapter_module import (
    COPY,
    EMBEDDING,
    HEAD,
    TRAINED_ROWS,
    AdaptedModule,
    unused,
)
from ane_llama.checkpoints.adapter_peft import peft_modules
from ane_llama.checkpoints.families import Family
from ane_llama.checkpoints.formats import StoredTensor, list_file
from ane_llama.checkpoints.generation_config import (
    find_generation_config,
    read_generation_defaults,
)
from ane_llama.checkpoints.mlx_adapter import mlx_base, mlx_modules
from ane_llama.checkpoints.mlx_tensors import from_mlx
from ane_llama.checkpoints.settings import Keys
from ane_llama.checkpoints.tensors import HF, hf_modules
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json

log = logging.getLogger(__name__)


class Adapter:
    def __init__(self, path: Path):
        """`path` is its folder, or one of its files."""
        self.files = files = adapter_files(path)
        self.folder = files.config.parent
        self._by_role: dict[str, AdaptedModule] = {}
        self._rows: dict[str, int] = {}  # of each role, once the adapter is merged

        tensors, _ = list_file(files.weights)
        if not tensors:
            raise AneLlamaError(f"{files.weights} holds no tensors. Save the adapter again.")
        keys = Keys(str(files.config), read_json(files.config))
        if files.by_mlx:
            self.base = mlx_base(keys, self.folder)
            self.modules = mlx_modules(tensors, keys)
        else:
            config = AdapterConfig(keys)
            self.base = config.base
            self.modules = peft_modules(tensors, config)

    def generation(self, base: GenerationDefaults) -> GenerationDefaults:
        """As in transformers, the folder's own generation_config.json replaces the base's."""
        keys = find_generation_config(self.folder)
        return read_generation_defaults(keys) if keys.values else base

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Beside the base's."""
        return find_generation_config(self.folder).ids("eos_token_id")

    def fit(
        self,
        tensors: Mapping[str, StoredTensor],
        family: Family,
        tied: bool,
        leftovers: Collection[str],
    ) -> int:
        """Hold every tensor against the base's. Returns the vocabulary's size, which may grow.

        `leftovers` are the roles that the model never reads, and that its files may lack.
        """
        if self.files.by_mlx:
            for module in self.modules.values():
                own = module.tensors
                module.tensors = {kind: from_mlx(tensor, family) for kind, tensor in own.items()}
        keeps_own_head = self.files.by_mlx and family.mlx.keeps_tied_head
        if tensors["head"] is tensors["embedding"] or (tied and not keeps_own_head):
            self._tie_head()
        modules = [
            module for module in self._with_roles(family) if module.roles[0] not in leftovers
        ]
        if not modules:
            log.warning("%s changes nothing in the text model.", self.files.weights)
        self._by_role = {role: module for module in modules for role in module.roles}

        self._rows = {role: tensor.shape[0] for role, tensor in tensors.items()}
        for module in modules:
            weight = module.replacement("weight")
            if weight and (module.is_embedding or module.name == HEAD):
                self._rows[module.roles[0]] = weight.shape[0]
        vocab_size, head_rows = self._rows["embedding"], self._rows["head"]
        if vocab_size != head_rows:
            raise AneLlamaError(
                f"with {self.folder}, the embedding has {vocab_size} rows and the head "
                f"{head_rows}. Save the adapter with both in modules_to_save, or save the merged "
                "model."
            )
        for module in modules:
            for kind in module.tensors:
                self._check_shape(module, kind, tensors)
        return vocab_size

    def _tie_head(self) -> None:
        """A tied head is the embedding's own tensor, and follows whatever changes that in place."""
        embedding = self.modules.get(EMBEDDING)
        if embedding is None:
            return
        if self.files.by_mlx:  # there the head is the embedding's module, with its LoRA
            self.modules.setdefault(HEAD, embedding)
            return
        head = self.modules.setdefault(HEAD, AdaptedModule("", HEAD, HEAD))
        head.trained_rows = head.trained_rows or embedding.trained_rows
        for kind in embedding.tensors.keys() & {"weight", TRAINED_ROWS}:
            head.tensors.setdefault(kind, embedding.tensors[kind])

    def _with_roles(self, family: Family) -> list[AdaptedModule]:
        """A parameter that has a role of its own, such as a decay rate, becomes a module too."""
        roles = hf_modules(family)
        own_roles = {
            entry.spellings[HF]: name
            for name, entry in family.roles.items()
            if not name.endswith(".bias") and not entry.spellings[HF].endswith(".weight")
        }
        found = []
        for key, module in self.modules.items():
            name, rest = key.removeprefix(module.layer), {}
            for kind, tensor in module.tensors.items():
                role = own_roles.get(f"{name}.{kind.removeprefix(COPY)}".lstrip("."))
                if role:
                    only = (module.layer + role,)
                    found.append(replace(module, tensors={"weight": tensor}, roles=only))
                elif name not in roles:
                    raise unused(tensor, "it is not of a module that is known here")
                else:
                    rest[kind] = tensor
            if rest:
                held = tuple(module.layer + role for role in roles[name])
                found.append(replace(module, tensors=rest, roles=held))
        return found

    def _check_shape(
        self, module: AdaptedModule, kind: str, base: Mapping[str, StoredTensor]
    ) -> None:
        tensor = module.tensors[kind]
        if not all(role in base for role in module.roles):
            raise unused(tensor, "the base has no such module")
        if kind.endswith("bias") and not all(f"{role}.bias" in base for role in module.roles):
            raise unused(tensor, "the base has no such bias")
        rows = sum(self._rows[role] for role in module.roles)
        expected = module.expected_shape(kind, (rows, *base[module.roles[0]].shape[1:]))
        if tensor.shape != expected or max(module.trained_rows, default=0) >= rows:
            raise AneLlamaError(
                f"Tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the "
                f"base needs {list(expected)}. Give the base that the adapter was trained on."
            )

    def changes(self, name: str) -> bool:
        return name in self._by_role

    def merged(self, name: str, base: Callable[[str], Tensor]) -> Tensor:
        """The tensor of that name. `base` reads the base's, with Q and K in half-split order."""
        role = name.removesuffix(".bias")
        suffix = name.removeprefix(role)
        module = self._by_role.get(role)
        if module is None:
            return base(name)
        own = module.replacement("bias" if suffix else "weight")
        tensor = own.load() if own else torch.cat([base(held + suffix) for held in module.roles])
        tensor = tensor.float()
        if not suffix:
            module.merge_into(tensor)
        elif "B.bias" in module.tensors:
            tensor += module.scaling * module.load("B.bias")
        by_role = tensor.split([self._rows[held] for held in module.roles])
        return by_role[module.roles.index(role)].contiguous()
