"""Run a method of a Core ML .pte in torch: each op in fp32, its result rounded to its dtype.

This is evidence about numbers. It says nothing about speed, or about where a device runs an op.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.coreml.mil import Op, Value
from ane_llama.coreml.ops import OPS, TENSOR_PARAMETERS
from ane_llama.coreml.overflow import find_overflow
from ane_llama.coreml.program import Piece, Program, TensorSpec, read_program
from ane_llama.errors import AneLlamaError, NumericalError

# A method's weights are expanded to fp32 at load up to this many bytes, and the rest on every call.
EXPANDED_BYTES = 3 * 10**9
_DTYPES = {"fp16": torch.float16, "fp32": torch.float32} | {
    name: getattr(torch, name) for name in ("bool", "int8", "uint8", "int16", "uint16", "int32")
}


class Emulator:
    """With `exact`, fp32 takes the place of fp16: the file's weights, without its rounding."""

    def __init__(self, path: Path, exact: bool = False, method: str | None = None) -> None:
        self.program = read_program(path, method)
        obstacle = _obstacle(self.program)
        if obstacle:
            raise AneLlamaError(
                f"The emulator cannot run {path}: {obstacle}. Run it with ExecuTorch on a Mac."
            )
        half = torch.float32 if exact else torch.float16
        self._inputs = _with_half_as(half, self.program.inputs)
        self._outputs = _with_half_as(half, self.program.outputs)
        self._pieces: list[_LoadedPiece] = []
        budget = EXPANDED_BYTES
        for index, piece in enumerate(self.program.pieces):
            name = f"piece {index} of {self.program.method}"
            loaded = _LoadedPiece(piece, name, budget, _DTYPES | {"fp16": half})
            loaded.warm_up()
            budget = loaded.budget
            self._pieces.append(loaded)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        program = self.program
        check_inputs(inputs, self._inputs)
        tensors = dict(zip(program.input_ids, inputs, strict=True))
        for call in program.calls:
            count = len(program.pieces[call.piece].inputs)
            read, written = call.arguments[:count], call.arguments[count:]
            results = self._pieces[call.piece].run([tensors[index] for index in read])
            tensors.update(zip(written, results, strict=True))
        outputs = []
        for index, (shape, dtype) in zip(program.output_ids, self._outputs, strict=True):
            # A copy, since a result can be a view of an input or of a weight.
            outputs.append(torch.empty(shape, dtype=dtype).copy_(tensors[index].reshape(shape)))
        return outputs


