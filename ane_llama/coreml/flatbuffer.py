"""Read FlatBuffers tables in place.

ExecuTorch's own deserializer takes seconds to import and copies every weight.
"""

import struct
from dataclasses import dataclass


def region(data: memoryview, offset: int, size: int) -> memoryview:
    if offset < 0 or offset + size > len(data):
        raise ValueError("it ends too early")
    return data[offset : offset + size]


@dataclass(frozen=True)
class Table:
    """Fields are numbered in the schema's order. A union takes two numbers: its tag, then its table."""

    data: memoryview
    position: int

    @classmethod
    def root(cls, data: memoryview) -> "Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def integer(self, field: int, code: str) -> int:
        position = self._locate(field)
        return self._read(code, position) if position else 0

    def table(self, field: int) -> "Table":
        return Table(self.data, self._follow(self._locate(field)))

    def tables(self, field: int) -> list["Table"]:
        start, count = self._vector(field)
        return [Table(self.data, self._follow(start + 4 * index)) for index in range(count)]

    def integers(self, field: int) -> tuple[int, ...]:
        start, count = self._vector(field)
        return struct.unpack_from(f"<{count}i", self.data, start)

    def blob(self, field: int) -> memoryview:
        return region(self.data, *self._vector(field))

    def text(self, field: int) -> str:
        return str(self.blob(field), "utf-8", "replace")

    def _read(self, code: str, position: int) -> int:
        return struct.unpack_from("<" + code, self.data, position)[0]

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)

    def _locate(self, field: int) -> int:
        """The field's position, or 0 if it is left at its default."""
        vtable = self.position - self._read("i", self.position)
        entry = 4 + 2 * field
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return offset and self.position + offset

    def _vector(self, field: int) -> tuple[int, int]:
        if not (position := self._locate(field)):
            return 0, 0
        start = self._follow(position)
        return start + 4, self._read("I", start)
