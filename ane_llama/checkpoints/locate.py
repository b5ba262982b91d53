"""Choose one whole set of weight files, or a tokenizer, from a path or a Hugging Face id."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from ane_llama.checkpoints.adapter import ADAPTER_FILES, Adapter
from ane_llama.checkpoints.adapter_config import ADAPTER_CONFIG
from ane_llama.checkpoints.adapter_evidence import Matrices, adapted_matrices, is_merged
from ane_llama.checkpoints.formats import is_gguf
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.hub import Download, locate, locate_offline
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
    r"\.|tok|adapter_model|mmproj|value_head|training_args|optimizer|scheduler|scaler|rng_state"
    r"|recipe_state",
    re.IGNORECASE,
)
_HF_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_PARAMS = "params.json"
_SMALL_FILES = ("generation_config.json", _PARAMS, ADAPTER_CONFIG, *TOKENIZER_FILES)


def find_model(source: str | Path, adapter: str | Path | None) -> tuple[list[Path], Path | None]:
    """The weight files, and the folder of an adapter to merge into them.

    There are no files where the adapter is to go on the base that it names.
    """
    path = locate(source, partial(_fetch_weights, str(source)))
    folder = path if path.is_dir() else path.parent
    given = _adapter_folder(adapter) if adapter is not None else None
    given_here = given is not None and given.samefile(folder)

    files = _files_in(path) if path.is_dir() else _files_with(path)
    own = folder if _has_adapter(_names(path) if path.is_dir() else [path.name]) else None
    if files and (own or given_here):
        files, own = _beside_adapter(files, folder, stated=given_here)
    elif not own and not given and named(folder, ADAPTER_CONFIG):
        log.warning("%s is used alone, without the LoRA adapter beside it.", path)

    if given is None or given_here:
        return files, own
    if own:
        raise AneLlamaError(
            f"{own} holds a LoRA adapter, and `adapter` names another. Give `checkpoint` the "
            "base's weight file, or merge the first."
        )
    return files, given


def _adapter_folder(source: str | Path) -> Path:
    path = locate(source, _fetch_adapter)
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
    if _has_adapter([file.name]):
        return []
    return _all_present(file.parent, _whole_set(file.name, _names(file.parent), file.with_name))


def _all_present(folder: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (folder / name).exists():
            raise AneLlamaError(f"Shard {name} is missing from {folder}. Download it.")
    return [folder / name for name in names]


def _has_adapter(names: list[str]) -> bool:
    return bool(_among(names, [ADAPTER_CONFIG, *ADAPTER_FILES]))


def _is_adapter_alone(names: list[str]) -> bool:
    """Trainers leave files of any name beside an adapter. A model has a usual name, or params."""
    if not _has_adapter(names):
        return False
    sets = _ANY_SET if _among(names, [_PARAMS]) else (*_HF_SETS, *_OTHER_SETS)
    return not _weight_files(names, sets)


def _beside_adapter(
    files: list[Path], folder: Path, stated: bool
) -> tuple[list[Path], Path | None]:
    """What to use of a folder that holds both. `stated`: the user asked for them together."""
    if_merged = f"If they are the merged model, give {files[0]} as `checkpoint`."
    try:
        adapter = Adapter(folder)
    except AneLlamaError as error:
        raise AneLlamaError(f"{error} There are weights beside it. {if_merged}") from error
    weights = {} if is_gguf(files[0]) else adapted_matrices(adapter, files)
    if not weights and not stated and not named(folder, _PARAMS):
        log.info("%s is not a model, so the adapter goes on the base that it names.", files[0])
        return [], folder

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
    return files, folder


def _named_base(adapter: Adapter) -> Matrices:
    """The base that the adapter names, if it is on this machine. Nothing is downloaded."""
    folder = locate_offline(adapter.base) if adapter.base else None
    # Merged weights may have been saved over a base that shares a folder with an adapter.
    if folder is None or not folder.is_dir() or _has_adapter(_names(folder)):
        return {}
    try:
        return adapted_matrices(adapter, transformers_set(folder) or ())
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
        if len(sets) > 1:
            found = ", ".join(files[0] for files in sets)
            raise AneLlamaError(
                f"{where} holds several checkpoints ({found}). Give the file to use."
            )
        if sets:
            return list(sets[0])
    raise AneLlamaError(f"{where} holds no weights ({', '.join(_ANY_SET)}). Check the path.")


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


def _fetch_weights(source: str, names: list[str], file: str | None, download: Download) -> None:
    if _has_adapter([file] if file else names):
        _fetch_adapter(names, None, download)
        if file or _is_adapter_alone(names):
            return
    chosen = _whole_set(file, names, download) if file else _choose(source, names, download)
    # The weights come last, so a cache that holds them holds the rest too.
    for name in _among(names, _SMALL_FILES):
        download(name)
    for name in chosen:
        if name in names:
            download(name)


def _fetch_adapter(names: list[str], _: str | None, download: Download) -> None:
    weights = _among(names, ADAPTER_FILES[:1]) or _among(names, ADAPTER_FILES)
    if not weights:
        raise AneLlamaError(f"the adapter's repository has no {ADAPTER_FILES[0]}. Check the name.")
    for name in (*_among(names, _SMALL_FILES), weights[0]):
        download(name)


def _fetch_tokenizer(source: str, names: list[str], file: str | None, download: Download) -> None:
    wanted = _among(names, [file or "", *TOKENIZER_FILES])
    if not wanted:
        raise AneLlamaError(
            f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
        )
    for name in wanted:
        download(name)
