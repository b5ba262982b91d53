"""What the backends share: a lowered piece, as a module that the outer program can call."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram

Outputs = list[tuple[tuple[int, ...], torch.dtype]]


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

    ExecuTorch runs a delegate's original graph again in every pass, only to learn its output shapes.
    A stand-in with those shapes saves that time, and lets the piece's weights go.
    """
    return LoweredBackendModule(torch.export.export(_Shapes(outputs), tuple(inputs)), **lowered)
