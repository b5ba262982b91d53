"""What a .pte carries besides its network: signature, tokenizer, chat format, table and checksum.

Each is a constant method. We read them ourselves, so that ExecuTorch, which trusts its input, sees
only a checked file.
"""

import mmap
import os
import re
import struct
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes, reading
from ane_llama.model.table import PackedTable
from ane_llama.pte.flatbuffer import DAMAGE, Table, region, segment
from ane_llama.pte.signature import Signature

# Magic, flatbuffer size, offset and size of the segments that hold the weights.
_HEADER = struct.Struct("<4x4s8xQQQ")
# The first covers only the segments, and is all that the oldest files have.
_SEGMENTS_CRC, _FILE_CRC, _BLANK = "crc32:", "file-crc32:", "--------"
_SIGNATURE, _FILE_CHECKSUM = "ane_llama_signature", "ane_llama_file_checksum"
_SEGMENTS_CHECKSUM = "ane_llama_checksum"
_BLOBS = ("ane_llama_tokenizer", "ane_llama_drafter", "ane_llama_chat", "ane_llama_digest")
_TENSOR = 5  # a union tag


@dataclass(frozen=True)
class Contents:
    signature: Signature
    tokenizer: bytes | None
    ngram_table: bytes | None
    chat: bytes | None = None
    digest: bytes | None = None  # of the tokenizer
    checksum: str = field(default="", compare=False)  # of the file that it was read from

    def constant_methods(self) -> dict[str, Any]:
        methods: dict[str, Any] = {
            _SIGNATURE: self.signature.to_json(),
            _FILE_CHECKSUM: _FILE_CRC + _BLANK,
        }
        blobs = (self.tokenizer, self.ngram_table, self.chat, self.digest)
        for name, blob in zip(_BLOBS, blobs, strict=True):
            if blob:
                methods[name] = torch.frombuffer(bytearray(blob), dtype=torch.uint8)
        return methods


def _crc(path: Path, *spans: tuple[int, int]) -> bytes:
    """Read and not mapped, so that the weights do not count as our memory."""
    crc = 0
    with reading(path) as file:
        for start, end in spans:
            file.seek(start)
            while block := file.read(min(end - file.tell(), 1 << 22)):
                crc = zlib.crc32(block, crc)
    return b"%08x" % crc


def write_checksum(path: Path) -> None:
    """Fill it in, in a newly written file. A flipped bit would otherwise load and run."""
    with path.open("r+b", buffering=0) as file:
        _, _, segments_start, _ = _HEADER.unpack(read_bytes(path, _HEADER.size))
        program = file.read(segments_start)
        digits = program.index((_FILE_CRC + _BLANK).encode()) + len(_FILE_CRC)
        checksum = _crc(path, (0, digits), (digits + len(_BLANK), path.stat().st_size))
        os.pwrite(file.fileno(), checksum, digits)


def _damaged(path: Path, how: str) -> AneLlamaError:
    return AneLlamaError(f"{path} is damaged: {how}. Copy it again, or export it again.")


def map_file(path: Path) -> memoryview:
    if path.exists() and not path.is_file():
        raise AneLlamaError(
            f"{path} is not a file. Give the path of a .pte that `ane-llama export` wrote."
        )
    with reading(path) as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or header[4:6] != b"ET":
            raise AneLlamaError(
                f"{path} is not a .pte: it is not an ExecuTorch program. It may be empty, a web "
                "page, a Git LFS pointer or a checkpoint. Download it again, or make one with "
                "`ane-llama export`."
            )
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    _, _, base, size = _HEADER.unpack(header)
    if header[8:16] == b"eh00\x20\0\0\0" and len(data) < base + size:
        raise _damaged(path, f"it is cut off at {len(data):,} of {base + size:,} bytes")
    return data


def _constants(root: Table) -> dict[str, bytes]:
    """The values of our methods. Field numbers follow ExecuTorch's schema, program.fbs."""
    constants, plans = {}, root.tables(1)
    if not plans:
        raise ValueError("it has no method")
    for plan in (plan for plan in plans if plan.text(0).startswith("ane_llama_")):
        value = plan.tables(2)[plan.integers(4)[0]]
        if value.integer(0, "Uint8") == _TENSOR:
            tensor, stored = value.table(1), root.table(5)
            offset = stored.integers(1, "Q")[tensor.integer(5, "Uint32")]
            data = region(segment(root, stored.integer(0, "Uint32")), offset, tensor.integers(2)[0])
        else:
            data = value.table(1).blob(0)
        constants[plan.text(0)] = bytes(data)
    return constants


def _intact(path: Path, data: memoryview, constants: dict[str, bytes]) -> bool:
    """The newer checksum's method and its text each mark a file that has one: no flip hides it."""
    base = min(_HEADER.unpack_from(data)[2], len(data))
    match = re.search(_FILE_CRC.encode(), data[:base])
    if match:
        start, end = match.end(), match.end() + len(_BLANK)
        return data[start:end] == _crc(path, (0, start), (end, len(data)))
    if _FILE_CHECKSUM in constants or not constants:
        return not constants  # another exporter's file has nothing to check
    expected = _SEGMENTS_CRC.encode() + _crc(path, (base, len(data)))
    return constants.get(_SEGMENTS_CHECKSUM) == expected


def find_contents(path: Path) -> Contents | None:
    """None for another exporter's file."""
    data = map_file(path)
    try:
        constants = _constants(Table.root(data))
        # The version comes first: a later format may have other checksums.
        text = constants.get(_SIGNATURE)
        signature = None if text is None else Signature.from_json(text.decode())
    except AneLlamaError as error:
        raise AneLlamaError(f"{path}: {error}") from None
    except DAMAGE as error:
        raise _damaged(path, "its signature cannot be read") from error
    if not _intact(path, data, constants):
        also = "" if signature else ", and has no ane-llama signature"
        raise _damaged(path, f"it does not match its checksum{also}")
    if signature is None:
        return None
    tokenizer, ngram_table, chat, digest = map(constants.get, _BLOBS)
    checksum = constants.get(_FILE_CHECKSUM) or constants[_SEGMENTS_CHECKSUM]
    signature = _with_table(signature, path)
    return Contents(signature, tokenizer, ngram_table, chat, digest, checksum.decode())


def _with_table(signature: Signature, path: Path) -> Signature:
    form = signature.table_format
    if form is None:
        return signature
    if not form.is_valid or form.total_bytes(signature.vocab_size) > path.stat().st_size:
        raise _damaged(path, "its per-layer embeddings do not fit it")
    return replace(signature, table=PackedTable(path, form, signature.vocab_size))


def read_contents(path: Path) -> Contents:
    contents = find_contents(path)
    if contents:
        return contents
    raise AneLlamaError(
        f"{path} has no ane-llama signature, so its inputs are unknown: another exporter wrote it. "
        "Export the checkpoint with `ane-llama export`. `ane-llama inspect` reads any Core ML .pte."
    )
