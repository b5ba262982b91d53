"""Lower the network's pieces to XNNPACK delegates, for the CPU."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant, tag_as_implicit_q_dq
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.dialects._ops import ops
from torch import Tensor, nn
from torch.export import ExportedProgram
from torchao.quantization import quant_primitives as ao

from ane_llama.exporting.backends import XNNPACK
from ane_llama.exporting.delegates import Lowering, delegate, examples, output_shapes
from ane_llama.exporting.options import Target
from ane_llama.model.activations import Activation
from ane_llama.model.builder import Builder
from ane_llama.model.interface import TensorSpec
from ane_llama.model.linear import Linear
from ane_llama.model.matrix import Matrix
from ane_llama.model.weights import Layer, Weights

aten = torch.ops.aten
_MOST_CAT_INPUTS = 5


class _IntegerLinear(Linear):
    """What XNNPACK reads as: quantize each token to 8 bits, and multiply in integers."""

    padding: Tensor | None

    def __init__(self, matrix: Matrix, rows: int):
        # It takes a 4-bit row as one group, whose length must be a multiple of its own.
        missing = -matrix.values.shape[1] % XNNPACK.group_multiple if matrix.bits == 4 else 0
        values = nn.functional.pad(matrix.values, (0, missing))
        super().__init__(replace(matrix, values=values), torch.float32)
        self.register_buffer("padding", torch.zeros(1, rows, missing) if missing else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.padding is not None:
            x = torch.cat([x, self.padding], -1)
        block, int8 = (*[1] * (x.dim() - 1), x.shape[-1]), (torch.int8, -128, 127)
        scale, zero = ao.choose_qparams_affine(
            x, ao.MappingType.ASYMMETRIC, block, *int8, zero_point_dtype=torch.int8
        )
        codes = ao.quantize_affine(x, block, scale, zero, *int8)
        rounded = ao.dequantize_affine(codes, block, scale, zero, *int8, output_dtype=x.dtype)
        return super().forward(rounded)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [
        aten.slice(x, dim % x.dim(), start, end)
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]


class Lookup(nn.Module):
    """The embedding in ExecuTorch's portable ops, since XNNPACK has no gather."""

    values: Tensor
    scales: Tensor | None

    def __init__(self, table: Matrix):
        super().__init__()
        values = table.values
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
            groups = rows.view(len(ids), self.scales.shape[1], -1)
            rows = groups * self.scales.index_select(0, ids)[..., None]
        return (rows.view(1, len(ids), -1),)


class _PlainNorm(nn.Module):
    """The norm without its fp16 guard. XNNPACK has no reductions, so a linear takes the sum."""

    ones: Tensor
    gain: Tensor | None

    def __init__(self, dim: int, eps: float, gain: Tensor | None):
        super().__init__()
        self.floor = dim * eps
        self.register_buffer("ones", torch.ones(1, dim))
        self.register_buffer("gain", _own(gain))

    def forward(self, x: Tensor) -> Tensor:
        y = x * torch.rsqrt(nn.functional.linear(x * x, self.ones) + self.floor)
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
        return _IntegerLinear(replace(own, scales=_own(matrix.scales), zeros=zeros), self.rows)


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return _split_with_sizes(x, [size] * (x.shape[dim] // size), dim)


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) <= _MOST_CAT_INPUTS:
        return NotImplemented
    first, rest = tensors[:_MOST_CAT_INPUTS], tensors[_MOST_CAT_INPUTS:]
    return torch.cat([torch.cat(first, dim), *rest], dim)


# Our uses of the ops that XNNPACK lacks, in ops that it has.
_REWRITES = {
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.cat.default: _cat,
}


def _edge(program: ExportedProgram) -> ExportedProgram:
    config = EdgeCompileConfig(
        _check_ir_validity=False, _skip_dim_order=True, preserve_ops=[aten.linear.default]
    )
    edge = to_edge(program.run_decompositions(_REWRITES), compile_config=config).exported_program()
    for node in edge.graph.nodes:
        if is_quant(node) or is_dequant(node):
            tag_as_implicit_q_dq(node)  # part of the linear beside it, not an op of its own
        # Left by matmul and reshape. We broadcast no batch, and XNNPACK's tensors are contiguous.
        if node.target in (ops.edge.aten.expand_copy.default, ops.edge.aten.clone.default):
            node.replace_all_uses_with(node.args[0])
            edge.graph.erase_node(node)
    edge.graph_module.recompile()
    return edge


class XnnpackLowering(Lowering):
    builder_type = _Builder

    def __init__(self, weights: Weights, target: Target):
        super().__init__(weights, target)
        self._graphs: dict[str, ExportedProgram] = {}

    def embedding(self, table: Matrix) -> nn.Module:
        return Lookup(table)

    def divide(self, layers: Sequence[Layer]) -> list[range]:
        """ExecuTorch's passes grow faster than the graph, and a call between pieces is free."""
        return [range(index, index + 1) for index in range(len(layers))]

    def _shared_edge(self, program: ExportedProgram) -> ExportedProgram:
        """Converting a graph takes most of the time, and layers mostly differ only in weights."""
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        key = f"{program.graph_module.code} {[(x.shape, x.dtype) for x in inputs]}"
        if key not in self._graphs:
            self._graphs[key] = _edge(program)
            # What stays are the graph's own numbers, made into tensors.
            for name in program.state_dict:
                self._graphs[key].state_dict.pop(name, None)
        edge = copy.deepcopy(self._graphs[key])  # the backend changes it
        edge.state_dict.update(program.state_dict)
        edge.constants.update(program.constants)
        return edge

    def lower(self, piece: nn.Module, inputs: Sequence[TensorSpec]) -> nn.Module:
        tensors = examples(inputs)
        program = torch.export.export(piece, tensors)
        # This key skips the backend's passes for convolutions and the like, which are slow.
        specs = [CompileSpec("dqlinear_partitioner", b"")]
        lowered = XnnpackBackend.preprocess(self._shared_edge(program), specs)
        return delegate(
            output_shapes(program),
            tensors,
            backend_id="XnnpackBackend",
            processed_bytes=lowered.processed_bytes,
            compile_specs=[],
            named_data_store_output=lowered.data_store_output,
        )


LOWERING = XnnpackLowering
