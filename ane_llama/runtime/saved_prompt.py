"""A snapshot as a file, for the model that made it. docs/runner-contract.md specifies the file."""

import copy
import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ane_llama.errors import AneLlamaError
from ane_llama.files import check_outputs, read_bytes, reading, replacing
from ane_llama.pte.tables import read_arrays
from ane_llama.runtime.input_manager import InputManager, Snapshot
from ane_llama.runtime.state.base import Arrays, GroupSpec

VERSION = 1
_MAGIC = b"ANELLAMAPROMPT\r\n"
# The magic, the version, the CRC-32 of all that follows it, and the size of the JSON.
_HEADER = struct.Struct("<16sIIQ")
_CHECKED_FROM = 24
_ALIGNMENT = 64
_OWNER_ONLY = 0o600


class StalePrompt(AneLlamaError):
    """A saved prompt that is damaged, or that another model or release made."""

    def __init__(self, path: Path, why: str):
        self.cause = f"The saved prompt {path} {why}"
        super().__init__(f"the saved prompt {path} {why}. Feed the prompt, and save it again.")


def _check_is_saved_prompt(path: Path) -> None:
    """However little is left of it. No other file is ever overwritten."""
    is_special = path.exists() and not path.is_file()  # reading a pipe could wait for ever
    if is_special or not _MAGIC.startswith(read_bytes(path, len(_MAGIC))):
        raise AneLlamaError(
            f"{path} is not a saved prompt, and is left as it is. Choose another name."
        )


def write_prompt(path: Path, snapshot: Snapshot, model: str) -> None:
    """`model` is the model's fingerprint."""
    if path.exists():
        _check_is_saved_prompt(path)
    check_outputs([path])
    blocks: list[Any] = []
    size = 0

    def placed(array: np.ndarray) -> dict[str, Any]:
        nonlocal size
        entry = {"dtype": array.dtype.name, "shape": array.shape, "offset": size}
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        blocks.extend([data, bytes(-data.size % _ALIGNMENT)])
        size += data.size + len(blocks[-1])
        return entry

    def listed(groups: Mapping[str, Arrays]) -> dict[str, Any]:
        return {g: {name: placed(a) for name, a in arrays.items()} for g, arrays in groups.items()}

    index = {
        "model": model,
        "groups": _groups(snapshot.specs),
        "ids": snapshot.ids,
        "n_sinks": snapshot.n_sinks,
        "step_ends": snapshot.step_ends,
        "states": listed(snapshot.states),
        "waypoints": {str(at): listed(groups) for at, groups in snapshot.waypoints.items()},
    }
    text = json.dumps(index).encode()
    text += b" " * (-(_HEADER.size + len(text)) % _ALIGNMENT)
    checksum = zlib.crc32(_HEADER.pack(_MAGIC, VERSION, 0, len(text))[_CHECKED_FROM:])
    for block in (text, *blocks):
        checksum = zlib.crc32(block, checksum)
    with replacing(path, keep_mode=False) as unfinished, _private_file(unfinished) as file:
        file.writelines([_HEADER.pack(_MAGIC, VERSION, checksum, len(text)), text, *blocks])


def _private_file(path: Path) -> IO[bytes]:
    """It holds the prompt, so nobody else may read it at any time."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY))


def restore_prompt(path: Path, manager: InputManager, model: str) -> None:
    """A file that is refused leaves the manager as it was."""
    _check_is_saved_prompt(path)
    stale = partial(StalePrompt, path)
    with reading(path) as file:
        if os.fstat(file.fileno()).st_size < _HEADER.size:
            raise stale("is cut off")
        # Mapped, since new memory for a whole cache takes longer than the rest of the loading.
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    _, version, checksum, index_size = _HEADER.unpack_from(data)
    if version != VERSION:
        raise stale(f"has version {version}, and this release reads {VERSION}")
    if zlib.crc32(data[_CHECKED_FROM:]) != checksum:
        raise stale("is damaged or cut off: it does not match its checksum")
    arrays_start = _HEADER.size + index_size
    try:
        index = json.loads(bytes(data[_HEADER.size : arrays_start]))
        if index["model"] != model:
            raise stale("was made by another model, or by another export of it")
        if index["groups"] != _groups(manager.specs):
            raise stale("was made with another `cache_size` or `eviction`")
        manager.restore(_snapshot(index, data[arrays_start:], manager))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise stale("is damaged: its index cannot be read") from error


def _groups(specs: Iterable[GroupSpec]) -> dict[str, Any]:
    return {spec.name: {"slots": spec.slots, "eviction": spec.eviction} for spec in specs}


def _snapshot(index: Mapping[str, Any], data: memoryview, manager: InputManager) -> Snapshot:
    def groups(listed: Mapping[str, Any]) -> dict[str, Arrays]:
        return {group: read_arrays(data, entries) for group, entries in listed.items()}

    waypoints = {int(at): groups(listed) for at, listed in index["waypoints"].items()}
    return Snapshot(
        manager.specs,
        tuple(index["ids"]),
        index["n_sinks"],
        groups(index["states"]),
        copy.deepcopy(waypoints),  # they outlive the file
        tuple(index["step_ends"]),
    )