def _with_half_as(half: torch.dtype, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [TensorSpec(shape, half if dtype == torch.float16 else dtype) for shape, dtype in specs]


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
    unknown = {op.type for piece in program.pieces for op in piece.ops} - OPS.keys()
    if unknown:
        return f"it has ops that the emulator lacks ({', '.join(sorted(unknown))})"
    known = set(program.input_ids)
    for call in program.calls:
        piece = program.pieces[call.piece]
        read = set(call.arguments[: len(piece.inputs)])
        if len(call.arguments) != len(piece.inputs) + len(piece.outputs) or not read <= known:
            return f"piece {call.piece} takes something other than inputs and earlier results"
        known.update(call.arguments)
    return None if known >= set(program.output_ids) else "an output does not come from Core ML"


@dataclass
class _Instruction:
    op: Op
    place: str
    dtypes: list[torch.dtype]  # of the results
    constants: dict[str, Any] = field(default_factory=dict)  # by parameter
    variables: dict[str, list[str]] = field(default_factory=dict)  # by parameter, tensors' names
    dead: list[str] = field(default_factory=list)  # names that no later instruction reads

    def run(self, tensors: dict[str, Tensor]) -> None:
        arguments = dict(self.constants)
        for key, names in self.variables.items():
            value: Any = [tensors[name] for name in names] if key == "values" else tensors[names[0]]
            arguments[key] = value if key in TENSOR_PARAMETERS else value.tolist()
        results = self._compute(arguments)
        if not self.op.is_weight:
            self._check_range(arguments, results)
        for out, result in zip(self.op.outputs, results, strict=True):
            tensors[out.name] = result
        for name in self.dead:
            del tensors[name]

    @property
    def _description(self) -> str:
        return f"{self.op.type} `{self.op.name}` in {self.place}"

    def _compute(self, arguments: dict[str, Any]) -> list[Tensor]:
        try:
            raw = OPS[self.op.type](**arguments)
            results = raw if isinstance(raw, tuple) else (raw,)
            return [result.to(dtype) for result, dtype in zip(results, self.dtypes, strict=True)]
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            fix = (
                "Check the token ids" if isinstance(error, IndexError) else "Run the file on a Mac"
            )
            raise AneLlamaError(
                f"The emulator cannot compute {self._description}: {error}. {fix}."
            ) from error

    def _check_range(self, arguments: dict[str, Any], results: list[Tensor]) -> None:
        overflow = find_overflow(self.op.type, arguments, results)
        if overflow is None:
            return
        fix = "`dtype=fp32` (not for the Neural Engine)"
        # Headroom scales the other products. Scaling attention's scores would change the result.
        if self.op.type != "matmul":
            fix = f"`calibration` on text like this one, or with {fix}"
        raise NumericalError(f"Overflow in {self._description}: {overflow}. Export with {fix}.")


class _LoadedPiece:
    """One piece as a list of instructions, with its constants decoded."""

    def __init__(
        self, piece: Piece, name: str, budget: int, dtypes: dict[str, torch.dtype]
    ) -> None:
        self.piece, self.budget, self._dtypes = piece, budget, dtypes
        self._constants: dict[str, Tensor] = {}
        self._instructions: list[_Instruction] = []
        self._compressed = {op.name: op for op in piece.ops if op.is_weight}
        place = name
        for op in piece.ops:
            if not op.is_weight:
                layer = re.match(r"layer(\d+)_", op.name)
                if layer:
                    place = f"layer {layer[1]} ({name})"
                self._instructions.append(self._compile(op, place))
        for value in piece.outputs:
            self._prepare(value, place, widen=False)
        self._mark_dead_tensors()

    def _mark_dead_tensors(self) -> None:
        live = {value.name for value in self.piece.outputs}
        for instruction in reversed(self._instructions):
            used = {name for names in instruction.variables.values() for name in names}
            made = {value.name for value in instruction.op.outputs}
            instruction.dead = list((used | made) - live)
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
            self.run([torch.zeros(_shape(value)) for value in self.piece.inputs])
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
        """Decodes a constant, or expands a compressed weight: now if it fits, else at each use."""
        expanded_bytes = torch.float32.itemsize * value.size
        fits = expanded_bytes <= self.budget
        if value.load and value.name not in self._constants:
            tensor = torch.from_numpy(value.load())
        elif value.name in self._compressed:
            op = self._compressed.pop(value.name)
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
            self.budget -= expanded_bytes
        self._constants[value.name] = tensor.float() if widen and fits else tensor


def _shape(value: Value) -> list[int]:
    return [length or 0 for length in value.shape]


def check_inputs(
    inputs: Sequence[object], specs: Sequence[tuple[tuple[int, ...], torch.dtype]]
) -> None:
    """What ExecuTorch's runtime demands of a method's inputs, with clear messages."""
    if len(inputs) != len(specs):
        raise AneLlamaError(
            f"The program takes {len(specs)} inputs but got {len(inputs)}. "
            "Pass one flat list of tensors."
        )
    for index, (tensor, (shape, dtype)) in enumerate(zip(inputs, specs, strict=True)):
        if type(tensor) is not torch.Tensor:  # the runtime refuses subclasses, Parameter included
            problem = f"is a {type(tensor).__name__}. Pass a plain torch.Tensor"
        elif tensor.dtype != dtype:
            problem = f"has dtype {tensor.dtype}. Convert it to {dtype}, as exported"
        elif tensor.shape != shape:
            problem = f"has shape {tuple(tensor.shape)}. Give it the exported shape, {shape}"
        elif not tensor.is_contiguous():  # the runtime would misread a channels-last tensor
            problem = "is not contiguous. Call .contiguous() on it"
        else:
            continue
        raise AneLlamaError(f"Input {index} {problem}.")
