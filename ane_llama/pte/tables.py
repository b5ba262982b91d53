"""Plain tables: JSON, and arrays that a runner reads where they lie in the file.

docs/runner-contract.md specifies the layout.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAGIC = b"ANETABLE"
_HEADER = struct.Struct("<8sQ")  # the magic, and the size of the JSON
_ALIGNMENT = 16


def pack_tables(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    listed, data = {}, bytearray()
    for name, array in arrays.items():
        listed[name] = {"dtype": array.dtype.name, "shape": array.shape, "offset": len(data)}
        data += array.astype(array.dtype.newbyteorder("<")).tobytes()
        data += bytes(-len(data) % _ALIGNMENT)
    index = json.dumps({**fields, "arrays": listed}, separators=(",", ":")).encode()
    index += b" " * (-len(index) % _ALIGNMENT)
    return _HEADER.pack(_MAGIC, len(index)) + index + data


def is_tables(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def unpack_tables(data: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays_start = _HEADER.size + _HEADER.unpack_from(data)[1]
    fields = json.loads(data[_HEADER.size : arrays_start])
    arrays = read_arrays(memoryview(data)[arrays_start:], fields.pop("arrays"))
    return fields, arrays


def read_arrays(data: memoryview, entries: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Views of little-endian data, each by its entry's `dtype`, `shape` and `offset`."""
    arrays = {}
    for name, entry in entries.items():
        dtype, shape = np.dtype(entry["dtype"]).newbyteorder("<"), entry["shape"]
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), entry["offset"]).reshape(shape)
    return arrays
