"""Lower the network's pieces to Core ML delegates."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import coremltools as ct
import torch
import torchao.quantization.quant_primitives  # noqa: F401  (it defines the op that `Constant` uses)
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import register_torch_op
from coremltools.converters.mil.mil import Program, types
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch import nn
from torch._export.verifier import Verifier
from torch.export import ExportedProgram

from ane_llama.exporting.delegates import Blob, Lowering, traced
from ane_llama.exporting.memory import release_memory
from ane_llama.exporting.shared_weights import joined, point_into_body
from ane_llama.files import check_space
from ane_llama.model.linear import Constant
from ane_llama.model.matrix import DTYPES, Matrix
from ane_llama.model.static import Part
from ane_llama.model.weights import Layer
from ane_llama.progress import owns_process

aten = torch.ops.aten

# Above 1 GB, Core ML runs a model on the CPU without a word.
PIECE_BYTES = 940 * 10**6

# Of coremltools' hundred default passes these are the ones that change our graph.
_PASSES = [
    "common::update_output_dtypes",
    "common::noop_elimination",
    "common::sanitize_input_output_names",
    "common::fuse_transpose_matmul",
    "common::dead_code_elimination",
    "common::add_fp16_cast",
    "common::update_output_dtypes",
    "common::const_elimination",
    "common::cast_optimization",
    "common::dead_code_elimination",
]


def _name_layers(program: ExportedProgram, piece: nn.Module) -> None:
    """Put the layer in each op's name, for overflow reports and for Xcode."""
    outputs = program.graph.output_node().all_input_nodes
    for node in program.graph.nodes:
        sublayer = re.search(r"sublayers\.\d+", str(node.meta.get("nn_module_stack")))
        if sublayer and node.op == "call_function" and node not in outputs:
            node.name = f"layer{piece.get_submodule(sublayer[0]).layer}_{node.name}"


@contextmanager
def _scratch_space(needed: int) -> Iterator[None]:
    """The converter leaves files behind when interrupted, so a command lends it a folder."""
    parent, before = Path(tempfile.gettempdir()), tempfile.tempdir
    way_out = "Free some, or name another folder in TMPDIR."
    check_space(parent, needed, "lowering", way_out)
    with ExitStack() as undo:
        if owns_process.get():
            tempfile.tempdir = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(setattr, tempfile, "tempdir", before)
        try:
            yield
        except Exception:
            check_space(parent, needed, "lowering", way_out)  # it has no error for a full disk
            raise


@contextmanager
def _lean_converter() -> Iterator[None]:
    """It would check the whole program after each pass, print it for a log, and draw bars."""

    def no_bar(items: Any, **_: Any) -> Any:
        return items

    with (
        patch.multiple(Program, validate=lambda *_, **__: None, __str__=lambda _: ""),
        patch("coremltools.converters.mil.frontend.torch.ops._tqdm", no_bar),
        patch("coremltools.converters.mil.mil.passes.pass_pipeline.tqdm", no_bar),
    ):
        yield


@register_torch_op
def ane_llama_integers(context: Any, node: Any) -> None:
    """ExecuTorch's own `dequantize_affine` gives the same op, but keeps a copy of every matrix."""
    bits, *names = node.inputs
    codes, scales, *zeros = (context[name].val for name in names)
    offset = zeros[0] if zeros else None
    if bits == 4:
        int4 = types.nptype_from_builtin(types.int4)
        codes, offset = codes.view(int4), None if offset is None else offset.view(int4)
    context.add(
        mb.constexpr_blockwise_shift_scale(data=codes, scale=scales, offset=offset, name=node.name)
    )


