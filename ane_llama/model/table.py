"""Per-layer embeddings: for each token, a row for each layer.

They can be larger than the rest of the model, so the host looks rows up, and nothing holds them
all. docs/runner-contract.md specifies the packed form.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.matrix import Matrix
from ane_llama.model.nibbles import from_nibbles, to_nibbles

ALL_LAYERS = slice(None)
_FLOATS = {16: torch.float16, 32: torch.float32}


class Table(Protocol):
    def look_up(self, tokens: Tensor, layers: slice = ALL_LAYERS) -> Tensor:
        """float32 [tokens, layers, width], for a flat list of ids."""


@dataclass(frozen=True)
class TableFormat:
    layers: int
    width: int
    bits: int  # 4 or 8 for integers, and 16 or 32 for floats
    groups: int = 0  # of a row of integers, each with an fp16 scale

    @property
    def is_valid(self) -> bool:
        if min(self.layers, self.width) < 1:
            return False
        if self.bits in _FLOATS:
            return not self.groups
        has_whole_bytes = self.bits == 8 or (self.bits == 4 and self.width % 2 == 0)
        return has_whole_bytes and self.groups > 0 and self.width % self.groups == 0

    @property
    def value_bytes(self) -> int:
        return self.width * self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.value_bytes + self.groups * torch.float16.itemsize

    def total_bytes(self, vocab_size: int) -> int:
        return vocab_size * self.layers * self.row_bytes

    def pack(self, rows: Matrix) -> bytes:
        if rows.scales is None:
            return rows.values.to(_FLOATS[self.bits]).numpy().tobytes()
        codes = to_nibbles(rows.values) if self.bits == 4 else rows.values.view(torch.uint8)
        return torch.cat([codes, rows.scales.half().view(torch.uint8)], 1).numpy().tobytes()

    def unpack(self, data: Tensor) -> Tensor:
        """From uint8 [..., row_bytes]."""
        if self.bits in _FLOATS:
            return data.view(_FLOATS[self.bits]).float()
        codes = data[..., : self.value_bytes]
        scales = data[..., self.value_bytes :].clone(memory_format=torch.contiguous_format)
        levels = from_nibbles(codes) if self.bits == 4 else codes.view(torch.int8)
        groups = levels.float().unflatten(-1, (self.groups, -1))
        return (groups * scales.view(torch.float16)[..., None]).flatten(-2)


class PackedTable:
    """At the end of a file, which is mapped: only the pages of the rows in use are ever read."""

    def __init__(self, path: Path, form: TableFormat, vocab_size: int):
        self._form = form
        start = path.stat().st_size - form.total_bytes(vocab_size)
        shape = (vocab_size, form.layers, form.row_bytes)
        self._data = np.memmap(path, np.uint8, "r", start, shape)

    def look_up(self, tokens: Tensor, layers: slice = ALL_LAYERS) -> Tensor:
        rows = np.ascontiguousarray(self._data[tokens.cpu().numpy(), layers])
        return self._form.unpack(torch.from_numpy(rows))
