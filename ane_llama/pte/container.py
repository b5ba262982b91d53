"""What a .pte carries besides its network: signature, tokenizer, the drafter's n-gram table and checksum.

Each is a constant method. Those need no delegate, so ExecuTorch's runtime reads them on any machine.
"""

import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch  # isort: split

# The runtime itself, after torch, whose libraries it needs. Its wrapper imports the whole export stack.
from executorch.extension.pybindings import _C as runtime

from ane_llama.errors import AneLlamaError
from ane_llama.pte.signature import Signature

# Magic, flatbuffer size, offset and size of the segments that hold the weights.
_HEADER = struct.Struct("<4x4s8xQQQ")
_BLANK_CHECKSUM = "crc32:--------"


@dataclass(frozen=True)
class Contents:
    signature: Signature
    tokenizer: bytes | None
    ngram_table: bytes | None

    def constant_methods(self) -> dict[str, Any]:
        blobs = {"ane_llama_tokenizer": self.tokenizer, "ane_llama_drafter": self.ngram_table}
        return {"ane_llama_signature": self.signature.to_json(), "ane_llama_checksum": _BLANK_CHECKSUM} | {
            name: torch.frombuffer(bytearray(blob), dtype=torch.uint8) for name, blob in blobs.items() if blob
        }


def _checksum(file: IO[bytes]) -> str:
    file.seek(0)
    file.seek(_HEADER.unpack(file.read(_HEADER.size))[2])
    crc = 0
    while block := file.read(1 << 22):
        crc = zlib.crc32(block, crc)
    return f"crc32:{crc:08x}"


def write_checksum(path: Path) -> None:
    """Fill in the checksum of a newly written file. A flipped weight would otherwise load and run."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        start = data.find(_BLANK_CHECKSUM.encode())
        data[start : start + len(_BLANK_CHECKSUM)] = _checksum(file).encode()
        data.flush()
        os.fsync(file.fileno())


def _damaged(path: Path, how: str) -> AneLlamaError:
    return AneLlamaError(f"{path} is damaged: {how}. Copy it again, or export it again.")


def open_program(path: Path) -> Any:
    if not path.is_file():
        raise AneLlamaError(f"{path} is not a file. Give the path of a .pte that `ane-llama export` wrote.")
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or header[4:6] != b"ET":
        raise AneLlamaError(
            f"{path} is not an ExecuTorch .pte. It may be empty, a web page, a Git LFS pointer or a "
            "checkpoint. Download it again, or make one with `ane-llama export`."
        )
    _, _, segments, size = _HEADER.unpack(header)
    if header[8:16] == b"eh00\x20\0\0\0" and path.stat().st_size < segments + size:
        raise _damaged(path, f"it is cut off at {path.stat().st_size:,} of {segments + size:,} bytes")
    try:
        return runtime._load_program(str(path))
    except RuntimeError as error:
        raise _damaged(path, "ExecuTorch cannot read its program") from error


def has_backend(name: str) -> bool:
    return name in runtime._get_registered_backend_names()


def _read(path: Path) -> Contents | None:
    program = open_program(path)
    try:
        names = {program.get_method_name(i) for i in range(program.num_methods())}
        if "ane_llama_signature" not in names:
            return None

        def constant(name: str) -> Any:
            return program.load_method(name).call([])[0] if name in names else None

        signature = Signature.from_json(constant("ane_llama_signature"))
        with path.open("rb") as file:
            if _checksum(file) != constant("ane_llama_checksum"):
                raise _damaged(path, "its weights do not match their checksum")
        blobs = (constant("ane_llama_tokenizer"), constant("ane_llama_drafter"))
    except AneLlamaError as error:
        raise error if str(path) in str(error) else AneLlamaError(f"{path}: {error}") from None
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, "its signature cannot be read") from error
    return Contents(signature, *(None if blob is None else blob.numpy().tobytes() for blob in blobs))


def find_signature(path: Path) -> Signature | None:
    contents = _read(path)
    return contents.signature if contents else None


def read_contents(path: Path) -> Contents:
    if contents := _read(path):
        return contents
    raise AneLlamaError(
        f"{path} has no ane-llama signature, so its inputs are unknown: another exporter wrote it. "
        "Export the checkpoint with `ane-llama export`. `ane-llama inspect` reads any Core ML .pte."
    )
