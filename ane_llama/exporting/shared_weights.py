"""Two Core ML models over one copy of their weights in the file.

Core ML's own way is a model with several functions, which ExecuTorch's macOS wheel cannot load.
These stay two ordinary models. An archive's index comes last, so one run of bytes holds both:

    weights | the wide model's other files, its index | the narrow model's, its index

The narrow model's segment is all of it, and the wide one's ends after the first index.
"""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coremltools.proto import Model_pb2

from ane_llama.coreml.archive import index_of, list_files
from ane_llama.coreml.mil import BLOB_HEADER, MODEL_FILE, MODEL_FOLDER
from ane_llama.coreml.program import delegate_segments
from ane_llama.model.interface import BODY, PREFILL
from ane_llama.pte.container import map_file
from ane_llama.pte.flatbuffer import Table, segment, segment_entry

_WEIGHTS = f"{MODEL_FOLDER}/weights/weight.bin"
_LINE = 64  # in a weight file, the size of each header and the alignment of all
_COUNT = struct.Struct("<I")  # starts a weight file
# Stands for the wide model until the file is written. ExecuTorch would merge equal ones.
_PLACEHOLDER = struct.Struct("<Q32s")  # its size, and the hash of its graph


def joined(narrow: bytes, wide: bytes) -> tuple[bytes, bytes]:
    """From two archives, the one that holds both, and a placeholder for `point_into_body`."""
    narrow_files, wide_files = list_files(memoryview(narrow)), list_files(memoryview(wide))
    model = Model_pb2.Model.FromString(bytes(wide_files[MODEL_FILE]))
    weights = _WeightFile(narrow_files.pop(_WEIGHTS))
    wide_weights = wide_files.pop(_WEIGHTS)
    for reference in _blob_references(model):
        reference.offset = weights.offset_of(*_blob_at(wide_weights, reference.offset))
    wide_files[MODEL_FILE] = memoryview(model.SerializeToString())

    parts = weights.parts()
    weights_region = (0, sum(map(len, parts)))
    ends = []
    for files in (wide_files, narrow_files):
        regions = {_WEIGHTS: weights_region}
        for name, data in files.items():
            regions[name] = (sum(map(len, parts)), len(data))
            parts.append(data)
        parts.append(index_of(regions))
        ends.append(sum(map(len, parts)))
    graph_hash = hashlib.sha256(wide_files["metadata.json"]).digest()
    return b"".join(parts), _PLACEHOLDER.pack(ends[0], graph_hash)


def point_into_body(path: Path) -> None:
    """Make each segment of `prefill` the start of its twin's in `body`."""
    root = Table.root(map_file(path))
    twins = zip(delegate_segments(root, BODY), delegate_segments(root, PREFILL), strict=True)
    with path.open("r+b") as file:
        for whole, start in twins:
            size, _ = _PLACEHOLDER.unpack(segment(root, start))
            offset = segment_entry(root, whole).integer(0, "Uint64")
            for field, value in enumerate((offset, size)):
                file.seek(segment_entry(root, start).place_of(field))
                file.write(struct.pack("<Q", value))


def _blob_references(model: Any) -> Iterator[Any]:
    (function,) = model.mlProgram.functions.values()
    for op in function.block_specializations[function.opset].operations:
        bound = (binding.value for argument in op.inputs.values() for binding in argument.arguments)
        for value in (*op.attributes.values(), *bound):
            if value.HasField("blobFileValue"):
                yield value.blobFileValue


def _blob_at(file: memoryview, offset: int) -> tuple[memoryview, memoryview]:
    """Its header and its values."""
    _, _, size, start = BLOB_HEADER.unpack_from(file, offset)
    return file[offset : offset + _LINE], file[start : start + size]


class _WeightFile:
    """Core ML's weight file: a header, and then blobs that each have one. It can be added to."""

    def __init__(self, file: memoryview):
        self._file, self._size = file, len(file)
        (self._count,) = _COUNT.unpack_from(file)
        self._added: list[bytes] = []
        self._offsets: dict[bytes, int] = {}
        offset = _LINE
        for _ in range(self._count):
            header, values = _blob_at(file, offset)
            self._offsets[self._key(header, values)] = offset
            offset += _LINE + len(values) + -len(values) % _LINE

    @staticmethod
    def _key(header: memoryview, values: memoryview) -> bytes:
        """All of a blob but its place."""
        _, dtype, _, _ = BLOB_HEADER.unpack_from(header)
        return b"%d" % dtype + header[BLOB_HEADER.size :] + hashlib.sha256(values).digest()

    def offset_of(self, header: memoryview, values: memoryview) -> int:
        """Of an equal blob. Only the constants that have a row for each token are new."""
        key = self._key(header, values)
        if key not in self._offsets:
            padding = bytes(-self._size % _LINE)
            offset = self._offsets[key] = self._size + len(padding)
            mark, dtype, size, _ = BLOB_HEADER.unpack_from(header)
            moved = BLOB_HEADER.pack(mark, dtype, size, offset + _LINE) + header[BLOB_HEADER.size :]
            self._added.append(padding + moved + values)
            self._size += len(self._added[-1])
        return self._offsets[key]

    def parts(self) -> list[bytes | memoryview]:
        return [
            _COUNT.pack(self._count + len(self._added)),
            self._file[_COUNT.size :],
            *self._added,
        ]
