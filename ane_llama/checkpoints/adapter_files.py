"""Which of a folder's files are a LoRA adapter, as peft or mlx-lm saves one."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json

ADAPTER_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MLX_WEIGHTS = ("adapters.safetensors",)
_MLX_CHECKPOINT = re.compile(r"\d+_adapters\.safetensors", re.IGNORECASE)  # on the way to the last


class AdapterFiles(NamedTuple):
    config: Path
    weights: Path

    @property
    def by_mlx(self) -> bool:
        return self.weights.name.lower() not in _PEFT_WEIGHTS


def is_adapter_weights(name: str) -> bool:
    return name.lower() in (*_PEFT_WEIGHTS, *_MLX_WEIGHTS) or bool(_MLX_CHECKPOINT.fullmatch(name))


def has_adapter(names: Iterable[str]) -> bool:
    return any(name.lower() == ADAPTER_CONFIG or is_adapter_weights(name) for name in names)


def choose_weights(where: str | Path, names: Iterable[str], config: Path) -> str:
    """A converted adapter may lie beside its original. The config tells which of them it is for."""
    by_lower = {name.lower(): name for name in names}
    is_peft = "peft_type" in read_json(config)
    wanted = (*_PEFT_WEIGHTS, *_MLX_WEIGHTS) if is_peft else (*_MLX_WEIGHTS, *_PEFT_WEIGHTS)
    for name in wanted:
        if name in by_lower:
            return by_lower[name]
    checkpoints = sorted(filter(_MLX_CHECKPOINT.fullmatch, by_lower.values()))
    if checkpoints:
        raise AneLlamaError(
            f"{where} lacks {wanted[0]}. Give the checkpoint to use, such as {checkpoints[-1]}."
        )
    raise not_whole(where, wanted[0])


def adapter_files(path: Path) -> AdapterFiles:
    """From its folder or any of its files. Weights that `path` names are the ones to use."""
    folder = path if path.is_dir() else path.parent
    config = named(folder, ADAPTER_CONFIG)
    if config is None:
        raise not_whole(folder, ADAPTER_CONFIG)
    if path != folder and is_adapter_weights(path.name):
        return AdapterFiles(config, path)
    names = (file.name for file in folder.iterdir())
    weights = folder / choose_weights(folder, names, config)
    if path != folder and path.suffix == weights.suffix:
        raise AneLlamaError(
            f"{path} is not named as an adapter's weights are. Give {folder} to use "
            f"{weights.name}, or rename the file to that."
        )
    return AdapterFiles(config, weights)


def not_whole(where: str | Path, lacking: str) -> AneLlamaError:
    return AneLlamaError(
        f"{where} lacks {lacking}, so it is not a whole LoRA adapter. Give the folder that peft or "
        "mlx-lm saved."
    )
