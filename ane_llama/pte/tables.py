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
    arrays = {}
    for name, entry in fields.pop("arrays").items():
        dtype, shape = np.dtype(entry["dtype"]).newbyteorder("<"), entry["shape"]
        values = np.frombuffer(data, dtype, math.prod(shape), arrays_start + entry["offset"])
        arrays[name] = values.reshape(shape)
    return fields, arrays
