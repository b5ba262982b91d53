"""A model's weights in the form that the network uses, float or quantized.

Two constants are moved into the weights so that the graph has no op for them: the norms scale rows
to unit length and their gains carry sqrt(dim), and Q carries attention's 1 / sqrt(head_dim).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ane_llama.checkpoints import LINEARS, Checkpoint
from ane_llama.config import ModelConfig

DTYPES = {"fp16": torch.float16, "fp32": torch.float32, "int32": torch.int32}
BLOCK_ROWS = 2048  # the head and the embedding are the largest matrices, and are widened in blocks


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in]: floats, or int8 codes when there are scales
    bias: Tensor | None = None
    scales: Tensor | None = None  # [out, groups]; one group is per channel
    bits: int | None = None
    zeros: Tensor | None = None  # like the scales: the code that stands for 0, where that is not 0
    table: Tensor | None = (
        None  # what each code stands for, lowest first, where that is not the code itself
    )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Matrix":
        bias, scales, zeros = (
            None if t is None else t[rows] for t in (self.bias, self.scales, self.zeros)
        )
        return Matrix(self.values[rows], bias, scales, self.bits, zeros, self.table)

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices can be stacked when theirs are equal."""
        return self.bits, self.zeros is None, None if self.table is None else self.table.tolist()

    def columns(self, columns: slice) -> "Matrix":
        """The matrix for a run of the inputs. The run that starts at 0 keeps the bias."""
        part = replace(
            self,
            values=self.values[:, columns].contiguous(),
            bias=None if columns.start else self.bias,
        )
        if self.scales is None or self.scales.shape[1] == 1:
            return part
        size = self.values.shape[1] // self.scales.shape[1]
        groups = slice(columns.start // size, columns.stop // size)
        scales, zeros = (
            None if t is None else t[:, groups].contiguous() for t in (self.scales, self.zeros)
        )
        return replace(part, scales=scales, zeros=zeros)

    def __call__(self, x: Tensor) -> Tensor:
        if (
            self.scales is None
            or self.scales.shape[1] > 1
            or self.zeros is not None
            or self.table is not None
        ):
            return linear(x, self.dense(), self.bias)
        # When sampling, widening is much of the work: do it in blocks that stay in the CPU's cache.
        blocks = self.values.split(max(2**20 // self.values.shape[1], 1) if x.is_cpu else len(self))
        y = torch.cat([linear(x, block.float()) for block in blocks], -1).mul_(self.scales.T)
        return y if self.bias is None else y.add_(self.bias)

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        levels = (
            self.values.float()
            if self.table is None
            else self.table[self.values.int() + len(self.table) // 2]
        )
        groups = levels.unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1)

    def widened(self) -> "Matrix":
        return Matrix(self.dense(), self.bias)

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


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one format by their outputs."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    bias = None
    if any(m.bias is not None for m in matrices):
        bias = torch.cat([torch.zeros(len(m)) if m.bias is None else m.bias for m in matrices])
    stacked = (name for name in ("values", "scales", "zeros") if getattr(first, name) is not None)
    joined: dict[str, Any] = {
        name: torch.cat([getattr(m, name) for m in matrices]) for name in stacked
    }
    return replace(first, bias=bias, **joined)


def stacked_runs(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Neighbours of one format, joined."""
    return [stack(list(run)) for _, run in groupby(matrices, lambda matrix: matrix.format)]


@dataclass(frozen=True)
class Layer:
    q: Matrix
    k: Matrix
    v: Matrix
    o: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    attention_gain: Tensor | None  # None once folded into the linears
    ffn_gain: Tensor | None
    qk_gain: Tensor | None  # [n_heads + n_kv_heads, 1, head_dim], in models that norm each head
    rope: bool = True

    def map(self, f: Callable[[str, Matrix], Matrix]) -> "Layer":
        linears: dict[str, Any] = {name: f(name, getattr(self, name)) for name in LINEARS}
        return replace(self, **linears)

    def folded(self) -> "Layer":
        attention, ffn = self.attention_gain, self.ffn_gain
        gains = {"q": attention, "k": attention, "v": attention, "gate": ffn, "up": ffn}
        layer = self.map(lambda name, matrix: _fold(matrix, gains.get(name)))
        return replace(layer, attention_gain=None, ffn_gain=None)


@dataclass(frozen=True)
class Head:
    blocks: tuple[Matrix, ...]  # runs of vocabulary rows, which may differ in bits
    gain: Tensor | None
    whitening: Matrix | None = None  # square, between the norm and the blocks

    def folded(self) -> "Head":
        return Head(tuple(_fold(block, self.gain) for block in self.blocks), None)


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    embedding: Matrix
    layers: Sequence[Layer]
    head: Head
    residual_scale: float = 1.0  # the residual stream is this multiple of the checkpoint's

    def resident(self) -> "Weights":
        """All in memory and in floats, for the eager engine. Export never calls this."""

        def floats(matrix: Matrix) -> Matrix:
            return matrix.widened() if matrix.bits else matrix

        layers = tuple(layer.map(lambda _, matrix: floats(matrix)) for layer in self.layers)
        whitening = self.head.whitening and floats(self.head.whitening)
        head = Head(tuple(map(floats, self.head.blocks)), self.head.gain, whitening)
        return replace(self, embedding=floats(self.embedding), layers=layers, head=head)


@dataclass(frozen=True)
class LayersOnDisk(Sequence[Layer]):
    """Each is read when it is asked for, so that one at a time is in memory."""

    length: int
    read: Callable[[int], Layer]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.read(range(self.length)[index])


def _fold(matrix: Matrix, gain: Tensor | None) -> Matrix:
    return matrix if gain is None else matrix.map_inputs(lambda w: w * gain)


def _gain(checkpoint: Checkpoint, name: str) -> Tensor:
    weight = checkpoint.read(name).float()
    return weight * len(weight) ** 0.5


def read_layer(checkpoint: Checkpoint, index: int) -> Layer:
    config, prefix = checkpoint.config, f"layers.{index}."
    linears = {}
    for name in LINEARS:
        bias = f"{prefix}{name}.bias"
        linears[name] = Matrix(
            checkpoint.read(prefix + name).float(),
            checkpoint.read(bias).float() if checkpoint.has(bias) else None,
        )
    scale, qk_gain = config.head_dim**-0.5, None
    if checkpoint.has(prefix + "q_norm"):
        q = (_gain(checkpoint, prefix + "q_norm") * scale).expand(config.n_heads, 1, -1)
        k = _gain(checkpoint, prefix + "k_norm").expand(config.n_kv_heads, 1, -1)
        qk_gain = torch.cat([q, k])
    else:
        linears["q"] = linears["q"].times(scale)
    return Layer(
        **linears,
        attention_gain=_gain(checkpoint, prefix + "attention_norm"),
        ffn_gain=_gain(checkpoint, prefix + "ffn_norm"),
        qk_gain=qk_gain,
        rope=index not in config.layers_without_rope,
    )


def read_head(checkpoint: Checkpoint) -> Head:
    blocks = checkpoint.read("head").split(BLOCK_ROWS)
    return Head(tuple(Matrix(block) for block in blocks), _gain(checkpoint, "norm"))


def read_weights(checkpoint: Checkpoint) -> Weights:
    layers = LayersOnDisk(checkpoint.config.n_layers, partial(read_layer, checkpoint))
    return Weights(
        checkpoint.config, Matrix(checkpoint.read("embedding")), layers, read_head(checkpoint)
    )
