"""Lower one piece of the network to a Core ML delegate."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch import Tensor, nn

from ane_llama.exporting.delegates import delegate
from ane_llama.files import check_space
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


def lower_piece(piece: nn.Module, inputs: Sequence[Tensor], signature: Signature) -> nn.Module:
    program = torch.export.export(piece, tuple(inputs)).run_decompositions({})
    _name_layers(program)
    half = signature.dtype == "fp16"
    specs = CoreMLBackend.generate_compile_specs(
        compute_unit=ct.ComputeUnit[str(signature.compute_units).upper()],
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT16 if half else ct.precision.FLOAT32,
        pass_names=_PASSES,
    )
    # Quantized values are one byte each here and at most that on disk, where the converter makes two copies.
    with _scratch_folder(2 * sum(buffer.nbytes for buffer in piece.buffers()) + 10**6):
        lowered = CoreMLBackend.preprocess(program, specs)
    return delegate(
        program, inputs, backend_id="CoreMLBackend", processed_bytes=lowered.processed_bytes, compile_specs=specs
    )
