"""Ask Core ML's compute plan which device it would use for each op. Needs macOS."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ane_llama.coreml.archive import model_suffix, write_model
from ane_llama.coreml.program import Piece, Program
from ane_llama.errors import AneLlamaError

_DEVICES = {
    "MLNeuralEngineComputeDevice": "Neural Engine",
    "MLGPUComputeDevice": "GPU",
    "MLCPUComputeDevice": "CPU",
}


def placement(program: Program) -> list[dict[str, int]]:
    """For each piece, the number of ops on each device. Compiles the pieces, which can take minutes."""
    try:
        return [_place(piece) for piece in program.pieces]
    except Exception as error:  # Core ML's failures have no common type
        raise AneLlamaError(
            f"Core ML gave no compute plan for {program.method}: {error}"
        ) from error


def off_neural_engine(program: Program, placed: Sequence[dict[str, int]]) -> list[int]:
    """The pieces of layers that ask for the Neural Engine and have no op there. Core ML runs them without a word."""
    return [
        index
        for index, (piece, counts) in enumerate(zip(program.pieces, placed, strict=True))
        if piece.compile_specs.get("compute_units") == "cpu_and_ne"
        and any(op.type in ("softmax", "scaled_dot_product_attention") for op in piece.ops)
        and not counts.get("Neural Engine")
    ]


def _place(piece: Piece) -> dict[str, int]:
    import coremltools
    from coremltools.models.compute_plan import MLComputePlan

    units = coremltools.ComputeUnit[piece.compile_specs.get("compute_units", "all").upper()]
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/piece{model_suffix(piece.files)}"
        write_model(piece.files, Path(model))
        if not piece.is_compiled:
            model = coremltools.utils.compile_model(model, str(Path(folder) / "piece.mlmodelc"))
        plan = MLComputePlan.load_from_path(model, compute_units=units)
        operations = _operations(plan.model_structure.program.functions[piece.function].block)
        usages = map(plan.get_compute_device_usage_for_mlprogram_operation, operations)
        # Constants have no usage.
        devices = (
            type(usage.preferred_compute_device).__name__ for usage in usages if usage is not None
        )
        return dict(Counter(_DEVICES.get(device, device) for device in devices))


def _operations(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _operations(inner)
