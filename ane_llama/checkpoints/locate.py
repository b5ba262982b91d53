"""Choose one whole set of weight files, or a tokenizer, from a path or a Hugging Face id."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.adapter_evidence import Matrices, adapted_matrices, is_merged
from ane_llama.checkpoints.adapter_files import (
    ADAPTER_CONFIG,
    choose_weights,
    has_adapter,
    is_adapter_weights,
    not_whole,
)
from ane_llama.checkpoints.formats import is_gguf
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.hub import Download, locate, locate_offline
from ane_llama.checkpoints.tensors import META_SHARD
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json
from ane_llama.tokenizers import TOKENIZER_FILES, Tokenizer, load_tokenizer
from ane_llama.tokenizers.gguf_vocabulary import gguf_tokenizer
from ane_llama.tokenizers.loading import TOKENIZER_JSON
from ane_llama.tokenizers.settings import COMPANIONS

log = logging.getLogger(__name__)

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
_PARAMS = "params.json"
_QUICK_LOOK = 8  # matrices
_SETTINGS_FILES = ("generation_config.json", _PARAMS, ADAPTER_CONFIG)


def find_model(source: str | Path, adapter: str | Path | None) -> tuple[list[Path], Adapter | None]:
    """The weight files, and an adapter to merge into them.

    There are no files where the adapter is to go on the base that it names.
    """
    path = locate(source, partial(_fetch_weights, str(source)))
    folder = _folder_of(path)
    given = None if adapter is None else locate(adapter, partial(_fetch_adapter, str(adapter)))
    files = _files_in(path) if path.is_dir() else _files_with(path)
    has_own = has_adapter(_names(path) if path.is_dir() else [path.name])

    if given is None or _folder_of(given).samefile(folder):
        if not files:
            return [], Adapter(given if given and given.is_file() else path)
        if given or has_own:
            return _beside_adapter(files, given or folder, stated=given is not None)
        if named(folder, ADAPTER_CONFIG):
            log.warning("%s is used alone, without the LoRA adapter beside it.", path)
        return files, None
    if has_own and (not files or _beside_adapter(files, folder, stated=False)[1]):
        raise AneLlamaError(
            f"{folder} holds a LoRA adapter, and `adapter` names another. Give `checkpoint` the "
            "base's weight file, or merge the first."
        )
    return files, _unless_merged(files, Adapter(given))


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _files_in(folder: Path) -> list[Path]:
    names = _names(folder)
    if _is_adapter_alone(names):
        return []
    chosen = _choose(folder, names, folder.joinpath)
    unused = [name for name in _weight_files(names, _ANY_SET) if name not in chosen]
    if unused:
        log.warning("Using %s, not %s.", ", ".join(chosen), ", ".join(unused))
    return _all_present(folder, chosen)


def _files_with(file: Path) -> list[Path]:
    if has_adapter([file.name]):
        return []
    return _all_present(file.parent, _whole_set(file.name, _names(file.parent), file.with_name))


def _all_present(folder: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (folder / name).exists():
            raise AneLlamaError(f"Shard {name} is missing from {folder}. Download it.")
    return [folder / name for name in names]


def _is_adapter_alone(names: list[str]) -> bool:
    """Trainers leave files of any name beside an adapter. A model has a usual name, or params."""
    if not has_adapter(names):
        return False
    sets = _ANY_SET if _among(names, [_PARAMS]) else (*_HF_SETS, *_OTHER_SETS)
    return not _weight_files(names, sets)


def _beside_adapter(
    files: list[Path], path: Path, stated: bool
) -> tuple[list[Path], Adapter | None]:
    """What to use of a folder that holds both. `stated`: the user asked for them together."""
    folder = _folder_of(path)
    if_merged = f"If they are the merged model, give {files[0]} as `checkpoint`."
    try:
        adapter = Adapter(path)
    except AneLlamaError as error:
        raise AneLlamaError(f"{error} There are weights beside it. {if_merged}") from error
    weights = {} if is_gguf(files[0]) else adapted_matrices(adapter, files)
    if not weights and not stated and not named(folder, _PARAMS):
        log.info("%s is not a model, so the adapter goes on the base that it names.", files[0])
        return [], adapter

    merged = is_merged(adapter, weights, _named_base(adapter))
    if merged:
        log.info("The weights in %s already hold the adapter beside them.", folder)
        return files, None
    if merged is None and not stated:
        raise AneLlamaError(
            f"{folder} holds weights and a LoRA adapter, and it cannot be told whether they "
            f"already have it merged in. {if_merged} If they are the base, add {folder} as "
            "`adapter`."
        )
    return files, adapter


def _unless_merged(files: list[Path], adapter: Adapter) -> Adapter | None:
    """The user says that these weights are its base, which holds unless they clearly are not."""
    if is_gguf(files[0]):
        return adapter
    weights = adapted_matrices(adapter, files)
    if is_merged(adapter, weights, _named_base(adapter), _QUICK_LOOK):
        log.warning("%s already holds %s, which is not merged again.", files[0], adapter.folder)
        return None
    return adapter


def _named_base(adapter: Adapter) -> Matrices:
    """The base that the adapter names, if it is on this machine. Nothing is downloaded."""
    folder = locate_offline(adapter.base) if adapter.base else None
    # Merged weights may have been saved over a base that shares a folder with an adapter.
    if folder is None or not folder.is_dir() or has_adapter(_names(folder)):
        return {}
    try:
        chosen = _choose(folder, _names(folder), folder.joinpath)
        return adapted_matrices(adapter, _all_present(folder, chosen))
    except AneLlamaError:  # such as a download that was broken off
        return {}


def transformers_set(folder: Path) -> list[Path] | None:
    """The weight files that transformers would load from this folder."""
    for name in _HF_SETS:
        if (folder / name).exists():
            return [folder / shard for shard in _whole_set(name, [], folder.joinpath)]
    return None


def open_tokenizer(source: str | Path) -> Tokenizer:
    """A tokenizer's file, or the one in a folder or a Hugging Face model."""
    path = locate(source, partial(_fetch_tokenizer, str(source)))
    if not is_gguf(path):
        return load_tokenizer(path)
    files = [path.with_name(name) for name in _whole_set(path.name, [], path.with_name)]
    tokenizer = gguf_tokenizer(Gguf.read(files).values, path)
    if tokenizer is None:
        raise AneLlamaError(f"{path} holds no tokenizer. Give the tokenizer's file.")
    tokenizer.files = tuple(files)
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
    for pattern in (*_HF_SETS, *_OTHER_SETS, *_ANY_SET):
        candidates = _weight_files(names, [pattern])
        sets = sorted({tuple(_whole_set(name, names, path_of)) for name in candidates})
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
    return not set(listed) & set(names) and bool(_among(names, [_SHARDS]))