@register_torch_op
def ane_llama_table(context: Any, node: Any) -> None:
    codes, table = (context[name].val for name in node.inputs)
    unsigned = types.string_to_builtin(f"uint{len(table).bit_length() - 1}")
    indices = (codes + len(table) // 2).view(types.nptype_from_builtin(unsigned))
    context.add(
        mb.constexpr_lut_to_dense(indices=indices, lut=table.reshape(1, 1, -1, 1), name=node.name)
    )


def _narrowed(x: Any, constant: Any) -> Any:
    """coremltools widens inputs, and results of ops with a Python number, to fp32."""
    return x if x.dtype == constant.dtype else mb.cast(x=x, dtype="fp16")


@register_torch_op
def ane_llama_linear(context: Any, node: Any) -> None:
    """For a widened input, coremltools' own translation casts the weight and emits a matmul."""
    x, weight, *biases = (context[name] for name in node.inputs)
    bias = biases[0] if biases else None
    context.add(mb.linear(x=_narrowed(x, weight), weight=weight, bias=bias, name=node.name))


@register_torch_op
def ane_llama_layer_norm(context: Any, node: Any) -> None:
    """coremltools' own translation gives an fp16 norm an fp32 epsilon, which the op refuses."""
    x, gamma = (context[name] for name in node.inputs)
    x = _narrowed(x, gamma)
    zero = gamma.val.dtype.type(0)
    context.add(mb.layer_norm(x=x, axes=[x.rank - 1], gamma=gamma, epsilon=zero, name=node.name))


def _prepare(program: ExportedProgram) -> None:
    """Our graph mutates nothing, so it is functional as traced. torch would trace it all again."""
    for node in list(program.graph.nodes):
        if node.target == aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target == torch.ops.torchao.dequantize_affine.default:
            values, _, scales, zeros, *_, highest, _ = node.args
            node.target = ane_llama_integers
            node.args = (highest.bit_length() + 1, values, scales, *([zeros] if zeros else []))
        elif node.target == torch.ops.ane_llama.look_up.default:
            node.target = ane_llama_table
        elif node.target == aten.linear.default:
            node.target = ane_llama_linear
            node.args = tuple(argument for argument in node.args if argument is not None)
        elif node.target == aten.layer_norm.default:
            x, _, gamma, *_ = node.args
            node.target, node.args = ane_llama_layer_norm, (x, gamma)
        elif node.target == aten.reshape.default:  # leave no -1 for the compiler to resolve
            node.args = (node.args[0], list(node.meta["val"].shape))
        elif node.target == aten.to.dtype:
            x, dtype, *_ = node.args
            node.target, node.args, node.kwargs = aten._to_copy.default, (x,), {"dtype": dtype}
    program._verifiers = [Verifier]


def _even_runs(sizes: Sequence[int]) -> list[range]:
    """The fewest that each stay under the limit."""
    for count in range(1, len(sizes) + 1):
        edges = [len(sizes) * number // count for number in range(count + 1)]
        if all(sum(sizes[start:end]) < PIECE_BYTES for start, end in pairwise(edges)):
            break
    return [range(start, end) for start, end in pairwise(edges)]


class CoreMLLowering(Lowering):
    """The embedding and the head are pieces of their own.

    The lookup runs on the CPU, and one piece for all is reported to be slow on iOS 26.
    """

    @property
    def _float_bits(self) -> int:
        return 8 * DTYPES[self.target.dtype].itemsize

    def divide(self, layers: Sequence[Layer]) -> list[range]:
        return _even_runs([layer.stored_bytes(self._float_bits) for layer in layers])

    def divide_head(self, blocks: Sequence[Matrix]) -> list[range]:
        return _even_runs([block.stored_bytes(self._float_bits) for block in blocks])

    def shared(self, narrow: Blob, wide: Blob) -> tuple[Blob, Blob]:
        both, placeholder = joined(narrow.data, wide.data)
        return replace(narrow, data=both), replace(wide, data=placeholder)

    def finish(self, path: Path) -> None:
        if self.target.prefill_length:
            point_into_body(path)

    def _compile_specs(self) -> Any:
        half = self.target.dtype == "fp16"
        return CoreMLBackend.generate_compile_specs(
            compute_unit=ct.ComputeUnit[str(self.target.compute_units).upper()],
            minimum_deployment_target=ct.target.iOS18,
            compute_precision=ct.precision.FLOAT16 if half else ct.precision.FLOAT32,
            pass_names=_PASSES,
        )

    def lower(self, part: Part) -> Blob:
        program, specs = traced(part), self._compile_specs()
        _prepare(program)
        _name_layers(program, part)
        constants = [module for module in part.modules() if isinstance(module, Constant)]
        two_copies = 2 * sum(constant.nbytes for constant in constants) + 10**6
        with _scratch_space(two_copies), ExitStack() as cleanup:
            with _lean_converter():
                model = CoreMLBackend._convert_to_mlmodel(program, specs)
            # It would keep this copy until the process ends.
            cleanup.callback(shutil.rmtree, model.package_path, ignore_errors=True)
            model._mil_program.validate()
            # The weights are on disk now, and packing the model reads them all in again.
            model._mil_program = None
            for constant in constants:
                constant.values = torch.empty(0)
            del program
            release_memory()
            model_type = CoreMLBackend.model_type_from_compile_specs(specs)
            lowered = CoreMLBackend.preprocess_model(model, model_type)
        return Blob("CoreMLBackend", lowered.processed_bytes, specs)


LOWERING = CoreMLLowering
