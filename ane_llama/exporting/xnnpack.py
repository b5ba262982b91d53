"""Lower the network's pieces to XNNPACK delegates, for the CPU."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.ao.quantization.fx._decomposed
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor, nn
from torch.export import ExportedProgram
from torchao.quantization import quant_primitives as ao

from ane_llama.exporting.delegates import Blob, Lowering, traced
from ane_llama.exporting.options import Target
from ane_llama.exporting.xnnpack_graph import edge_program, for_any_rows
from ane_llama.model.activations import Activation
from ane_llama.model.builder import Builder
from ane_llama.model.linear import Constant, Linear
from ane_llama.model.matrix import Matrix
from ane_llama.model.static import Part
from ane_llama.model.weights import Layer, Weights


class _PerChannel(Constant):
    """ExecuTorch reads torchao's op as groups, whose kernels are slower and have bf16 scales."""

    def __init__(self, matrix: Matrix):
        super().__init__(matrix, torch.float32)
        self.top = 2 ** ((matrix.bits or 8) - 1)
        assert self.scales is not None and self.zero_points is not None
        self.scales, self.zero_points = self.scales.flatten(), self.zero_points.flatten()

    def forward(self) -> Tensor:
        return torch.ops.quantized_decomposed.dequantize_per_channel(
            self.values, self.scales, self.zero_points, 0, -self.top, self.top - 1, torch.int8
        )


class _IntegerLinear(Linear):
    """What XNNPACK reads as: quantize each token to 8 bits, and multiply in integers."""

    def __init__(self, matrix: Matrix):
        super().__init__(matrix, torch.float32)
        if matrix.scales is not None and matrix.scales.shape[1] == 1:
            self.weight = _PerChannel(matrix)

    def forward(self, x: Tensor) -> Tensor:
        block, int8 = (*[1] * (x.dim() - 1), x.shape[-1]), (torch.int8, -128, 127)
        scale, zero = ao.choose_qparams_affine(
            x, ao.MappingType.ASYMMETRIC, block, *int8, zero_point_dtype=torch.int8
        )
        codes = ao.quantize_affine(x, block, scale, zero, *int8)
        rounded = ao.dequantize_affine(codes, block, scale, zero, *int8, output_dtype=x.dtype)
        return super().forward(rounded)


class Lookup(nn.Module):
    """The embedding in ExecuTorch's portable ops, since XNNPACK has no gather."""

    values: Tensor
    scales: Tensor | None

    def __init__(self, table: Matrix):
        super().__init__()
        values = table.values
        self.dim = values.shape[1]
        self.packed = table.bits == 4 and values.shape[1] % 2 == 0
        if self.packed:  # a row's first half in the high bits, and its second in the low
            first, second = values.chunk(2, 1)
            values = first * 16 + (second + 8)
        self.register_buffer("values", values)
        self.register_buffer("scales", table.scales)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        ids = tokens[0].long()
        rows = self.values.index_select(0, ids).float()
        if self.packed:
            first = (rows / 16).floor()
            rows = torch.cat([first, rows - first * 16 - 8], 1)
        if self.scales is not None:
            groups = rows.view(-1, self.scales.shape[1], self.dim // self.scales.shape[1])
            rows = groups * self.scales.index_select(0, ids)[..., None]
        return (rows.view(1, -1, self.dim),)


class _PlainNorm(nn.Module):
    """The norm without its fp16 guard. XNNPACK has no reductions, so a linear takes the sum."""

    ones: Tensor
    floor: Tensor
    gain: Tensor | None

    def __init__(self, dim: int, eps: float, gain: Tensor | None):
        super().__init__()
        self.register_buffer("floor", torch.tensor([dim * eps]))
        self.register_buffer("ones", torch.ones(1, dim))
        self.register_buffer("gain", _own(gain))

    def forward(self, x: Tensor) -> Tensor:
        y = x * torch.rsqrt(nn.functional.linear(x * x, self.ones, self.floor))
        return y if self.gain is None else y * self.gain


def _own(tensor: Tensor | None) -> Tensor | None:
    """Of a slice, the backend would write the whole storage."""
    return None if tensor is None else tensor.clone()


class _Builder(Builder):
    def activation(self, name: str, scale: float = 1) -> Activation:
        """The CPU's own SiLU is accurate, and takes fewer ops."""
        is_plain_silu = name == "silu" and scale == 1
        return nn.functional.silu if is_plain_silu else super().activation(name, scale)

    def norm(self, shape: Sequence[int], eps: float, gain: Tensor | None) -> nn.Module:
        return _PlainNorm(shape[-1], eps, gain)

    def linear(self, matrix: Matrix) -> nn.Module:
        own = replace(matrix, values=matrix.values.clone(), bias=_own(matrix.bias))
        if matrix.scales is None:
            return Linear(own, self.torch_dtype)
        zeros = torch.zeros_like(matrix.scales, dtype=torch.int8)  # the backend insists on them
        return _IntegerLinear(replace(own, scales=_own(matrix.scales), zeros=zeros))


class XnnpackLowering(Lowering):
    builder_type = _Builder

    def __init__(self, weights: Weights, target: Target):
        super().__init__(weights, target)
        self._graphs: dict[str, ExportedProgram] = {}

    def host_embedding(self, table: Matrix) -> nn.Module:
        return Lookup(table)

    def divide(self, layers: Sequence[Layer]) -> list[range]:
        """ExecuTorch's passes grow faster than the graph, and a call between pieces is free."""
        return [range(index, index + 1) for index in range(len(layers))]

    def _shared_edge(self, program: ExportedProgram) -> ExportedProgram:
        """Converting a graph takes most of the time, and layers mostly differ only in weights."""
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        key = f"{program.graph_module.code} {[(x.shape, x.dtype) for x in inputs]}"
        if key not in self._graphs:
            self._graphs[key] = edge_program(program)
            # What stays are the graph's own numbers, made into tensors.
            for name in program.state_dict:
                self._graphs[key].state_dict.pop(name, None)
        edge = copy.deepcopy(self._graphs[key])  # the backend changes it
        edge.state_dict.update(program.state_dict)
        edge.constants.update(program.constants)
        return edge

    def lower(self, part: Part) -> Blob:
        edge = self._shared_edge(traced(part))
        # This key skips the backend's passes for convolutions and the like, which are slow.
        specs = [CompileSpec("dqlinear_partitioner", b"")]
        rows = self.target.traced_rows
        with for_any_rows(rows) if rows else nullcontext():
            lowered = XnnpackBackend.preprocess(edge, specs)
        return Blob("XnnpackBackend", lowered.processed_bytes, [], lowered.data_store_output)


LOWERING = XnnpackLowering
