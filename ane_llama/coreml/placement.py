"""Ask Core ML's compute plan which device it would use for each op. Needs macOS."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ane_llama.coreml.archive import write_model
from ane_llama.coreml.program import Piece, Program

_DEVICES = {"MLNeuralEngineComputeDevice": "Neural Engine", "MLGPUComputeDevice": "GPU", "MLCPUComputeDevice": "CPU"}


def placement(program: Program) -> list[dict[str, int]]:
    """For each piece, the number of ops on each device. Compiles the pieces, which can take minutes."""
    return [_place(piece) for piece in program.pieces]


def _place(piece: Piece) -> dict[str, int]:
    import coremltools
    from coremltools.models.compute_plan import MLComputePlan

    units = coremltools.ComputeUnit[piece.compile_specs.get("compute_units", "all").upper()]
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_model(piece.files, Path(folder), "piece"))
        if not piece.is_compiled:
            model = coremltools.utils.compile_model(model, str(Path(folder) / "piece.mlmodelc"))
        plan = MLComputePlan.load_from_path(model, compute_units=units)
        operations = _operations(plan.model_structure.program.functions[piece.function].block)
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, operations)
        # Constants have no usage.
        devices = (type(usage.preferred_compute_device).__name__ for usage in usages if usage is not None)
        return dict(Counter(_DEVICES.get(device, device) for device in devices))


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)