def _whole_set(name: str, names: list[str], path_of: Callable[[str], Path]) -> list[str]:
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


def _tokenizer_files(names: list[str]) -> list[str]:
    """Beside a tokenizer.json, the vocabulary's other forms are not read."""
    has_json = _among(names, [TOKENIZER_JSON])
    return _among(names, (TOKENIZER_JSON, *COMPANIONS) if has_json else TOKENIZER_FILES)


def _small_files(names: list[str]) -> list[str]:
    return [*_among(names, _SETTINGS_FILES), *_tokenizer_files(names)]


def _fetch_weights(source: str, names: list[str], file: str | None, download: Download) -> None:
    if has_adapter([file] if file else names):
        _fetch_adapter(source, names, file, download)
        if file or _is_adapter_alone(names):
            return
    chosen = _whole_set(file, names, download) if file else _choose(source, names, download)
    # The weights come last, so a cache that holds them holds the rest too.
    for name in _small_files(names):
        download(name)
    for name in chosen:
        if name in names:
            download(name)


def _fetch_adapter(source: str, names: list[str], file: str | None, download: Download) -> None:
    configs = _among(names, [ADAPTER_CONFIG])
    if not configs:
        raise not_whole(source, ADAPTER_CONFIG)
    if not (file and is_adapter_weights(file)):
        file = choose_weights(source, names, download(configs[0]))
    for name in (*_small_files(names), file):
        download(name)


def _fetch_tokenizer(source: str, names: list[str], file: str | None, download: Download) -> None:
    wanted = _among(names, [file, *TOKENIZER_FILES]) if file else _tokenizer_files(names)
    if not wanted:
        raise AneLlamaError(
            f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
        )
    for name in wanted:
        download(name)
