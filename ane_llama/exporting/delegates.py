"""What the backends share: a lowered piece, as a module that the outer program can call."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, nn
from torch.export import ExportedProgram


class _Shapes(nn.Module):
    def __init__(self, outputs: Sequence[Tensor]):
        super().__init__()
        self.outputs = [(tuple(output.shape), output.dtype) for output in outputs]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(shape, dtype=dtype) for shape, dtype in self.outputs)


def delegate(traced: ExportedProgram, inputs: Sequence[Tensor], **lowered: Any) -> nn.Module:
    """Wrap a backend's bytes.

    ExecuTorch runs a delegate's original graph again in every pass, only to learn its output shapes.
    A stand-in with those shapes saves that time, and lets the piece's weights go.
    """
    outputs = [node.meta["val"] for node in traced.graph.output_node().args[0]]
    return LoweredBackendModule(torch.export.export(_Shapes(outputs), tuple(inputs)), **lowered)
