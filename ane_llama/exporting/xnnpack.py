"""Lower one piece of the network to an XNNPACK delegate, for the CPU."""

import copy
from collections.abc import Sequence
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

from ane_llama.exporting.delegates import delegate, output_shapes
from ane_llama.model.static import Layers, Linear, Norm
from ane_llama.model.weights import Matrix

aten = torch.ops.aten


def _quantize_rows(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """The pattern that XNNPACK reads as: quantize each token to 8 bits, and multiply in integers."""
    (x,) = inputs
    block = (*[1] * (x.dim() - 1), x.shape[-1])
    scale, zero = ao.choose_qparams_affine(
        x, ao.MappingType.ASYMMETRIC, block, torch.int8, -128, 127, zero_point_dtype=torch.int8
    )
    codes = ao.quantize_affine(x, block, scale, zero, torch.int8, -128, 127)
    return ao.dequantize_affine(
        codes, block, scale, zero, torch.int8, -128, 127, output_dtype=x.dtype
    )


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [
        aten.slice(x, dim % x.dim(), start, end)
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]


class Lookup(nn.Module):
    """The embedding in ExecuTorch's portable ops, since XNNPACK has no gather. It widens only the rows used."""

    values: Tensor
    scales: Tensor | None

    def __init__(self, table: Matrix):
        super().__init__()
        values, self.packed = table.values, table.bits == 4 and table.values.shape[1] % 2 == 0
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
            rows = (
                rows.view(len(ids), self.scales.shape[1], -1)
                * self.scales.index_select(0, ids)[..., None]
            )
        return (rows.view(1, len(ids), -1),)


class _PlainNorm(nn.Module):
    """The network's norm without its fp16 guard. XNNPACK has no reductions, so a linear takes the sum."""

    ones: Tensor
    gain: Tensor | None

    def __init__(self, norm: Norm):
        super().__init__()
        self.floor = norm.dim * norm.eps
        self.register_buffer("ones", torch.ones(1, norm.dim))
        self.register_buffer("gain", norm.gain)

    def forward(self, x: Tensor) -> Tensor:
        y = x * torch.rsqrt(nn.functional.linear(x * x, self.ones) + self.floor)
        return y if self.gain is None else y * self.gain


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) <= 5:
        return NotImplemented
    return torch.cat([torch.cat(tensors[:5], dim), *tensors[5:]], dim)


# Our uses of the ops that XNNPACK lacks, in ops that it has.
_REWRITES = {
    aten.split.Tensor: lambda x, size, dim: _split_with_sizes(
        x, [size] * (x.shape[dim] // size), dim
    ),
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
        # Left by matmul and reshape. We never broadcast a batch, and XNNPACK's tensors are all contiguous.
        if node.target in (ops.edge.aten.expand_copy.default, ops.edge.aten.clone.default):
            node.replace_all_uses_with(node.args[0])
            edge.graph.erase_node(node)
    edge.graph_module.recompile()
    return edge


def _shared_edge(program: ExportedProgram, known: dict[str, ExportedProgram]) -> ExportedProgram:
    """Converting a graph takes most of the time, and layers mostly differ only in their weights."""
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    key = f"{program.graph_module.code} {[(x.shape, x.dtype) for x in inputs]}"
    if key not in known:
        known[key] = _edge(program)
        for name in program.state_dict:  # what stays are the graph's own numbers, made into tensors
            known[key].state_dict.pop(name, None)
    edge = copy.deepcopy(known[key])  # the backend changes it
    edge.state_dict.update(program.state_dict)
    edge.constants.update(program.constants)
    return edge


def lower_piece(
    piece: nn.Module, inputs: Sequence[Tensor], known: dict[str, ExportedProgram]
) -> nn.Module:
    """`known` gathers the graphs of one file."""
    if isinstance(piece, Layers):  # a layer's number would make its graph differ from the others'
        piece.blocks = nn.ModuleDict(
            {f"layer{i}": block for i, block in enumerate(piece.blocks.values())}
        )
    for name, module in list(piece.named_modules()):
        if isinstance(module, Norm):
            piece.set_submodule(name, _PlainNorm(module))
        if isinstance(module, Linear) and module.weight.scales is not None:
            module.register_forward_pre_hook(_quantize_rows)
            module.weight.zero_points = torch.zeros_like(
                module.weight.scales, dtype=torch.int8
            )  # it insists
    for module in piece.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(
                module, name, buffer.clone()
            )  # of a slice, the backend would write the whole storage
    program = torch.export.export(piece, tuple(inputs))
    edge = _shared_edge(program, known)
    # This key skips the backend's passes for convolutions and the like, which take most of its time.
    lowered = XnnpackBackend.preprocess(edge, [CompileSpec("dqlinear_partitioner", b"")])
    return delegate(
        output_shapes(program),
        inputs,
        backend_id="XnnpackBackend",
        processed_bytes=lowered.processed_bytes,
        compile_specs=[],
        named_data_store_output=lowered.data_store_output,
    )
