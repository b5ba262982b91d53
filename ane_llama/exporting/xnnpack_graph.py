"""Rewrite a traced piece into what XNNPACK runs, and runs quickly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any
from unittest.mock import patch

import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, register_node_visitor
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant, tag_as_implicit_q_dq
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects._ops import ops
from torch import Tensor, fx
from torch.export import ExportedProgram

aten = torch.ops.aten
_MOST_CAT_INPUTS = 5
_TRANSPOSE_B = 1  # XNNPACK's flag
_SWAP_LAST_AXES = [0, 1, 3, 2]


@torch.library.custom_op("ane_llama::product", mutates_args=())
def _product(a: Tensor, b: Tensor, transposed: bool) -> Tensor:
    """XNNPACK's own. ExecuTorch's takes only rank 3, and every reshape to that is a copy."""
    return a @ (b.mT if transposed else b)


_product.register_fake(lambda a, b, transposed: a @ (b.mT if transposed else b))
_PRODUCT = torch.ops.ane_llama.product.default


@register_node_visitor
class _ProductVisitor(NodeVisitor):
    target = "ane_llama.product.default"

    def define_node(self, node: fx.Node, graph: Any, ids: dict[Any, int], handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        a, b, transposed = node.args
        flags = _TRANSPOSE_B if transposed else 0
        product = schema.XNNBatchMatrixMultiply(ids[a], ids[b], ids[node], flags)
        graph.xnodes.append(schema.XNode(product, handle))


def _rewrite_product(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Keys are read where they lie: neither transposed, nor joined to the step's."""
    a: Any
    b: Any
    a, b = node.args
    if b.target != aten.permute.default or list(b.args[1]) != _SWAP_LAST_AXES:
        return graph.call_function(_PRODUCT, (a, b, False))
    keys = b.args[0]
    if keys.target != aten.cat.default or keys.args[1:] != (2,):
        return graph.call_function(_PRODUCT, (a, keys, True))
    scores = [graph.call_function(_PRODUCT, (a, part, True)) for part in keys.args[0]]
    return graph.call_function(aten.cat.default, (scores, 3))


def _rewrite_products(program: ExportedProgram) -> None:
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten.matmul.default):
        with graph.inserting_before(node):
            node.replace_all_uses_with(_rewrite_product(graph, node), propagate_meta=True)
    graph.eliminate_dead_code()
    program.graph_module.recompile()


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [
        aten.slice(x, dim % x.dim(), start, end)
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]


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


def edge_program(program: ExportedProgram) -> ExportedProgram:
    _rewrite_products(program)
    config = EdgeCompileConfig(
        _check_ir_validity=False, _skip_dim_order=True, preserve_ops=[aten.linear.default]
    )
    edge = to_edge(program.run_decompositions(_REWRITES), compile_config=config).exported_program()
    for node in edge.graph.nodes:
        if is_quant(node) or is_dequant(node):
            tag_as_implicit_q_dq(node)  # part of the linear beside it, not an op of its own
        elif node.target == ops.edge.aten.view_copy.default:
            node.args = (node.args[0], list(node.meta["val"].shape))  # leave no -1
        elif node.target == ops.edge.aten.clone.default:  # XNNPACK's tensors are contiguous
            node.replace_all_uses_with(node.args[0])
            edge.graph.erase_node(node)
    edge.graph_module.recompile()
    return edge


@contextmanager
def for_any_rows(traced_rows: int) -> Iterator[None]:
    """Leave open the sizes that follow the rows, in the graphs that the backend writes.

    XNNPACK infers shapes from the inputs on every call. Only reshapes and slices state sizes, and
    it infers a size of 0. `traced_rows` is a prime that divides no other size.
    """
    serialize = xnnpack_preprocess.serialize_xnnpack_binary

    def opened(sizes: Sequence[int]) -> list[int]:
        return [size if size % traced_rows else 0 for size in sizes]

    def serialize_opened(graph: Any, constants: bytearray) -> bytes:
        for op in (node.xnode_union for node in graph.xnodes):
            if isinstance(op, schema.XNNStaticReshape):
                op.new_shape = opened(op.new_shape)
            elif isinstance(op, schema.XNNStaticSlice):
                op.sizes = opened(op.sizes)
        return serialize(graph, constants)

    with patch.object(xnnpack_preprocess, "serialize_xnnpack_binary", serialize_opened):
        yield
