"""Run a Core ML .pte in torch: each op in fp32, its result rounded to the dtype that the program declares.

This is evidence about numbers. It says nothing about speed, or about where a device would run an op.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.coreml.mil import Op, Value
from ane_llama.coreml.ops import OPS, TENSOR_PARAMETERS, find_overflow
from ane_llama.coreml.program import Piece, Program, read_program
from ane_llama.errors import AneLlamaError, NumericalError

# Weights are expanded to fp32 at load up to this many bytes, and the rest on every call.
EXPANDED_BYTES = 3 * 10**9
_DTYPES = {"fp16": torch.float16, "fp32": torch.float32} | {
    name: getattr(torch, name) for name in ("bool", "int8", "uint8", "int16", "uint16", "int32")
}


class Emulator:
    """With `exact`, fp32 takes the place of fp16 everywhere: the file's weights, without its rounding."""

    def __init__(self, path: Path, exact: bool = False, method: str | None = None) -> None:
        self.program = read_program(path, method)
        if obstacle := _obstacle(self.program):
            raise AneLlamaError(
                f"The emulator cannot run {path}: {obstacle}. Run it with ExecuTorch on a Mac."
            )
        dtypes = _DTYPES | {"fp16": torch.float32} if exact else _DTYPES
        self._inputs, self._outputs = (
            [(shape, dtypes["fp16"] if dtype == torch.float16 else dtype) for shape, dtype in specs]
            for specs in (self.program.inputs, self.program.outputs)
        )
        self._pieces: list[_LoadedPiece] = []
        budget = EXPANDED_BYTES
        for index, piece in enumerate(self.program.pieces):
            loaded = _LoadedPiece(piece, index, budget, dtypes)
            loaded.warm_up()
            budget = loaded.budget
            self._pieces.append(loaded)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        program = self.program
        check_inputs(inputs, self._inputs)
        tensors = dict(zip(program.input_ids, inputs, strict=True))
        for call in program.calls:
            count = len(program.pieces[call.piece].inputs)
            results = self._pieces[call.piece].run(
                [tensors[index] for index in call.arguments[:count]]
            )
            tensors.update(zip(call.arguments[count:], results, strict=True))
        # Copies, since a result can be a view of an input or of a weight.
        return [
            tensors[index]
            .reshape(shape)
            .to(dtype, copy=True, memory_format=torch.contiguous_format)
            for index, (shape, dtype) in zip(program.output_ids, self._outputs, strict=True)
        ]


def _obstacle(program: Program) -> str | None:
    if program.host_ops:
        return f"it has ops outside Core ML ({', '.join(sorted(set(program.host_ops)))})"
    for piece in program.pieces:
        if piece.is_compiled:
            return "its models were compiled at export"
        if piece.states:
            return "it uses Core ML state"
        if any(None in value.shape for value in piece.inputs):
            return "its inputs have dynamic shapes"
    if unknown := {op.type for piece in program.pieces for op in piece.ops} - OPS.keys():
        return f"it has ops that the emulator lacks ({', '.join(sorted(unknown))})"
    known = set(program.input_ids)
    for call in program.calls:
        piece = program.pieces[call.piece]
        count = len(piece.inputs)
        if len(call.arguments) != count + len(piece.outputs) or not known >= set(
            call.arguments[:count]
        ):
            return f"piece {call.piece} takes something other than inputs and earlier results"
        known.update(call.arguments)
    return None if known >= set(program.output_ids) else "an output does not come from Core ML"


@dataclass
class _Instruction:
    op: Op
    place: str
    dtypes: list[torch.dtype]  # of the results
    constants: dict[str, Any] = field(default_factory=dict)  # by parameter
    variables: dict[str, list[str]] = field(
        default_factory=dict
    )  # by parameter, the names to look up
    dead: list[str] = field(default_factory=list)  # names that no later instruction reads

    def run(self, tensors: dict[str, Tensor]) -> None:
        op, arguments = self.op, dict(self.constants)
        for key, names in self.variables.items():
            value: Any = [tensors[name] for name in names] if key == "values" else tensors[names[0]]
            arguments[key] = value if key in TENSOR_PARAMETERS else value.tolist()
        try:
            raw = OPS[op.type](**arguments)
            parts = raw if isinstance(raw, tuple) else (raw,)
            results = [part.to(dtype) for part, dtype in zip(parts, self.dtypes, strict=True)]
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            advice = (
                "Check the token ids" if isinstance(error, IndexError) else "Run the file on a Mac"
            )
            raise AneLlamaError(
                f"The emulator cannot compute {op.type} `{op.name}` in {self.place}: {error}. {advice}."
            ) from error
        if not op.is_weight and (overflow := find_overflow(op.type, arguments, results)):
            # Headroom scales the other products, but scaling attention's scores would change the result.
            cure = "" if op.type == "matmul" else "`calibration` on text like this one, or with "
            raise NumericalError(
                f"Overflow in {op.type} `{op.name}` in {self.place}: {overflow}. "
                f"Export with {cure}`dtype=fp32` (not for the Neural Engine)."
            )
        for out, result in zip(op.outputs, results, strict=True):
            tensors[out.name] = result
        for name in self.dead:
            del tensors[name]


