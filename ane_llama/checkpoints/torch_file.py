"""List the tensors of a file written by `torch.save`, without running any code in it."""

import pickle
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.errors import AneLlamaError
from ane_llama.files import CUT_OFF

_WRAPPERS = ("model", "state_dict", "model_state_dict")


def list_torch(path: Path) -> tuple[list[StoredTensor], dict[str, Any] | None]:
    """The tensors, and llama2.c's `model_args` if the file has them."""
    saved = _unpickle(path)
    if not isinstance(saved, dict):
        raise AneLlamaError(f"{path} holds a {type(saved).__name__}. Save the model's state_dict() instead.")
    model_args = saved.pop("model_args", None)
    state = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)), saved)
    tensors = []
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_meta:
            raise AneLlamaError(
                f'Entry {name} in {path} is not a tensor with data. Save a state dict, bare or under "model".'
            )
        load = partial(value.detach().clone, memory_format=torch.contiguous_format)
        tensors.append(StoredTensor(str(name), path, tuple(value.shape), str(value.dtype), load))
    return tensors, model_args if isinstance(model_args, dict) else None


def _unpickle(path: Path) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise almost anything
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise AneLlamaError(
                f"{path} is a pickle that needs to run code ({code[1]}), which is never allowed. "
                "Save only its state dict, or convert it to safetensors."
            ) from error
        raise AneLlamaError(f"Cannot read {path} as a PyTorch checkpoint: {CUT_OFF}.") from error
