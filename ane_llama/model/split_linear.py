"""Linears split by output, with quantized weights in the form that ExecuTorch's backends recognise."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor, nn

from ane_llama.config import Splitting
from ane_llama.model.weights import Matrix, stack


class Weight(nn.Module):
    """A matrix as the graph stores it: floats, or integers and scales."""

    values: Tensor
    scales: Tensor | None
    zero_points: Tensor | None

    def __init__(self, matrix: Matrix, dtype: torch.dtype):
        super().__init__()
        self.bits = matrix.bits
        self.register_buffer("values", matrix.values if matrix.bits else matrix.values.to(dtype))
        self.register_buffer("scales", None if matrix.scales is None else matrix.scales.to(dtype))
        self.register_buffer("zero_points", None)  # XNNPACK wants them spelled out, as zeros

    def forward(self) -> Tensor:
        if self.scales is None or self.bits is None:
            return self.values
        block, top = [1, self.values.shape[1] // self.scales.shape[1]], 2 ** (self.bits - 1)
        return torch.ops.torchao.dequantize_affine(
            self.values, block, self.scales, self.zero_points, torch.int8, -top, top - 1, self.scales.dtype
        )


class Linear(nn.Module):
    bias: Tensor | None

    def __init__(self, matrix: Matrix, dtype: torch.dtype):
        super().__init__()
        self.weight = Weight(matrix, dtype)
        self.register_buffer("bias", None if matrix.bias is None else matrix.bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight(), self.bias)


class SplitLinear(nn.Module):
    """The outputs of several matrices side by side. Neighbours of one format are fused, then split."""

    def __init__(self, matrices: Sequence[Matrix], splitting: Splitting, dtype: torch.dtype):
        super().__init__()
        self.parts = nn.ModuleList()
        for _, run in groupby(matrices, lambda matrix: matrix.bits):
            fused = stack(list(run))
            for start, end in pairwise(splitting.edges(len(fused))):
                self.parts.append(Linear(fused[start:end], dtype))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
