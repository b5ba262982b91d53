"""List the tensors of a safetensors file."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.errors import AneLlamaError
from ane_llama.files import CUT_OFF


def list_safetensors(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "pt") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(name, path, tuple(view.get_shape()), view.get_dtype(), partial(_load, path, name))
                for name, view in views.items()
            ]
    except SafetensorError as error:
        raise AneLlamaError(f"Cannot read {path} as safetensors ({error}): {CUT_OFF}.") from error


def _load(path: Path, name: str) -> torch.Tensor:
    # A view would keep the file mapped, and every page read so far resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()
