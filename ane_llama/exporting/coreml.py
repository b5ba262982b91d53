"""Lower one piece of the network to a Core ML delegate."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import coremltools as ct
import torch
import torchao.quantization.quant_primitives  # noqa: F401  (it defines the op that `Constant` uses)
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import register_torch_op
from coremltools.converters.mil.mil import types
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
    check = partial(check_space, parent, needed, "lowering", "Free some, or name another folder in TMPDIR.")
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
    values, scales, bits = context[node.inputs[0]].val, context[node.inputs[1]].val, node.inputs[2]
    data = values.view(types.nptype_from_builtin(types.int4)) if bits == 4 else values
    context.add(mb.constexpr_blockwise_shift_scale(data=data, scale=scales, name=node.name))


def _prepare(program: torch.export.ExportedProgram) -> None:
    """Our graph mutates nothing, so it is functional as traced. Having torch make it so would trace it all again."""
    for node in list(program.graph.nodes):
        if node.target == torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        elif node.target == torch.ops.torchao.dequantize_affine.default:
            values, _, scales, *_, highest, _ = node.args
            node.target, node.args = ane_llama_integers, (values, scales, highest.bit_length() + 1)
        elif node.target == torch.ops.aten.reshape.default:
            node.args = (node.args[0], list(node.meta["val"].shape))  # no -1 for the compiler to resolve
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
        model, outputs = CoreMLBackend._convert_to_mlmodel(program, specs), output_shapes(program)
        # The weights are on disk now, and packing the model reads them all in again.
        model._mil_program = None
        for constant in constants:
            constant.values = torch.empty(0)
        del program
        release_memory()
        lowered = CoreMLBackend.preprocess_model(model, CoreMLBackend.model_type_from_compile_specs(specs))
    return delegate(
        outputs, inputs, backend_id="CoreMLBackend", processed_bytes=lowered.processed_bytes, compile_specs=specs
    )
