"""Choose one complete set of weight files, or a tokenizer, from a file, a folder or a Hugging Face id."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from ane_llama.checkpoints.hub import locate
from ane_llama.checkpoints.tensors import META_SHARD
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json
from ane_llama.tokenizers import TOKENIZER_FILES, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

# In the order in which transformers looks for them.
_HF_SETS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_SETS = ("model-*.safetensors", "pytorch_model-*.bin", "consolidated.*.pth", "consolidated.safetensors")
_ANY_SET = ("*.safetensors", "*.pth", "*.pt", "*.ckpt", "*.bin", "*.gguf")
_NOT_WEIGHTS = re.compile(r"\.|tok|training_args|optimizer|scheduler|rng_state|recipe_state", re.IGNORECASE)
_HF_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_ADAPTER = "adapter_config.json"
_SMALL_FILES = ("generation_config.json", "params.json", _ADAPTER, *TOKENIZER_FILES)


def find_weights(source: str | Path) -> list[Path]:
    path = locate(source, partial(_fetch_weights, str(source)))
    if path.is_dir():
        _refuse_adapter(path, _names(path))
        files = [path / name for name in _choose(path, _names(path), path.joinpath)]
        if unused := [name for name in _weight_files(_names(path), _ANY_SET) if path / name not in files]:
            log.warning("Using %s, not %s.", ", ".join(file.name for file in files), ", ".join(unused))
    else:
        files = [path.with_name(name) for name in _whole_set(path.name, _names(path.parent), path.with_name)]
        if named(path.parent, _ADAPTER):
            log.warning("%s is used alone, without the LoRA adapter beside it.", path)
    for file in files:
        if not file.exists():
            raise AneLlamaError(f"Shard {file.name} is missing from {file.parent}. Download it.")
    return files


def transformers_set(folder: Path) -> list[Path] | None:
    """The weight files that transformers would load from this folder."""
    sets = (_whole_set(name, [], folder.joinpath) for name in _HF_SETS if (folder / name).exists())
    return next(([folder / name for name in names] for names in sets if not named(folder, _ADAPTER)), None)


def open_tokenizer(source: str | Path) -> Tokenizer:
    """A tokenizer's file, or the one in a folder or a Hugging Face model."""

    def fetch(names: list[str], file: str | None, download: Callable[[str], Path]) -> None:
        if not (wanted := _among(names, [file or "", *TOKENIZER_FILES])):
            raise AneLlamaError(f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file.")
        for name in wanted:
            download(name)

    return load_tokenizer(locate(source, fetch))


def _names(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*"))


def _among(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)]


def _weight_files(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in _among(names, patterns) if not _NOT_WEIGHTS.match(name)]


def _refuse_adapter(where: str | Path, names: list[str]) -> None:
    if _among(names, [_ADAPTER, "adapter_model.*"]):
        raise AneLlamaError(
            f"{where} holds a LoRA adapter, which is not merged here, so the result would lack the fine-tune. Save "
            "the model after peft's merge_and_unload(). For the base alone, name its weight file."
        )


def _choose(where: str | Path, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    for kind in (*_HF_SETS, *_OTHER_SETS, *_ANY_SET):
        sets = sorted({tuple(_whole_set(name, names, path_of)) for name in _weight_files(names, [kind])})
        if len(sets) > 1:
            found = ", ".join(files[0] for files in sets)
            raise AneLlamaError(f"{where} holds several checkpoints ({found}). Give the file to use.")
        if sets:
            return list(sets[0])
    raise AneLlamaError(f"{where} holds no weights ({', '.join(_ANY_SET[:-1])}). Check the path.")


def _whole_set(name: str, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    """All files of the set that this index or shard belongs to, present or not."""
    if name.lower().endswith(".index.json"):
        shards = read_json(path_of(name)).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise AneLlamaError(f'{path_of(name)} has no "weight_map". Download it again.')
        return sorted({Path(str(shard)).name or "?" for shard in shards.values()})
    if match := _HF_SHARD.fullmatch(name):
        stem, number, count, suffix = match.groups()
        return [f"{stem}-{i:0{len(number)}}-of-{count}{suffix}" for i in range(1, max(int(count), 1) + 1)]
    if META_SHARD.fullmatch(name):
        present = {int(match[1]): other for other in (name, *names) if (match := META_SHARD.fullmatch(other))}
        return [present.get(i, f"consolidated.{i:02}.pth") for i in range(max(present) + 1)]
    return [name]


def _fetch_weights(source: str, names: list[str], file: str | None, download: Callable[[str], Path]) -> None:
    if file is None:
        _refuse_adapter(source, names)
    chosen = _whole_set(file, names, download) if file else _choose(source, names, download)
    if chosen[0].lower().endswith(".gguf"):
        raise AneLlamaError(
            f"{source} has its weights as GGUF, which is not read. Use the model's original repository."
        )
    # The weights come last, so a cache that holds them holds the rest too.
    for name in (*_among(names, _SMALL_FILES), *(name for name in chosen if name in names)):
        download(name)
