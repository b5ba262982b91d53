"""Describe any Core ML .pte: its pieces, what they hold and move, and what the lint finds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ane_llama.coreml.archive import model_suffix, write_model
from ane_llama.coreml.lint import Finding, lint
from ane_llama.coreml.mil import Op
from ane_llama.coreml.placement import off_neural_engine, placement
from ane_llama.coreml.program import Piece, read_programs
from ane_llama.errors import AneLlamaError
from ane_llama.files import replacing
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import coreml_problem


@dataclass(frozen=True)
class PieceSummary:
    method: str
    index: int
    bytes: int
    compute_units: str
    weights: dict[str, int]  # bytes in each format
    ops: dict[str, int]
    bytes_per_step: int  # inputs, outputs and weights, but not the tables that are only looked up
    placement: dict[str, int] | None  # ops on each device; on macOS only


@dataclass(frozen=True)
class Inspection:
    pieces: list[PieceSummary]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def inspect(path: Path, signature: Signature | None = None) -> Inspection:
    if signature and signature.backend != "coreml":
        return Inspection([], [])
    programs = read_programs(path)
    pieces, findings = [], lint(*programs)
    for program in programs:
        placed: Sequence[dict[str, int] | None] = [None] * len(program.pieces)
        if not coreml_problem():
            try:
                placed = counts = placement(program)
                if off := off_neural_engine(program, counts):
                    message = (
                        "Pieces of layers that ask for the Neural Engine and have no op there."
                    )
                    fix = "Mend the other findings, or try a smaller cache_size, and report it."
                    findings.insert(
                        0,
                        Finding(
                            "off-neural-engine", "error", len(off), "seen on this Mac", message, fix
                        ),
                    )
            except AneLlamaError as error:
                fix = "Use macOS 15 or later, or open the pieces from `extract` in Xcode."
                findings.append(
                    Finding("no-placement", "note", 1, "seen on this Mac", str(error), fix)
                )
        for index, piece in enumerate(program.pieces):
            pieces.append(_summarize(program.method, index, piece, placed[index]))
    return Inspection(pieces, findings)


def extract(path: Path, folder: Path) -> list[Path]:
    """Writes each piece as a model that Xcode opens."""
    pieces = {
        folder
        / (re.sub(r"\W", "_", f"{program.method}_{index}") + model_suffix(piece.files)): piece
        for program in read_programs(path)
        for index, piece in enumerate(program.pieces)
    }
    for target in pieces:
        if path.resolve().is_relative_to(target.resolve()):
            raise AneLlamaError(
                f"writing {target} would replace the input {path}. Choose another folder."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AneLlamaError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from error
    for target, piece in pieces.items():
        with replacing(target) as partial_folder:
            write_model(piece.files, partial_folder)
    return list(pieces)


def _summarize(
    method: str, index: int, piece: Piece, placed: dict[str, int] | None
) -> PieceSummary:
    computing = [op for op in piece.ops if not op.is_weight]
    stored = {
        value.name: (value.dtype, value.nbytes)
        for op in computing
        for value in op.operands
        if value.load and value.dtype.startswith("fp") and value.size > 1
    } | {
        op.name: (_weight_format(op), sum(value.nbytes for value in op.operands if value.load))
        for op in piece.ops
        if op.is_weight
    }
    weights: Counter[str] = Counter()
    for kind, size in stored.values():
        weights[kind] += size
    read_whole = {value.name for op in piece.ops if op.type != "gather" for value in op.operands}
    moved = sum(size for name, (_, size) in stored.items() if name in read_whole)
    moved += sum(value.nbytes for value in (*piece.inputs, *piece.outputs))
    ops = Counter(op.type for op in computing)
    units = piece.compile_specs.get("compute_units", "all")
    return PieceSummary(
        method,
        index,
        piece.nbytes,
        units,
        dict(weights.most_common()),
        dict(ops.most_common()),
        moved,
        placed,
    )


def _weight_format(op: Op) -> str:
    if "scale" in op.inputs and (data := op.inputs.get("data") or op.inputs.get("quantized_data")):
        if op.block_size:
            spread = f"in blocks of {op.block_size}"
        else:
            spread = "per tensor" if op.inputs["scale"][0].size == 1 else "per channel"
        return f"{data[0].dtype} {spread}{' with zero points' * ('offset' in op.inputs)}"
    if "lut" in op.inputs:
        return f"{op.inputs['indices'][0].dtype} lookup table"
    return op.type.removeprefix("constexpr_")
