"""A PEFT LoRA adapter, merged into each tensor as that is read, as in peft's forward pass."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ane_llama.checkpoints.adapter_config import ADAPTER_CONFIG, SUBTRACTED_INITS, AdapterConfig
from ane_llama.checkpoints.formats import StoredTensor, list_file
from ane_llama.checkpoints.generation_config import (
    find_generation_config,
    read_generation_defaults,
)
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError
from ane_llama.files import named

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_TENSOR_NAME = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?P<path> (?:model\.)? (?P<layer>layers\.\d+\.)? (?P<module>[\w.]+?) ) \.
    (?:token_adapter\.)?
    (?: (?P<wrapper>base_layer|original_module|modules_to_save) \. )?
    (?:default\.)?
    (?:
        lora_ (?:embedding_)? (?P<lora>[AB]|magnitude_vector)
        (?:\.default)? (?: \.weight | (?P<bias>\.bias) )?
      | (?P<whole>weight|bias|trainable_tokens_delta) (?:\.default)?
    )
    """,
    re.VERBOSE,
)
_FOR_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_MAGNITUDES = "magnitude_vector"  # DoRA gives each output a length of its own
_TRAINED_ROWS = "trainable_tokens_delta"  # despite the name, these replace the rows
_LORA_TENSORS = ("A", "B", "B.bias", _MAGNITUDES, "A.bias")
_COPY = "copy."  # before the weight or bias of a module in `modules_to_save`


@dataclass
class AdaptedModule:
    """What the adapter holds for one of the model's modules."""

    layer: str  # such as "layers.3.", or empty
    name: str  # such as "self_attn.q_proj"
    path: str  # as peft's patterns see it
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    scaling: float = 1.0
    roles: tuple[str, ...] = ()  # the base's tensors whose rows it holds, in order

    @property
    def is_embedding(self) -> bool:
        """Its weight is [inputs, outputs], where every other is [outputs, inputs]."""
        return self.name == "embed_tokens"

    def load(self, kind: str) -> Tensor:
        return self.tensors[kind].load().float()

    def replacement(self, kind: str) -> StoredTensor | None:
        """The adapter's own "weight" or "bias", if it has one in place of the base's."""
        return self.tensors.get(_COPY + kind) or self.tensors.get(kind)

    def product(self) -> Tensor:
        """What LoRA adds to the weight."""
        product = self.scaling * self.load("B") @ self.load("A")
        return product.T if self.is_embedding else product


def adapter_files(folder: Path) -> tuple[Path, Path]:
    config = named(folder, ADAPTER_CONFIG)
    weights = named(folder, ADAPTER_FILES[0]) or named(folder, ADAPTER_FILES[1])
    if not (config and weights):
        lacking = ADAPTER_FILES[0] if config else ADAPTER_CONFIG
        raise AneLlamaError(
            f"{folder} lacks {lacking}, so it is not a whole LoRA adapter. Give the folder that "
            "peft saved."
        )
    return config, weights


