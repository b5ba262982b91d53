"""A PEFT LoRA adapter, merged into each tensor as that is read. The result is that of peft's forward pass."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.checkpoints.formats import StoredTensor, list_file
from ane_llama.checkpoints.settings import Keys
from ane_llama.checkpoints.tensors import MODULES
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_FILES = (
    "adapter_config.json",
    ("adapter_model.safetensors", "adapter_model.bin"),
)

_ONLY: dict[str, tuple] = {
    "peft_type": ("LORA",),
    # These leave the base as it is, but for the last two, whose change to it we repeat.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "pissa", "olora"),
    "target_parameters": ([],),
    "use_qalora": (False,),
    **dict.fromkeys(
        (
            "layer_replication",
            "alora_invocation_tokens",
            "arrow_config",
            "use_bdlora",
            "kasa_config",
        ),
        (False,),
    ),
}
_READ = (
    *(
        "r",
        "lora_alpha",
        "use_rslora",
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
        "base_model_name_or_path",
        "revision",
    ),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "modules_to_save",
        "trainable_token_indices",
    ),
)
# For training only, or plain to see from the tensors.
_HARMLESS = re.compile(
    r"auto_mapping|bias|lora_(bias|dropout)|task_type|inference_mode|peft_version|fan_in_fan_out|layers_pattern|megatron_.*"
    r"|qalora_group_size|ensure_weight_tying|.*_to_tie|(eva|loftq|velora|monteclora|runtime)_config"
)
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>(?:model\.)?(?P<layer>layers\.\d+\.)?(?P<module>[\w.]+?))\."
    r"(?:token_adapter\.)?(?:(?P<wrapper>base_layer|original_module|modules_to_save)\.)?(?:default\.)?"
    r"(?:lora_(?:embedding_)?(?P<lora>[AB]|magnitude_vector)(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
    r"|(?P<whole>weight|bias|trainable_tokens_delta)(?:\.default)?)"
)


@dataclass
class _Module:
    """What the adapter holds for one of the model's modules."""

    path: str  # as peft's patterns see it
    roles: tuple[str, ...]
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    scaling: float = 1.0

    def load(self, part: str) -> Tensor:
        return self.parts[part].load().float()


def _matches(patterns: Any, path: str) -> bool:
    if isinstance(patterns, str):
        return patterns == "all-linear" or bool(re.fullmatch(patterns, path))
    return any(f".{path}".endswith(f".{pattern}") for pattern in patterns or ())


def adapter_files(folder: Path) -> tuple[Path, Path]:
    config, weights = (
        named(folder, ADAPTER_CONFIG),
        next(filter(None, (named(folder, n) for n in ADAPTER_FILES)), None),
    )
    if not (config and weights):
        lacking = ADAPTER_FILES[0] if config else ADAPTER_CONFIG
        raise AneLlamaError(
            f"{folder} lacks {lacking}, so it is not a whole LoRA adapter. Give the folder that peft saved."
        )
    return config, weights


