"""Choose one complete set of weight files, or a tokenizer, from a file, a folder or a Hugging Face id."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from ane_llama.checkpoints.adapter import ADAPTER_CONFIG, ADAPTER_FILES
from ane_llama.checkpoints.formats import is_gguf
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.hub import locate
from ane_llama.checkpoints.tensors import META_SHARD
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json
from ane_llama.tokenizers import TOKENIZER_FILES, Tokenizer, load_tokenizer
from ane_llama.tokenizers.gguf_vocabulary import gguf_tokenizer

log = logging.getLogger(__name__)

# In the order in which transformers looks for them.
_HF_SETS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OTHER_SETS = (
    "model-*.safetensors",
    "pytorch_model-*.bin",
    "consolidated.*.pth",
    "consolidated.safetensors",
)
_ANY_SET = ("*.safetensors", "*.pth", "*.pt", "*.ckpt", "*.bin", "*.gguf")
_NOT_WEIGHTS = re.compile(
    r"\.|tok|adapter_model|mmproj|training_args|optimizer|scheduler|scaler|rng_state|recipe_state",
    re.IGNORECASE,
)
_HF_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_SMALL_FILES = ("generation_config.json", "params.json", ADAPTER_CONFIG, *TOKENIZER_FILES)


def find_model(source: str | Path, adapter: str | Path | None) -> tuple[list[Path], Path | None]:
    """The weight files, which an adapter's own folder lacks, and the adapter's folder."""
    path, own = locate(source, partial(_fetch_weights, str(source))), None
    if path.is_file() and _has_adapter([path.name]):
        files, own = [], path.parent
    elif path.is_dir():
        names = _names(path)
        own = path if _has_adapter(names) else None
        files = (
            []
            if own and not _weight_files(names, _ANY_SET)
            else [path / name for name in _choose(path, names, path.joinpath)]
        )
        if unused := [name for name in _weight_files(names, _ANY_SET) if path / name not in files]:
            log.warning(
                "Using %s, not %s.", ", ".join(file.name for file in files), ", ".join(unused)
            )
    else:
        files = [
            path.with_name(name)
            for name in _whole_set(path.name, _names(path.parent), path.with_name)
        ]
        if not adapter and named(path.parent, ADAPTER_CONFIG):
            log.warning("%s is used alone, without the LoRA adapter beside it.", path)
    for file in files:
        if not file.exists():
            raise AneLlamaError(f"Shard {file.name} is missing from {file.parent}. Download it.")
    if adapter is None:
        return files, own
    given = locate(adapter, _fetch_adapter)
    given = given if given.is_dir() else given.parent
    if own and not own.samefile(given):
        raise AneLlamaError(
            f"{own} holds a LoRA adapter, and `adapter` names another. Give `checkpoint` the base's weight file, "
            "or merge the first."
        )
    return files, given


def _has_adapter(names: list[str]) -> bool:
    return bool(_among(names, [ADAPTER_CONFIG, *ADAPTER_FILES]))


def _fetch_adapter(names: list[str], _: str | None, download: Callable[[str], Path]) -> None:
    if not (weights := _among(names, ADAPTER_FILES)):
        raise AneLlamaError(f"the adapter's repository has no {ADAPTER_FILES[0]}. Check the name.")
    for name in (*_among(names, _SMALL_FILES), weights[-1]):
        download(name)


def transformers_set(folder: Path) -> list[Path] | None:
    """The weight files that transformers would load from this folder."""
    sets = (_whole_set(name, [], folder.joinpath) for name in _HF_SETS if (folder / name).exists())
    return next(([folder / name for name in names] for names in sets), None)


def open_tokenizer(source: str | Path) -> Tokenizer:
    """A tokenizer's file, or the one in a folder or a Hugging Face model."""

    def fetch(names: list[str], file: str | None, download: Callable[[str], Path]) -> None:
        if not (wanted := _among(names, [file or "", *TOKENIZER_FILES])):
            raise AneLlamaError(
                f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
            )
        for name in wanted:
            download(name)

    if not is_gguf(path := locate(source, fetch)):
        return load_tokenizer(path)
    first = [path.with_name(name) for name in _whole_set(path.name, [], path.with_name)]
    if (tokenizer := gguf_tokenizer(Gguf.read(first).values, path)) is None:
        raise AneLlamaError(f"{path} holds no tokenizer. Give the tokenizer's file.")
    tokenizer.files = tuple(first)
    return tokenizer


def _names(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*"))


def _among(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)
    ]


def _weight_files(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in _among(names, patterns) if not _NOT_WEIGHTS.match(name)]


def _choose(where: str | Path, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
    for kind in (*_HF_SETS, *_OTHER_SETS, *_ANY_SET):
        sets = sorted(
            {tuple(_whole_set(name, names, path_of)) for name in _weight_files(names, [kind])}
        )
        if len(sets) > 1:
            found = ", ".join(files[0] for files in sets)
            raise AneLlamaError(
                f"{where} holds several checkpoints ({found}). Give the file to use."
            )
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
        return [
            f"{stem}-{i:0{len(number)}}-of-{count}{suffix}"
            for i in range(1, max(int(count), 1) + 1)
        ]
    if META_SHARD.fullmatch(name):
        present = {
            int(match[1]): other
            for other in (name, *names)
            if (match := META_SHARD.fullmatch(other))
        }
        return [present.get(i, f"consolidated.{i:02}.pth") for i in range(max(present) + 1)]
    return [name]


def _fetch_weights(
    source: str, names: list[str], file: str | None, download: Callable[[str], Path]
) -> None:
    if _has_adapter([file] if file else names):
        _fetch_adapter(names, None, download)
        if file or not _weight_files(names, _ANY_SET):
            return
    chosen = _whole_set(file, names, download) if file else _choose(source, names, download)
    # The weights come last, so a cache that holds them holds the rest too.
    for name in (*_among(names, _SMALL_FILES), *(name for name in chosen if name in names)):
        download(name)
