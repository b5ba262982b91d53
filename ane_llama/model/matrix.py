"""One linear's weights, float or quantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.products import linear

DTYPES = {"fp16": torch.float16, "fp32": torch.float32, "int32": torch.int32}
_CACHED_VALUES = 2**20  # a block of this many stays in the CPU's cache


def _rows(tensor: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[rows]


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in]: floats, or int8 codes when there are scales
    bias: Tensor | None = None
    scales: Tensor | None = None  # [out, groups]; one group is per channel
    bits: int | None = None
    zeros: Tensor | None = None  # like the scales: the code that stands for 0, where that is not 0
    table: Tensor | None = None  # what each code stands for, lowest first, where not for itself
    rotation: InputRotation | None = None  # that its inputs go through first

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        return Matrix(
            self.values[rows],
            _rows(self.bias, rows),
            _rows(self.scales, rows),
            self.bits,
            _rows(self.zeros, rows),
            self.table,
            self.rotation,
        )

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices can be stacked when theirs are equal."""
        return self.bits, self.zeros is None, None if self.table is None else self.table.tolist()

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale, unless they are a whole row."""
        groups = 1 if self.scales is None else self.scales.shape[1]
        return self.values.shape[1] // groups if groups > 1 else None

    def columns(self, columns: slice) -> "Matrix":
        """The matrix for a run of the inputs. The run that starts at 0 keeps the bias."""
        bias = None if columns.start else self.bias
        part = replace(self, values=self.values[:, columns].contiguous(), bias=bias)
        if self.rotation:
            part = replace(part, rotation=self.rotation.columns(columns))
        group_size = self.group_size
        if self.scales is None or group_size is None:
            return part
        groups = slice(columns.start // group_size, columns.stop // group_size)
        zeros = None if self.zeros is None else self.zeros[:, groups].contiguous()
        return replace(part, scales=self.scales[:, groups].contiguous(), zeros=zeros)

    def __call__(self, x: Tensor) -> Tensor:
        if self.rotation:
            x = self.rotation(x)
        plain_integers = self.zeros is None and self.table is None
        if self.scales is None or self.scales.shape[1] > 1 or not plain_integers:
            return linear(x, self.dense(), self.bias)
        # When sampling, widening is much of the work, so it is done a block at a time.
        rows = max(_CACHED_VALUES // self.values.shape[1], 1) if x.is_cpu else len(self)
        products = [linear(x, block.float()) for block in self.values.split(rows)]
        y = torch.cat(products, -1).mul_(self.scales.T)
        return y if self.bias is None else y.add_(self.bias)

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        if self.table is None:
            levels = self.values.float()
        else:
            places = self.values.int().add_(len(self.table) // 2)
            levels = self.table.index_select(0, places.flatten()).view(places.shape)
        groups = levels.unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1)

    def widened(self) -> "Matrix":
        return Matrix(self.dense(), self.bias, rotation=self.rotation)

    def stored_bytes(self, float_bits: int) -> int:
        scales = 0 if self.scales is None else self.scales.numel()
        codes = self.values.numel() + (0 if self.zeros is None else scales)
        return (codes * (self.bits or float_bits) + scales * float_bits) // 8

    def map_outputs(self, f: Callable[[Tensor], Tensor]) -> "Matrix":
        """The matrix that gives f(self(x)), for a linear f along the last axis."""
        return Matrix(f(self.dense().T).T.contiguous(), None if self.bias is None else f(self.bias))

    def map_inputs(self, f: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(f(self.dense()), self.bias)

    def times(self, factor: float) -> "Matrix":
        return Matrix(self.dense() * factor, None if self.bias is None else self.bias * factor)

    def after_gain(self, gain: Tensor | None) -> "Matrix":
        """The matrix that gives self(x * gain)."""
        return self if gain is None else self.map_inputs(lambda weight: weight * gain)


def _joined(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one format by their outputs."""
    if len(matrices) == 1:
        return matrices[0]
    bias = None
    if any(m.bias is not None for m in matrices):
        bias = torch.cat([torch.zeros(len(m)) if m.bias is None else m.bias for m in matrices])
    return replace(
        matrices[0],
        values=torch.cat([m.values for m in matrices]),
        bias=bias,
        scales=_joined([m.scales for m in matrices]),
        zeros=_joined([m.zeros for m in matrices]),
    )


def stacked_runs(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Neighbours of one format, joined."""
    return [stack(list(run)) for _, run in groupby(matrices, lambda matrix: matrix.format)]