class _LoadedPiece:
    """One piece as a list of instructions, with its constants decoded."""

    def __init__(
        self, piece: Piece, index: int, budget: int, dtypes: dict[str, torch.dtype]
    ) -> None:
        self.piece, self.budget, self._dtypes = piece, budget, dtypes
        self._constants: dict[str, Tensor] = {}
        self._instructions: list[_Instruction] = []
        self._compressed = {op.name: op for op in piece.ops if op.is_weight}
        place = f"piece {index}"
        for op in piece.ops:
            if not op.is_weight:
                if layer := re.match(r"layer(\d+)_", op.name):
                    place = f"layer {layer[1]} (piece {index})"
                self._instructions.append(self._compile(op, place))
        for value in piece.outputs:
            self._prepare(value, place, widen=False)
        live = {value.name for value in piece.outputs}
        for instruction in reversed(self._instructions):
            used = {name for names in instruction.variables.values() for name in names}
            instruction.dead = list(
                (used | {value.name for value in instruction.op.outputs}) - live
            )
            live |= used

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(self._constants)
        for value, tensor in zip(self.piece.inputs, inputs, strict=True):
            # As the delegate does: int64 becomes int32, and rank 0 becomes rank 1.
            tensors[value.name] = tensor.to(self._dtypes[value.dtype]).reshape(_shape(value))
        for instruction in self._instructions:
            instruction.run(tensors)
        return [tensors[value.name] for value in self.piece.outputs]

    def warm_up(self) -> None:
        """ExecuTorch calls each Core ML model once on zeros when it loads it."""
        try:
            self.run(
                [
                    torch.zeros(_shape(value), dtype=self._dtypes[value.dtype])
                    for value in self.piece.inputs
                ]
            )
        except NumericalError as error:
            raise NumericalError(f"The warm-up call on all-zero inputs failed. {error}") from error
        except AneLlamaError as error:
            # Zeros may make an index such as `length - 1` invalid, which real inputs will not.
            if not isinstance(error.__cause__, IndexError):
                raise

    def _compile(self, op: Op, place: str) -> _Instruction:
        instruction = _Instruction(op, place, [self._dtypes[out.dtype] for out in op.outputs])
        for key, values in op.inputs.items():
            if key not in TENSOR_PARAMETERS and values[0].load:
                instruction.constants[key] = values[0].load().tolist()
                continue
            instruction.variables[key] = [value.name for value in values]
            for value in values:
                self._prepare(value, place, widen=op.type in ("linear", "matmul"))
        return instruction

    def _prepare(self, value: Value, place: str, widen: bool) -> None:
        """Decodes a constant, or expands a compressed weight: now if it fits, else just before its use."""
        fits = 4 * value.size <= self.budget
        if value.load and value.name not in self._constants:
            tensor = torch.from_numpy(value.load())
        elif op := self._compressed.pop(value.name, None):
            instruction = self._compile(op, place)
            if not fits or not all(operand.name in self._constants for operand in op.operands):
                self._instructions.append(instruction)
                return
            instruction.run(self._constants)
            for operand in op.operands:
                if operand.load:
                    self._constants.pop(operand.name, None)
            tensor = self._constants[value.name]
        else:
            return
        if fits and (widen or not value.load):
            self.budget -= 4 * value.size
        self._constants[value.name] = tensor.float() if widen and fits else tensor


def _shape(value: Value) -> list[int]:
    return [length or 0 for length in value.shape]


def check_inputs(
    inputs: Sequence[object], specs: Sequence[tuple[tuple[int, ...], torch.dtype]]
) -> None:
    """What ExecuTorch's runtime demands of a method's inputs, with clear messages."""
    if len(inputs) != len(specs):
        raise AneLlamaError(
            f"The program takes {len(specs)} inputs but got {len(inputs)}. Pass one flat list of tensors."
        )
    for index, (tensor, (shape, dtype)) in enumerate(zip(inputs, specs, strict=True)):
        if type(tensor) is not torch.Tensor:  # the runtime refuses subclasses, Parameter included
            problem = f"is a {type(tensor).__name__}. Pass a plain torch.Tensor"
        elif tensor.dtype != dtype:
            problem = f"has dtype {tensor.dtype}. Convert it to {dtype}, as exported"
        elif tensor.shape != shape:
            problem = f"has shape {tuple(tensor.shape)}. Give it the exported shape, {shape}"
        elif (
            not tensor.is_contiguous()
        ):  # the runtime would take a channels-last tensor and misread it
            problem = "is not contiguous. Call .contiguous() on it"
        else:
            continue
        raise AneLlamaError(f"Input {index} {problem}.")