class Adapter:
    def __init__(self, folder: Path):
        self.folder = folder
        self.files = adapter_files(folder)
        self.config = AdapterConfig(self.files[0])
        self.base = self.config.base
        self.modules: dict[str, AdaptedModule] = {}  # by layer and name
        self._by_role: dict[str, AdaptedModule] = {}
        self._rows: dict[str, int] = {}  # of each role, once the adapter is merged
        self._initial: dict[str, tuple[Tensor, Tensor]] = {}

        listed, _ = list_file(self.files[1])
        tensors = [tensor for tensor in listed if not _FOR_TRAINING_ONLY.search(tensor.name)]
        if not tensors:
            raise AneLlamaError(f"{self.files[1]} holds no tensors. Save the adapter again.")
        try:
            for tensor in tensors:
                self._add(tensor)
            for module in self.modules.values():
                self._check_against_config(module)
        except (re.error, TypeError, AttributeError) as error:
            raise AneLlamaError(
                f"{self.files[0]} has a pattern that cannot be used ({error}). Give the file that "
                "peft saved."
            ) from error

    def generation(self, base: GenerationDefaults) -> GenerationDefaults:
        """As in transformers, the folder's own generation_config.json replaces the base's."""
        keys = find_generation_config(self.folder)
        return read_generation_defaults(keys) if keys.values else base

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Beside the base's."""
        return find_generation_config(self.folder).ids("eos_token_id")

    def _add(self, tensor: StoredTensor) -> None:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        if not match:
            raise _unused(tensor, "it is not of a kind that is known here")
        layer, name, path = match["layer"] or "", match["module"], match["path"]
        module = self.modules.setdefault(layer + name, AdaptedModule(layer, name, path))
        if match["lora"]:
            kind = match["lora"] + (match["bias"] or "")
        elif self.config.saves_a_copy(path) and match["wrapper"] != "original_module":
            kind = _COPY + match["whole"]  # the original stays, and a tied head goes on reading it
        else:
            kind = match["whole"]
        module.tensors[kind] = tensor

    def _check_against_config(self, module: AdaptedModule) -> None:
        tensors, config = module.tensors, self.config
        rows = tensors.get(_TRAINED_ROWS)
        if rows and len(config.trained_rows(module.path)) != rows.shape[0]:
            raise _unused(rows, '"trainable_token_indices" does not list its rows')
        lora = [tensors[kind] for kind in _LORA_TENSORS if kind in tensors]
        if not lora:
            return
        if "A" not in tensors or "B" not in tensors or "A.bias" in tensors:
            raise _unused(lora[0], "LoRA is a matrix A and a matrix B")
        if (_MAGNITUDES in tensors) != config.dora:
            setting = config.keys.show("use_dora")
            raise _unused(lora[-1], f"its module's tensors do not go with {setting}")
        if not config.targets(module.path):
            raise _unused(lora[0], f"{ADAPTER_CONFIG} does not target its module")
        rank = config.rank(module.path)
        if tensors["A"].shape[:1] != (rank,) or tensors["B"].shape[1:] != (rank,):
            shape = list(lora[0].shape)
            raise _unused(
                lora[0], f"{ADAPTER_CONFIG} gives its module rank {rank}, and its shape is {shape}"
            )
        module.scaling = config.scaling(module.path)

    def fit(
        self,
        tensors: Mapping[str, StoredTensor],
        tied: bool,
        roles: Mapping[str, tuple[str, ...]],
    ) -> int:
        """Hold every tensor against the base's. Returns the vocabulary's size, which may grow.

        `roles` names the base's tensors that each of Hugging Face's modules holds in a layer.
        """
        if tied:
            self._tie_head()
        for module in self.modules.values():
            if module.name not in roles:
                tensor = next(iter(module.tensors.values()))
                raise _unused(tensor, "it is not of a module that is known here")
            module.roles = tuple(module.layer + role for role in roles[module.name])
            self._by_role |= dict.fromkeys(module.roles, module)

        self._rows = {role: tensor.shape[0] for role, tensor in tensors.items()}
        for role in self._by_role.keys() & {"embedding", "head"}:
            own = self._by_role[role].replacement("weight")
            if own:
                self._rows[role] = own.shape[0]
        vocab_size, head_rows = self._rows["embedding"], self._rows["head"]
        if vocab_size != head_rows:
            raise AneLlamaError(
                f"with {self.folder}, the embedding has {vocab_size} rows and the head "
                f"{head_rows}. Save the adapter with both in modules_to_save, or save the merged "
                "model."
            )
        for module in self.modules.values():
            for kind in module.tensors:
                self._check_shape(module, kind, tensors)
        return vocab_size

    def _tie_head(self) -> None:
        """A tied head is the embedding's own tensor, and follows whatever changes that in place."""
        embedding = self.modules.get("embed_tokens")
        if embedding is None:
            return
        head = self.modules.setdefault("lm_head", AdaptedModule("", "lm_head", "lm_head"))
        for kind in embedding.tensors.keys() & {"weight", _TRAINED_ROWS}:
            head.tensors.setdefault(kind, embedding.tensors[kind])

    def _check_shape(
        self, module: AdaptedModule, kind: str, base: Mapping[str, StoredTensor]
    ) -> None:
        tensor = module.tensors[kind]
        if kind.endswith("bias") and not all(f"{role}.bias" in base for role in module.roles):
            raise _unused(tensor, "the base has no such bias")
        if not all(role in base for role in module.roles):
            raise _unused(tensor, "the base has no such module")
        rows = sum(self._rows[role] for role in module.roles)
        shape = (rows, *base[module.roles[0]].shape[1:])
        outputs, inputs = shape[::-1] if module.is_embedding else (rows, shape[-1])
        shapes = {
            "A": (tensor.shape[0], inputs),
            "B": (outputs, tensor.shape[-1]),
            "weight": shape,
            _TRAINED_ROWS: (tensor.shape[0], *shape[1:]),
        }
        expected = shapes.get(kind.removeprefix(_COPY), (outputs,))
        beyond = kind == _TRAINED_ROWS and max(self.config.trained_rows(module.path)) >= rows
        if tensor.shape != expected or beyond:
            raise AneLlamaError(
                f"Tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the "
                f"base needs {list(expected)}. Give the base that the adapter was trained on."
            )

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
            self.merge_into(module, tensor)
        elif "B.bias" in module.tensors:
            tensor += module.scaling * module.load("B.bias")
        by_role = tensor.split([self._rows[held] for held in module.roles])
        return by_role[module.roles.index(role)].contiguous()

    def merge_into(self, module: AdaptedModule, weight: Tensor) -> None:
        if _TRAINED_ROWS in module.tensors:
            weight[list(self.config.trained_rows(module.path))] = module.load(_TRAINED_ROWS)
        if "A" not in module.tensors:
            return
        if self.config.init in SUBTRACTED_INITS and not module.is_embedding:
            weight.addmm_(*self._initial_factors(module, weight), alpha=-1)
        outputs_first = weight.T if module.is_embedding else weight
        outputs_first.addmm_(module.load("B"), module.load("A"), alpha=module.scaling)
        if _MAGNITUDES in module.tensors:
            gains = module.load(_MAGNITUDES) / outputs_first.norm(dim=1)
            outputs_first.mul_(gains[:, None])

    def _initial_factors(self, module: AdaptedModule, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The adapter that PiSSA or OLoRA began with, which peft subtracts from the base."""
        if module.path not in self._initial:
            if self.config.init == "pissa":
                left, values, right = torch.linalg.svd(weight, full_matrices=False)
                left = left * values
            else:
                left, right = torch.linalg.qr(weight)
                left = left * module.scaling
            rank = module.tensors["A"].shape[0]
            self._initial[module.path] = left[:, :rank].clone(), right[:rank].clone()
        return self._initial[module.path]


def _unused(tensor: StoredTensor, why: str) -> AneLlamaError:
    return AneLlamaError(
        f"Tensor {tensor.name} in {tensor.file} would not be used: {why}. Give an adapter and the "
        "base that it was trained on, as peft saved them."
    )
