"""A .pte's FlatBuffers tables, read in place by field number.

ExecuTorch's generated readers import its whole export stack, and its deserializer copies every weight.
"""

import flatbuffers
from flatbuffers import number_types


def region(data: memoryview, offset: int, size: int) -> memoryview:
    if offset < 0 or offset + size > len(data):
        raise ValueError("it ends too early")
    return data[offset : offset + size]


class Table(flatbuffers.table.Table):
    """Fields are numbered in the schema's order. A union takes two numbers: its tag, then its table."""

    @classmethod
    def root(cls, data: memoryview) -> "Table":
        return cls(data, cls(data, 0).Indirect(0))

    def integer(self, field: int, kind: str) -> int:
        return self.GetSlot(4 + 2 * field, 0, getattr(number_types, f"{kind}Flags"))

    def table(self, field: int) -> "Table":
        return Table(self.Bytes, self.Indirect(self.Pos + self.Offset(4 + 2 * field)))

    def tables(self, field: int) -> list["Table"]:
        start, count = self._vector(field)
        return [Table(self.Bytes, self.Indirect(start + 4 * index)) for index in range(count)]

    def integers(self, field: int) -> tuple[int, ...]:
        start, count = self._vector(field)
        return tuple(region(self.Bytes, start, 4 * count).cast("i"))

    def blob(self, field: int) -> memoryview:
        return region(self.Bytes, *self._vector(field))

    def text(self, field: int) -> str:
        return str(self.blob(field), "utf-8", "replace")

    def _vector(self, field: int) -> tuple[int, int]:
        offset = self.Offset(4 + 2 * field)
        return (self.Vector(offset), self.VectorLen(offset)) if offset else (0, 0)
