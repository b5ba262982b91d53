"""Read peft's adapter_config.json: which modules a LoRA adapter changes, and by how much."""

import re
from pathlib import Path
from typing import Any

from ane_llama.checkpoints.adapter_module import SUBTRACTED_INITS
from ane_llama.checkpoints.settings import Keys
from ane_llama.errors import AneLlamaError

_OTHER_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# The values that are merged here. Any other key that is set must be read, or harmless.
_ONLY: dict[str, tuple] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (*_OTHER_INITS, *SUBTRACTED_INITS),
}
_READ = (
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "base_model_name_or_path",
    "revision",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
)
_HARMLESS = re.compile(
    r"auto_mapping|task_type|inference_mode|peft_version"  # bookkeeping
    r"|lora_dropout|lora_dtype|lorap(lus)?_.*|megatron_.*|merge_weights"  # for training only
    r"|(velora|monteclora|runtime)_config"
    r"|bias|lora_bias|fan_in_fan_out|layers_pattern|.*_to_tie"  # plain to see from the tensors
    r"|(eva|loftq|corda|astra|lora_ga)_config|qalora_group_size"  # another key switches each on
)
_DEFAULT_RANK_AND_ALPHA = 8


class AdapterConfig:
    """A module's `path` is its name in the model, as peft's patterns see it."""

    def __init__(self, keys: Keys):
        self.keys = keys
        self._values = values = keys.values
        refused = [key for key in _ONLY if key in keys and values[key] not in _ONLY[key]]
        refused += [key for key in keys.unread((*_READ, *_ONLY), _HARMLESS) if values[key]]
        if refused:
            raise AneLlamaError(
                f"{keys.source} has {keys.show(refused[0])}, which is not merged here. Where peft "
                "can merge it, save the model after merge_and_unload(), and give that. Remove a "
                "key only if you know it to have no effect."
            )
        self.init = values.get("init_lora_weights")
        self.dora = keys.flag("use_dora")

    @property
    def base(self) -> str | None:
        name = self._values.get("base_model_name_or_path")
        revision = self._values.get("revision")
        if not isinstance(name, str) or not name:
            return None
        return f"{name}@{revision}" if revision and not Path(name).exists() else name

    def saves_a_copy(self, path: str) -> bool:
        return _matches(self._values.get("modules_to_save"), path)

    def targets(self, path: str) -> bool:
        layer = re.search(r"layers\.(\d+)", path)
        if layer is None and self._values.get("ensure_weight_tying"):
            return True  # peft adds the other one of a tied embedding and head
        if _matches(self._values.get("exclude_modules"), path):
            return False
        layers = self.keys.ids("layers_to_transform")
        if layer and layers and int(layer[1]) not in layers:
            return False
        patterns = self._values.get("target_modules")
        return not patterns or _matches(patterns, path)

    def rank(self, path: str) -> int:
        return self._for_module("r", "rank_pattern", path).size("r")

    def scaling(self, path: str) -> float:
        alpha = self._for_module("lora_alpha", "alpha_pattern", path).number("lora_alpha")
        rank = self.rank(path)
        return alpha / (rank**0.5 if self.keys.flag("use_rslora") else rank)

    def _for_module(self, key: str, patterns_key: str, path: str) -> Keys:
        """The key at the value of the first pattern that fits, or else at its own."""
        value = self._values.get(key)
        for pattern, own_value in (self._values.get(patterns_key) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", path):
                value = own_value
                break
        return Keys(self.keys.source, {key: _DEFAULT_RANK_AND_ALPHA if value is None else value})

    def trained_rows(self, path: str) -> tuple[int, ...]:
        key = "trainable_token_indices"
        rows = self._values.get(key)
        if isinstance(rows, dict):
            own = [ids for name, ids in rows.items() if _matches([name], path)]
            rows = own[0] if own else rows.get("embed_tokens")
        return Keys(self.keys.source, {key: rows}).ids(key)


def _matches(patterns: Any, path: str) -> bool:
    if isinstance(patterns, str):
        return patterns == "all-linear" or bool(re.fullmatch(patterns, path))
    return any(f".{path}".endswith(f".{pattern}") for pattern in patterns or ())
