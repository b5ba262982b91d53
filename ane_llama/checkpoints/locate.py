"""Find the weights and any adapter, or a tokenizer, from a path or a Hugging Face id."""

import logging
from functools import partial
from pathlib import Path

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.adapter_evidence import Matrices, adapted_matrices, is_merged
from ane_llama.checkpoints.adapter_files import (
    ADAPTER_CONFIG,
    has_adapter,
)
from ane_llama.checkpoints.fetching import fetch_adapter, fetch_tokenizer, fetch_weights
from ane_llama.checkpoints.formats import is_gguf
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.hub import locate, locate_offline
from ane_llama.checkpoints.weight_sets import (
    PARAMS,
    all_present,
    choose_set,
    is_adapter_alone,
    names_in,
    weight_files,
    whole_set,
)
from ane_llama.errors import AneLlamaError
from ane_llama.files import named
from ane_llama.tokenizers import Tokenizer, load_tokenizer
from ane_llama.tokenizers.gguf_vocabulary import gguf_tokenizer

log = logging.getLogger(__name__)
_QUICK_LOOK = 8  # matrices


def find_model(source: str | Path, adapter: str | Path | None) -> tuple[list[Path], Adapter | None]:
    """The weight files, and an adapter to merge into them.

    There are no files where the adapter is to go on the base that it names.
    """
    path = locate(source, partial(fetch_weights, str(source)))
    folder = _folder_of(path)
    given = None if adapter is None else locate(adapter, partial(fetch_adapter, str(adapter)))
    files = _files_in(path) if path.is_dir() else _files_with(path)
    has_own = has_adapter(names_in(path) if path.is_dir() else [path.name])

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
    names = names_in(folder)
    if is_adapter_alone(names):
        return []
    chosen = choose_set(folder, names, folder.joinpath)
    unused = [name for name in weight_files(names) if name not in chosen]
    if unused:
        log.warning("Using %s, not %s.", ", ".join(chosen), ", ".join(unused))
    return all_present(folder, chosen)


def _files_with(file: Path) -> list[Path]:
    if has_adapter([file.name]):
        return []
    return all_present(file.parent, whole_set(file.name, names_in(file.parent), file.with_name))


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
    if not weights and not stated and not named(folder, PARAMS):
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
    if folder is None or not folder.is_dir() or has_adapter(names_in(folder)):
        return {}
    try:
        chosen = choose_set(folder, names_in(folder), folder.joinpath)
        return adapted_matrices(adapter, all_present(folder, chosen))
    except AneLlamaError:  # such as a download that was broken off
        return {}


def open_tokenizer(source: str | Path) -> Tokenizer:
    """A tokenizer's file, or the one in a folder or a Hugging Face model."""
    path = locate(source, partial(fetch_tokenizer, str(source)))
    if not is_gguf(path):
        return load_tokenizer(path)
    files = [path.with_name(name) for name in whole_set(path.name, [], path.with_name)]
    tokenizer = gguf_tokenizer(Gguf.read(files).values, path)
    if tokenizer is None:
        raise AneLlamaError(f"{path} holds no tokenizer. Give the tokenizer's file.")
    tokenizer.files = tuple(files)
    return tokenizer
