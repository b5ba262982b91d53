"""What the backends share: their job, and a lowered piece that the outer program can call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram

from ane_llama.exporting.options import Target
from ane_llama.model.builder import Builder
from ane_llama.model.interface import TensorSpec
from ane_llama.model.matrix import DTYPES, Matrix
from ane_llama.model.weights import Layer, Weights

Outputs = list[tuple[tuple[int, ...], torch.dtype]]


class Lowering(ABC):
    """One file's pieces, for one backend."""

    builder_type: ClassVar[type[Builder]] = Builder

    def __init__(self, weights: Weights, target: Target):
        self.target = target
        self.builder = self.builder_type(
            weights.config,
            target.lengths.seq_length,
            target.lengths.cache_size,
            target.dtype,
            weights.residual_scale,
            target.splitting,
        )

    @abstractmethod
    def embedding(self, table: Matrix) -> nn.Module: ...

    @abstractmethod
    def divide(self, layers: Sequence[Layer]) -> list[range]:
        """The layers of each piece."""

    def divide_head(self, blocks: Sequence[Matrix]) -> list[range]:
        """The blocks of each of the head's pieces."""
        return [range(len(blocks))]

    @abstractmethod
    def lower(self, piece: nn.Module, inputs: Sequence[TensorSpec]) -> nn.Module:
        """The piece may give up its weights."""


def examples(specs: Sequence[TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(torch.zeros(spec.shape, dtype=DTYPES[spec.dtype]) for spec in specs)


class _Shapes(nn.Module):
    def __init__(self, outputs: Outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(shape, dtype=dtype) for shape, dtype in self.outputs)


def output_shapes(traced: ExportedProgram) -> Outputs:
    values = [node.meta["val"] for node in traced.graph.output_node().args[0]]
    return [(tuple(value.shape), value.dtype) for value in values]


def delegate(outputs: Outputs, inputs: Sequence[Tensor], **lowered: Any) -> nn.Module:
    """Wrap a backend's bytes.

    ExecuTorch runs a delegate's original graph again in every pass, only to learn its output
    shapes. A stand-in with those shapes saves that time, and lets the piece's weights go.
    """
    return LoweredBackendModule(torch.export.export(_Shapes(outputs), tuple(inputs)), **lowered)