class Adapter:
    def __init__(self, folder: Path):
        self.folder, self.files = folder, adapter_files(folder)
        self._keys = keys = Keys(str(self.files[0]), read_json(self.files[0]))
        if refused := [key for key in _ONLY if key in keys and keys.values[key] not in _ONLY[key]]:
            raise AneLlamaError(
                f"{keys.source} has {keys.show(refused[0])}, which is not merged here. Where peft can merge it, "
                "save the "
                "model after merge_and_unload(), and give that."
            )
        if unknown := [key for key in keys.unread((*_READ, *_ONLY), _HARMLESS) if keys.values[key]]:
            log.warning(
                "%s sets %s, which is not applied here.", keys.source, " and ".join(unknown)
            )
        self._modules: dict[str, _Module] = {}
        for tensor in list_file(self.files[1])[0]:
            self._add(tensor)
        if not self._modules:
            raise AneLlamaError(f"{self.files[1]} holds no tensors. Save the adapter again.")
        try:
            for module in self._each_module():
                self._settle(module)
        except (re.error, TypeError, AttributeError) as error:
            raise AneLlamaError(
                f"{keys.source} has a pattern that cannot be used ({error}). Give the file that peft saved."
            ) from error
        self._initial: dict[str, tuple[Tensor, Tensor]] = {}

    @property
    def base(self) -> str | None:
        name, revision = (
            self._keys.values.get(key) for key in ("base_model_name_or_path", "revision")
        )
        if not isinstance(name, str) or not name:
            return None
        return f"{name}@{revision}" if revision and not Path(name).exists() else name

    def _each_module(self) -> list[_Module]:
        return [module for name, module in self._modules.items() if name == module.roles[0]]

    def _unused(self, tensor: StoredTensor, why: str) -> AneLlamaError:
        return AneLlamaError(
            f"Tensor {tensor.name} in {tensor.file} would not be used: {why}. Give an adapter and the base that it was "
            "trained on, as peft saved them."
        )

    def _add(self, tensor: StoredTensor) -> None:
        key = _KEY.fullmatch(tensor.name)
        if not key or key["module"] not in MODULES:
            raise self._unused(tensor, "it is not of a module or a kind that is known here")
        roles = tuple((key["layer"] or "") + name for name in MODULES[key["module"]])
        module = self._modules.get(roles[0]) or _Module(key["path"], roles)
        self._modules |= dict.fromkeys(roles, module)
        part = key["whole"] or key["lora"] + (key["bias"] or "")
        # A module in `modules_to_save` is a copy. The original stays, and a tied head goes on reading that.
        copied = (
            _matches(self._keys.values.get("modules_to_save"), module.path)
            and key["wrapper"] != "original_module"
        )
        module.parts[f"copy.{part}" if copied and key["whole"] else part] = tensor

    def _setting(self, key: str, patterns: str, path: str) -> Keys:
        by_pattern = (self._keys.values.get(patterns) or {}).items()
        value = next(
            (x for pattern, x in by_pattern if re.match(rf"(.*\.)?({pattern})$", path)),
            self._keys.values.get(key),
        )
        return Keys(self._keys.source, {key: 8 if value is None else value})

    def _settle(self, module: _Module) -> None:
        parts, values = module.parts, self._keys.values
        if (
            "trainable_tokens_delta" in parts
            and len(self._trained_rows(module)) != parts["trainable_tokens_delta"].shape[0]
        ):
            raise self._unused(
                parts["trainable_tokens_delta"], '"trainable_token_indices" does not list its rows'
            )
        if not (
            lora := [
                parts[part]
                for part in ("A", "B", "B.bias", "magnitude_vector", "A.bias")
                if part in parts
            ]
        ):
            return
        if "A" not in parts or "B" not in parts or "A.bias" in parts:
            raise self._unused(lora[0], "LoRA is a matrix A and a matrix B")
        if ("magnitude_vector" in parts) != self._keys.flag("use_dora"):
            raise self._unused(
                lora[-1], f"its module's tensors do not go with {self._keys.show('use_dora')}"
            )
        layer, chosen = re.search(r"layers\.(\d+)", module.path), values.get("layers_to_transform")
        targeted = not values.get("target_modules") or _matches(
            values["target_modules"], module.path
        )
        if (
            layer
            and chosen not in (None, [])
            and int(layer[1]) not in (chosen if isinstance(chosen, list) else [chosen])
        ):
            targeted = False
        tied = not layer and values.get("ensure_weight_tying")
        if not tied and (not targeted or _matches(values.get("exclude_modules"), module.path)):
            raise self._unused(lora[0], f"{ADAPTER_CONFIG} does not target its module")
        rank = self._setting("r", "rank_pattern", module.path).size("r")
        if parts["A"].shape[:1] != (rank,) or parts["B"].shape[1:] != (rank,):
            raise self._unused(
                lora[0],
                f"{ADAPTER_CONFIG} gives its module rank {rank}, and its shape is {list(lora[0].shape)}",
            )
        alpha = self._setting("lora_alpha", "alpha_pattern", module.path).number("lora_alpha")
        module.scaling = alpha / (rank**0.5 if self._keys.flag("use_rslora") else rank)

    def _trained_rows(self, module: _Module) -> tuple[int, ...]:
        rows = self._keys.values.get("trainable_token_indices")
        if isinstance(rows, dict):
            rows = next(
                (x for name, x in rows.items() if _matches([name], module.path)),
                rows.get("embed_tokens"),
            )
        return Keys(self._keys.source, {"trainable_token_indices": rows}).ids(
            "trainable_token_indices"
        )

    def fit(self, tensors: Mapping[str, StoredTensor], tied: bool) -> int:
        """Hold every tensor against the base's. Returns the size of the vocabulary, which may have grown."""
        embedding = self._modules.get("embedding")
        if (
            tied and embedding
        ):  # the head is the embedding's own tensor, and follows whatever changes that
            head = self._modules.setdefault("head", _Module("lm_head", ("head",)))
            for part in embedding.parts.keys() & {"weight", "trainable_tokens_delta"}:
                head.parts.setdefault(part, embedding.parts[part])
        rows = {}
        for name in ("embedding", "head"):
            parts = self._modules[name].parts if name in self._modules else {}
            rows[name] = (parts.get("copy.weight") or parts.get("weight") or tensors[name]).shape[0]
        if rows["embedding"] != rows["head"]:
            raise AneLlamaError(
                f"with {self.folder}, the embedding has {rows['embedding']} rows and the head {rows['head']}. Save the "
                "adapter with both in modules_to_save, or save the merged model."
            )
        self._rows = {name: rows.get(name, tensor.shape[0]) for name, tensor in tensors.items()}
        for module in self._each_module():
            self._check_shapes(module, tensors)
        return rows["embedding"]

    def _check_shapes(self, module: _Module, tensors: Mapping[str, StoredTensor]) -> None:
        for part, tensor in module.parts.items():
            if not all(role + ".bias" * part.endswith("bias") in tensors for role in module.roles):
                raise self._unused(
                    tensor,
                    "the base has no such " + ("bias" if part.endswith("bias") else "module"),
                )
            shape = (
                sum(self._rows[role] for role in module.roles),
                *tensors[module.roles[0]].shape[1:],
            )
            outputs, inputs = (
                shape[::-1] if module.roles == ("embedding",) else (shape[0], shape[-1])
            )
            wanted = {
                "A": (tensor.shape[0], inputs),
                "B": (outputs, tensor.shape[-1]),
                "weight": shape,
            }
            wanted["trainable_tokens_delta"] = (tensor.shape[0], *shape[1:])
            expected = wanted.get(part.removeprefix("copy."), (outputs,))
            if tensor.shape != expected or (
                part.startswith("trainable") and max(self._trained_rows(module)) >= shape[0]
            ):
                raise AneLlamaError(
                    f"Tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the base needs "
                    f"{list(expected)}. Give the base that the adapter was trained on."
                )

    def merged(self, name: str, base: Callable[[str], Tensor]) -> Tensor:
        """The tensor of that name. `base` reads the base's, with Q and K in Hugging Face's order."""
        owner, suffix = name.removesuffix(".bias"), ".bias" * name.endswith(".bias")
        if (module := self._modules.get(owner)) is None:
            return base(name)
        whole = next(
            (
                part
                for part in (f"copy{suffix or '.weight'}", suffix[1:] or "weight")
                if part in module.parts
            ),
            None,
        )
        tensor = (
            module.load(whole)
            if whole
            else torch.cat([base(role + suffix) for role in module.roles]).float()
        )
        if not suffix:
            self._merge_into(module, tensor)
        elif "B.bias" in module.parts:
            tensor += module.scaling * module.load("B.bias")
        return tensor.split([self._rows[role] for role in module.roles])[
            module.roles.index(owner)
        ].contiguous()

    def _merge_into(self, module: _Module, weight: Tensor) -> None:
        if "trainable_tokens_delta" in module.parts:  # despite the name, these replace the rows
            weight[list(self._trained_rows(module))] = module.load("trainable_tokens_delta")
        if "A" not in module.parts:
            return
        outputs_first = weight.T if module.roles == ("embedding",) else weight
        if (start := self._keys.values.get("init_lora_weights")) in (
            "pissa",
            "olora",
        ) and module.roles != ("embedding",):
            weight.addmm_(*self._taken_from_base(module, weight, start), alpha=-1)
        outputs_first.addmm_(module.load("B"), module.load("A"), alpha=module.scaling)
        if "magnitude_vector" in module.parts:  # DoRA gives each output a length of its own
            outputs_first.mul_(
                (module.load("magnitude_vector") / outputs_first.norm(dim=1))[:, None]
            )

    def _taken_from_base(
        self, module: _Module, weight: Tensor, start: str
    ) -> tuple[Tensor, Tensor]:
        """PiSSA and OLoRA begin as a part of the base, and peft takes that part off it again at every load."""
        if module.path not in self._initial:
            rank = module.parts["A"].shape[0]
            if start == "pissa":
                left, values, right = torch.linalg.svd(weight, full_matrices=False)
                left = left * values
            else:
                left, right = torch.linalg.qr(weight)
                left = left * module.scaling
            self._initial[module.path] = left[:, :rank].clone(), right[:rank].clone()
        return self._initial[module.path]
