"""A .pte's FlatBuffers tables, read in place by field number.

ExecuTorch's generated readers import its whole export stack, and its deserializer copies every
weight.
"""

import struct
from typing import Literal

import flatbuffers
from flatbuffers import number_types

# What reading a damaged file can raise.
DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
)


def region(data: memoryview, offset: int, size: int) -> memoryview:
    if offset < 0 or offset + size > len(data):
        raise ValueError("it ends too early")
    return data[offset : offset + size]


class Table(flatbuffers.table.Table):
    """Fields are numbered in the schema's order. A union takes two: its tag, then its table."""

    @classmethod
    def root(cls, data: memoryview) -> "Table":
        return cls(data, cls(data, 0).Indirect(0))

    def integer(self, field: int, kind: str) -> int:
        return self.GetSlot(4 + 2 * field, 0, getattr(number_types, f"{kind}Flags"))

    def place_of(self, field: int) -> int:
        """Where in the file a field's value lies."""
        offset = self.Offset(4 + 2 * field)
        if not offset:
            raise ValueError("a field with its default value is not stored")
        return self.Pos + offset

    def table(self, field: int) -> "Table":
        return Table(self.Bytes, self.Indirect(self.Pos + self.Offset(4 + 2 * field)))

    def tables(self, field: int) -> list["Table"]:
        start = self._vector(field)[0]
        return [
            Table(self.Bytes, start + 4 * index + jump)
            for index, jump in enumerate(self.integers(field, "I"))
        ]

    def integers(self, field: int, code: Literal["i", "I", "Q"] = "i") -> tuple[int, ...]:
        start, count = self._vector(field)
        return tuple(region(self.Bytes, start, struct.calcsize(code) * count).cast(code))

    def blob(self, field: int) -> memoryview:
        return region(self.Bytes, *self._vector(field))

    def text(self, field: int) -> str:
        return str(self.blob(field), "utf-8", "replace")

    def _vector(self, field: int) -> tuple[int, int]:
        offset = self.Offset(4 + 2 * field)
        return (self.Vector(offset), self.VectorLen(offset)) if offset else (0, 0)


def segment_entry(root: Table, index: int) -> Table:
    """Its offset and its size."""
    return root.tables(4)[index]


def segment(root: Table, index: int) -> memoryview:
    (base,) = struct.unpack_from("<Q", root.Bytes, 24)  # in the extended header
    entry = segment_entry(root, index)
    return region(root.Bytes, base + entry.integer(0, "Uint64"), entry.integer(1, "Uint64"))
