"""Choose one whole set of weight files from the names in a folder."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from ane_llama.checkpoints.adapter_files import has_adapter
from ane_llama.checkpoints.tensors import META_SHARD
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json

_INDEX = "model.safetensors.index.json"
_SHARDS = "model-*.safetensors"
# In the order in which transformers looks for them.
_HF_SETS = (
    "model.safetensors",
    _INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OTHER_SETS = (
    _SHARDS,
    "pytorch_model-*.bin",
    "consolidated.*.pth",
    "consolidated.safetensors",
)
_ANY_SET = ("*.safetensors", "*.pth", "*.pt", "*.ckpt", "*.bin", "*.gguf")
_NOT_WEIGHTS = re.compile(
    r"\.|tok|adapter_model|(\d+_)?adapters\.|mmproj|value_head|training_args|optimizer|scheduler"
    r"|scaler|rng_state|recipe_state",
    re.IGNORECASE,
)
_HF_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
PARAMS = "params.json"


def names_in(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*"))


def among(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)
    ]


def weight_files(names: Iterable[str], patterns: Sequence[str] = _ANY_SET) -> list[str]:
    return [name for name in among(names, patterns) if not _NOT_WEIGHTS.match(name)]


def choose_set(where: str | Path, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    for pattern in (*_HF_SETS, *_OTHER_SETS, *_ANY_SET):
        candidates = weight_files(names, [pattern])
        sets = sorted({tuple(whole_set(name, names, path_of)) for name in candidates})
        if sets and pattern == _INDEX and _is_stale(sets[0], names):
            continue
        if len(sets) > 1:
            found = ", ".join(files[0] for files in sets)
            raise AneLlamaError(
                f"{where} holds several checkpoints ({found}). Give the file to use."
            )
        if sets:
            return list(sets[0])
    raise AneLlamaError(f"{where} holds no weights ({', '.join(_ANY_SET)}). Check the path.")


def _is_stale(listed: Sequence[str], names: list[str]) -> bool:
    """mlx-vlm used to copy the original's index over that of the shards that it wrote."""
    return not set(listed) & set(names) and bool(among(names, [_SHARDS]))


def whole_set(name: str, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    """All files of the set that this index or shard belongs to, present or not."""
    if name.lower().endswith(".index.json"):
        shards = read_json(path_of(name)).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise AneLlamaError(f'{path_of(name)} has no "weight_map". Download it again.')
        return sorted({Path(str(shard)).name or "?" for shard in shards.values()})
    hf_shard = _HF_SHARD.fullmatch(name)
    if hf_shard:
        stem, number, count, suffix = hf_shard.groups()
        numbers = range(1, max(int(count), 1) + 1)
        return [f"{stem}-{i:0{len(number)}}-of-{count}{suffix}" for i in numbers]
    if META_SHARD.fullmatch(name):
        matches = map(META_SHARD.fullmatch, (name, *names))
        present = {int(match[1]): match[0] for match in matches if match}
        return [present.get(i, f"consolidated.{i:02}.pth") for i in range(max(present) + 1)]
    return [name]


def all_present(folder: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (folder / name).exists():
            raise AneLlamaError(f"Shard {name} is missing from {folder}. Download it.")
    return [folder / name for name in names]


def is_adapter_alone(names: list[str]) -> bool:
    """Trainers leave files of any name beside an adapter. A model has a usual name, or params."""
    if not has_adapter(names):
        return False
    sets = _ANY_SET if among(names, [PARAMS]) else (*_HF_SETS, *_OTHER_SETS)
    return not weight_files(names, sets)


def transformers_set(folder: Path) -> list[Path] | None:
    """The weight files that transformers would load from this folder."""
    for name in _HF_SETS:
        if (folder / name).exists():
            return [folder / shard for shard in whole_set(name, [], folder.joinpath)]
    return None
