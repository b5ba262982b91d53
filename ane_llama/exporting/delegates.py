"""What the backends share: their job, and a lowered piece that the outer program can call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram

from ane_llama.exporting.options import Target
from ane_llama.model.builder import Builder
from ane_llama.model.interface import Method, TensorSpec
from ane_llama.model.matrix import DTYPES, Matrix
from ane_llama.model.static import Part
from ane_llama.model.weights import Layer, Weights


@dataclass(frozen=True)
class Blob:
    """A piece in a backend's own form."""

    backend_id: str
    data: bytes
    compile_specs: list[Any] = field(default_factory=list)
    named_data: Any = None


class Lowering(ABC):
    """One file's pieces, for one backend."""

    builder_type: ClassVar[type[Builder]] = Builder

    def __init__(self, weights: Weights, target: Target):
        self.target, self.config = target, weights.config
        self._residual_scale = weights.residual_scale

    def builder(self, rows: int) -> Builder:
        target = self.target
        slots = target.lengths.cache_size
        return self.builder_type(
            self.config, rows, slots, target.dtype, self._residual_scale, target.splitting
        )

    def host_embedding(self, table: Matrix) -> nn.Module | None:
        """The lookup in ExecuTorch's own ops, for any number of rows, if the backend has none."""
        return None

    @abstractmethod
    def divide(self, layers: Sequence[Layer]) -> list[range]:
        """The layers of each piece."""

    def divide_head(self, blocks: Sequence[Matrix]) -> list[range]:
        """The blocks of each of the head's pieces."""
        return [range(len(blocks))]

    @abstractmethod
    def lower(self, part: Part) -> Blob:
        """The part may give up its weights."""

    def shared(self, narrow: Blob, wide: Blob) -> tuple[Blob, Blob]:
        """One piece in two shapes, such that the file holds the weights once.

        ExecuTorch sees to that for named data, whose name is its hash.
        """
        return narrow, wide

    def finish(self, path: Path) -> None:  # noqa: B027  (most backends have nothing to add)
        """Complete the program that ExecuTorch wrote."""


def examples(specs: Sequence[TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(torch.zeros(spec.shape, dtype=DTYPES[spec.dtype]) for spec in specs)


def traced(part: Part) -> ExportedProgram:
    program = torch.export.export(part, examples(part.method.inputs))
    shapes = [tuple(node.meta["val"].shape) for node in program.graph.output_node().args[0]]
    if shapes != [spec.shape for spec in part.method.outputs]:
        raise ValueError(f"a piece gives {shapes}, and declares {part.method.outputs}")
    return program


class _Shapes(nn.Module):
    def __init__(self, outputs: Sequence[TensorSpec]):
        super().__init__()
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(spec.shape, dtype=DTYPES[spec.dtype]) for spec in self.outputs)


def delegate(blob: Blob, method: Method) -> nn.Module:
    """Wrap a backend's bytes.

    ExecuTorch runs a delegate's original graph again in every pass, only to learn its output
    shapes. A stand-in with those shapes saves that time, and lets the piece's weights go.
    """
    stand_in = torch.export.export(_Shapes(method.outputs), examples(method.inputs))
    return LoweredBackendModule(
        stand_in, blob.backend_id, blob.data, blob.compile_specs, blob.named_data
    )
