"""Lower one piece of the network to a Core ML delegate."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
from torch import Tensor, nn
from torch._export.verifier import Verifier

from ane_llama.exporting.delegates import delegate, output_shapes
from ane_llama.exporting.memory import release_memory
from ane_llama.files import check_space
from ane_llama.model.static import Constant
from ane_llama.pte.signature import Signature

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


def _name_layers(program: torch.export.ExportedProgram) -> None:
    """Put the layer in each op's name, for overflow reports and for Xcode."""
    outputs = program.graph.output_node().all_input_nodes
    for node in program.graph.nodes:
        block = re.search(r"blocks\.(layer\d+)", str(node.meta.get("nn_module_stack")))
        if block and node.op == "call_function" and node not in outputs:
            node.name = f"{block[1]}_{node.name}"


@contextmanager
def _scratch_folder(needed: int) -> Iterator[None]:
    """The converter keeps a copy of each piece in the temporary folder until the process ends. Lend it one of ours."""
    parent, before = Path(tempfile.gettempdir()), tempfile.tempdir
    check = partial(
        check_space, parent, needed, "lowering", "Free some, or name another folder in TMPDIR."
    )
    check()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        try:
            yield
        except Exception:
            check()  # the converter has no error of its own for a full disk
            raise
        finally:
            tempfile.tempdir = before


@register_torch_op
def ane_llama_integers(context: Any, node: Any) -> None:
    """ExecuTorch's translation of `dequantize_affine` gives the same op, but keeps a copy of every matrix."""
    bits, *names = node.inputs
    values, scales, *zeros = (context[name].val for name in names)
    data, offset = (
        array.view(types.nptype_from_builtin(types.int4))
        if bits == 4 and array is not None
        else array
        for array in (values, next(iter(zeros), None))
    )
    context.add(
        mb.constexpr_blockwise_shift_scale(data=data, scale=scales, offset=offset, name=node.name)
    )


@register_torch_op
def ane_llama_table(context: Any, node: Any) -> None:
    codes, table = (context[name].val for name in node.inputs)
    unsigned = types.nptype_from_builtin(
        types.string_to_builtin(f"uint{len(table).bit_length() - 1}")
    )
    indices = (codes + len(table) // 2).view(unsigned)
    context.add(
        mb.constexpr_lut_to_dense(indices=indices, lut=table.reshape(1, 1, -1, 1), name=node.name)
    )


@register_torch_op
def ane_llama_layer_norm(context: Any, node: Any) -> None:
    """coremltools' own translation gives an fp16 norm an fp32 epsilon, which the op refuses."""
    x, gamma = (context[name] for name in node.inputs)
    if (
        x.dtype != gamma.dtype
    ):  # coremltools widens inputs to fp32, and would then not emit `linear` after this
        x = mb.cast(x=x, dtype="fp16")
    context.add(
        mb.layer_norm(
            x=x, axes=[x.rank - 1], gamma=gamma, epsilon=gamma.val.dtype.type(0), name=node.name
        )
    )


def _prepare(program: torch.export.ExportedProgram) -> None:
    """Our graph mutates nothing, so it is functional as traced. Having torch make it so would trace it all again."""
    for node in list(program.graph.nodes):
        if node.target == torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target == torch.ops.torchao.dequantize_affine.default:
            values, _, scales, zeros, *_, highest, _ = node.args
            node.target = ane_llama_integers
            node.args = (highest.bit_length() + 1, values, scales, *([zeros] if zeros else []))
        elif node.target == torch.ops.ane_llama.look_up.default:
            node.target = ane_llama_table
        elif node.target == torch.ops.aten.layer_norm.default:
            node.target, node.args = ane_llama_layer_norm, (node.args[0], node.args[2])
        elif node.target == torch.ops.aten.reshape.default:
            node.args = (
                node.args[0],
                list(node.meta["val"].shape),
            )  # no -1 for the compiler to resolve
        elif node.target == torch.ops.aten.to.dtype:
            node.target, node.args, node.kwargs = (
                torch.ops.aten._to_copy.default,
                node.args[:1],
                {"dtype": node.args[1]},
            )
    program._verifiers = [Verifier]


def lower_piece(piece: nn.Module, inputs: Sequence[Tensor], signature: Signature) -> nn.Module:
    """The piece gives up its weights."""
    program = torch.export.export(piece, tuple(inputs))
    _prepare(program)
    _name_layers(program)
    half = signature.dtype == "fp16"
    specs = CoreMLBackend.generate_compile_specs(
        compute_unit=ct.ComputeUnit[str(signature.compute_units).upper()],
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT16 if half else ct.precision.FLOAT32,
        pass_names=_PASSES,
    )
    constants = [module for module in piece.modules() if isinstance(module, Constant)]
    # The converter makes two copies on disk.
    with _scratch_folder(2 * sum(constant.nbytes for constant in constants) + 10**6):
        # It would check the whole program after each of its passes, and print it for a log that is off.
        with patch.multiple(Program, validate=lambda *_, **__: None, __str__=lambda _: ""):
            model, outputs = (
                CoreMLBackend._convert_to_mlmodel(program, specs),
                output_shapes(program),
            )
        model._mil_program.validate()
        # The weights are on disk now, and packing the model reads them all in again.
        model._mil_program = None
        for constant in constants:
            constant.values = torch.empty(0)
        del program
        release_memory()
        lowered = CoreMLBackend.preprocess_model(
            model, CoreMLBackend.model_type_from_compile_specs(specs)
        )
    return delegate(
        outputs,
        inputs,
        backend_id="CoreMLBackend",
        processed_bytes=lowered.processed_bytes,
        compile_specs=specs,
    )
