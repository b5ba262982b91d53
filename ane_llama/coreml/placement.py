"""Ask Core ML's compute plan which device it would use for each op. Needs macOS."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ane_llama.coreml.archive import model_suffix, write_model
from ane_llama.coreml.mil import PRODUCTS
from ane_llama.coreml.program import Piece, Program
from ane_llama.errors import AneLlamaError

NEURAL_ENGINE = "Neural Engine"
NEURAL_ENGINE_UNITS = ("cpu_and_ne", "all")  # the compute units that include it
_DEVICES = {
    "MLNeuralEngineComputeDevice": NEURAL_ENGINE,
    "MLGPUComputeDevice": "GPU",
    "MLCPUComputeDevice": "CPU",
}


@dataclass(frozen=True)
class Placement:
    """Where one piece runs."""

    compute_units: str
    ops: tuple[tuple[str, str], ...]  # the type and the device of each

    @property
    def ops_per_device(self) -> dict[str, int]:
        return dict(Counter(device for _, device in self.ops))

    @property
    def products(self) -> list[str]:
        """The device of each matrix product. These read the weights, and take the time."""
        return [device for op_type, device in self.ops if op_type in PRODUCTS]

    @property
    def misplaced(self) -> list[str]:
        """The device of each product that Core ML moves off the Neural Engine, without a word.

        The embedding's piece has no product: a lookup is known to run on the CPU.
        """
        if self.compute_units not in NEURAL_ENGINE_UNITS:
            return []
        return [device for device in self.products if device != NEURAL_ENGINE]


def placement(program: Program) -> list[Placement]:
    """For each piece of a method. Compiles the pieces, which can take minutes."""
    try:
        return [Placement(piece.compute_units, _place(piece)) for piece in program.pieces]
    except Exception as error:  # Core ML's failures have no common type
        message = f"Core ML gave no compute plan for {program.method}: {error}"
        raise AneLlamaError(message) from error


def _place(piece: Piece) -> tuple[tuple[str, str], ...]:
    import coremltools
    from coremltools.models.compute_plan import MLComputePlan

    units = coremltools.ComputeUnit[piece.compute_units.upper()]
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/piece{model_suffix(piece.files)}"
        write_model(piece.files, Path(model))
        if not piece.is_compiled:
            model = coremltools.utils.compile_model(model, f"{folder}/piece.mlmodelc")
        plan = MLComputePlan.load_from_path(model, compute_units=units)
        function = plan.model_structure.program.functions[piece.function]
        ops = []
        for operation in _operations(function.block):
            usage = plan.get_compute_device_usage_for_mlprogram_operation(operation)
            if usage is None:  # a constant
                continue
            op_type = operation.operator_name.rpartition(".")[2]  # from a name like ios18.linear
            device = type(usage.preferred_compute_device).__name__
            ops.append((op_type, _DEVICES.get(device, device)))
        return tuple(ops)


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)
