"""List the tensors of a safetensors or PyTorch file, without reading them or running any code."""

import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ane_llama.checkpoints.meta_params import read_model_args
from ane_llama.checkpoints.settings import Settings
from ane_llama.errors import AneLlamaError
from ane_llama.files import CUT_OFF, read_bytes, refuse_failed_download

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
# The keys under which trainers save a state dict.
_WRAPPERS = ("model", "state_dict", "model_state_dict")


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as the file spells it
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as the file spells it
    load: Callable[[], torch.Tensor]  # returns a copy that the caller owns
    dequantized_from: str | None = None  # where the file packs it, and `load` gives floats


@dataclass(frozen=True)
class SafetensorsEntry:
    """The `load` of a tensor that lies in its file just as it is used."""

    path: Path
    name: str

    def mapped(self) -> torch.Tensor:
        """A view. It keeps the file mapped, and every page read so far resident."""
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)

    def __call__(self) -> torch.Tensor:
        return self.mapped().clone()


def _list_safetensors(path: Path) -> list[StoredTensor]:
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                shape = tuple(view.get_shape())
                load = SafetensorsEntry(path, name)
                tensors.append(StoredTensor(name, path, shape, view.get_dtype(), load))
    except SafetensorError as error:
        raise AneLlamaError(f"Cannot read {path} as safetensors ({error}): {CUT_OFF}.") from error
    return tensors


def _list_torch(path: Path) -> tuple[list[StoredTensor], dict[str, Any] | None]:
    """The tensors, and llama2.c's `model_args` if the file has them."""
    saved = _unpickle(path)
    if not isinstance(saved, dict):
        raise AneLlamaError(
            f"{path} holds a {type(saved).__name__}. Save the model's state_dict() instead."
        )
    model_args = saved.pop("model_args", None)
    state = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)), saved)
    tensors = []
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_meta:
            raise AneLlamaError(
                f"Entry {name} in {path} is not a tensor with data. Save a state dict, bare or "
                'under "model".'
            )
        load = partial(value.detach().clone, memory_format=torch.contiguous_format)
        tensors.append(StoredTensor(str(name), path, tuple(value.shape), str(value.dtype), load))
    return tensors, model_args if isinstance(model_args, dict) else None


def _unpickle(path: Path) -> object:
    try:
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
    except Exception as error:  # a damaged pickle can raise almost anything
        code = re.search(r"GLOBAL (\S+)", str(error))
        if code and isinstance(error, pickle.UnpicklingError):
            raise AneLlamaError(
                f"{path} is a pickle that needs to run code ({code[1]}), which is never allowed. "
                "Save only its state dict, or convert it to safetensors."
            ) from error
        raise AneLlamaError(f"Cannot read {path} as a PyTorch checkpoint: {CUT_OFF}.") from error


def is_gguf(path: Path) -> bool:
    return path.is_file() and read_bytes(path, 4) == b"GGUF"


def list_file(path: Path) -> tuple[list[StoredTensor], Settings | None]:
    """The file's tensors, and any settings that it carries. Its content decides the format."""
    start = read_bytes(path, 256)
    if start[8:9] == b"{":  # the header's JSON follows its length
        return _list_safetensors(path), None
    if start.startswith((_ZIP_START, _PICKLE_START)):
        tensors, model_args = _list_torch(path)
        settings = read_model_args(f"model_args of {path}", model_args) if model_args else None
        return tensors, settings
    refuse_failed_download(start, path)
    raise AneLlamaError(
        f"{path} is neither safetensors, GGUF nor a PyTorch checkpoint. It may be cut off, or in "
        "a format that is not read, such as llama2.c's .bin. Use the .safetensors, .pth or .pt "
        "that it was made from."
    )
