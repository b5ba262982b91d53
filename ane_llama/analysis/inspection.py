"""Describe any Core ML .pte: its pieces, what they hold and move, and what the lint finds."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from ane_llama.analysis.device_cost import Estimate, estimate, find_chip
from ane_llama.coreml.archive import model_suffix, write_model
from ane_llama.coreml.lint import Finding, lint
from ane_llama.coreml.mil import Op
from ane_llama.coreml.placement import NEURAL_ENGINE_UNITS, Placement, placement
from ane_llama.coreml.program import Piece, Program, read_programs
from ane_llama.errors import AneLlamaError
from ane_llama.files import replacing
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import coreml_problem

log = logging.getLogger(__name__)

_OFF_NEURAL_ENGINE = Finding(
    rule="off-neural-engine",
    severity="error",
    count=0,
    basis="seen on this Mac",
    message="Pieces that ask for the Neural Engine, and have matrix products that run elsewhere.",
    fix="Mend the other findings, or try `compute_units=cpu_and_ne` or a smaller cache_size.",
)
_NO_PLACEMENT = Finding(
    rule="no-placement",
    severity="note",
    count=1,
    basis="seen on this Mac",
    message="",  # Core ML's own
    fix="Use macOS 15 or later, or open the pieces from `extract` in Xcode.",
)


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
    """Every method of the file. The signature is that of one of our own files."""
    if signature and signature.backend != "coreml":
        return Inspection([], [])
    programs = read_programs(path)
    findings = lint(*programs)
    placed: dict[str, list[Placement]] = {}
    if not coreml_problem():
        for program in programs:
            try:
                placed[program.method] = placement(program)
            except AneLlamaError as error:
                findings.append(replace(_NO_PLACEMENT, message=str(error)))
    off = sum(bool(piece.misplaced) for pieces in placed.values() for piece in pieces)
    if off:
        findings.insert(0, replace(_OFF_NEURAL_ENGINE, count=off))
    summaries = [
        _summarize(program, index, placed.get(program.method))
        for program in programs
        for index in range(len(program.pieces))
    ]
    return Inspection(summaries, findings)


def estimate_file(signature: Signature | None, chip: str) -> Estimate:
    if signature is None:
        raise AneLlamaError(
            "`chip` needs the model's sizes, which another exporter's file does not give. "
            "Leave it out."
        )
    if (signature.backend, signature.dtype) != ("coreml", "fp16"):
        raise AneLlamaError(
            f"`chip` estimates the Neural Engine, and a file for {signature.summary()['target']} "
            "does not run there. Leave it out, or export for Core ML in fp16."
        )
    if signature.compute_units not in NEURAL_ENGINE_UNITS:
        message = "the estimate is for the Neural Engine, which this file's %s leaves out."
        log.warning(message, signature.compute_units)
    return estimate(signature, find_chip(chip))


def extract(path: Path, folder: Path) -> list[Path]:
    """Writes each piece as a model that Xcode opens."""
    pieces: dict[Path, Piece] = {}
    for program in read_programs(path):
        for index, piece in enumerate(program.pieces):
            name = re.sub(r"\W", "_", f"{program.method}_{index}")
            target = folder / (name + model_suffix(piece.files))
            if path.resolve().is_relative_to(target.resolve()):
                raise AneLlamaError(
                    f"writing {target} would replace the input {path}. Choose another folder."
                )
            pieces[target] = piece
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


def _summarize(program: Program, index: int, placed: list[Placement] | None) -> PieceSummary:
    piece = program.pieces[index]
    read_whole = {value.name for op in piece.ops if op.type != "gather" for value in op.operands}
    moved = sum(value.nbytes for value in (*piece.inputs, *piece.outputs))
    weights: Counter[str] = Counter()
    for name, (weight_format, size) in _stored_weights(piece).items():
        weights[weight_format] += size
        if name in read_whole:
            moved += size
    ops = Counter(op.type for op in piece.ops if not op.is_weight)
    return PieceSummary(
        method=program.method,
        index=index,
        bytes=piece.nbytes,
        compute_units=piece.compute_units,
        weights=dict(weights.most_common()),
        ops=dict(ops.most_common()),
        bytes_per_step=moved,
        placement=placed[index].ops_per_device if placed else None,
    )


def _stored_weights(piece: Piece) -> dict[str, tuple[str, int]]:
    """By name, the format and the bytes of each."""
    stored = {}
    for op in piece.ops:
        constants = [value for value in op.operands if value.load]
        if op.is_weight:
            stored[op.name] = (_weight_format(op), sum(value.nbytes for value in constants))
            continue
        for value in constants:
            if value.dtype.startswith("fp") and value.size > 1:
                stored[value.name] = (value.dtype, value.nbytes)
    return stored


def _weight_format(op: Op) -> str:
    if "lut" in op.inputs:
        return f"{op.inputs['indices'][0].dtype} lookup table"
    data = op.inputs.get("data") or op.inputs.get("quantized_data")
    if not data or "scale" not in op.inputs:
        return op.type.removeprefix("constexpr_")
    if op.block_size:
        scales = f"in blocks of {op.block_size}"
    else:
        scales = "per tensor" if op.inputs["scale"][0].size == 1 else "per channel"
    if "offset" in op.inputs:
        scales += " with zero points"
    return f"{data[0].dtype} {scales}"
