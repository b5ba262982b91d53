"""Read the methods of a Core ML .pte: their tensors, their Core ML pieces, and the calls that join them.

The file is mapped, not loaded. Field numbers follow ExecuTorch's schema, program.fbs.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from google.protobuf.message import DecodeError

from ane_llama.coreml.archive import list_files, model_suffix
from ane_llama.coreml.mil import MODEL_FILE, Op, Value, read_function
from ane_llama.errors import AneLlamaError
from ane_llama.pte.container import map_file
from ane_llama.pte.flatbuffer import DAMAGE, Table, segment

_BACKEND = "CoreMLBackend"
_TENSOR, _KERNEL_CALL, _DELEGATE_CALL = 5, 1, 2  # union tags
_DTYPES = {
    **{0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64},
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
    **{27: torch.uint16, 28: torch.uint32, 29: torch.uint64},
}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]  # the upper bound, for a dynamic shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Piece:
    """One Core ML model."""

    nbytes: int
    compile_specs: Mapping[str, str]
    function: str  # "main", unless several methods share the model
    inputs: tuple[Value, ...]  # in the order of the call's arguments
    outputs: tuple[Value, ...]
    states: tuple[Value, ...]
    ops: tuple[Op, ...] = field(repr=False)
    files: Mapping[str, memoryview] = field(repr=False)

    @property
    def is_compiled(self) -> bool:
        """A model compiled at export cannot be read: its inputs, outputs and ops are left empty."""
        return MODEL_FILE not in self.files


@dataclass(frozen=True)
class Call:
    piece: int
    arguments: tuple[int, ...]  # ids of the piece's inputs, then of its outputs


@dataclass(frozen=True)
class Program:
    """One method. Its tensors are known by integer ids."""

    method: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    pieces: tuple[Piece, ...]
    calls: tuple[Call, ...]
    host_ops: tuple[
        str, ...
    ]  # what ExecuTorch runs outside Core ML: its own kernels and other backends


def read_program(path: Path, method: str | None = None) -> Program:
    """By default `forward` or `body`, and in a file with neither the first that uses Core ML."""
    programs = {program.method: program for program in read_programs(path)}
    if method is None:
        method = next(name for name in ("forward", "body", *programs) if name in programs)
    if method not in programs:
        raise AneLlamaError(f"{path} is damaged: it lacks its method {method}. Export it again.")
    return programs[method]


def read_programs(path: Path) -> list[Program]:
    """Every method that uses Core ML."""
    data = map_file(path)
    try:
        root = Table.root(data)
        programs = [
            _read_method(root, plan)
            for plan in root.tables(1)
            if any(delegate.text(0) == _BACKEND for delegate in plan.tables(7))
        ]
    except (*DAMAGE, DecodeError) as error:
        raise AneLlamaError(f"{path} is damaged ({error}). Copy or export it again.") from error
    if not programs:
        raise AneLlamaError(f"{path} holds no Core ML model. Export it with `backend=coreml`.")
    return programs


def _read_method(root: Table, plan: Table) -> Program:
    values, operators, delegates = plan.tables(2), plan.tables(6), plan.tables(7)
    ours = [index for index, delegate in enumerate(delegates) if delegate.text(0) == _BACKEND]
    calls, host_ops = [], []
    for instruction in (entry for chain in plan.tables(5) for entry in chain.tables(2)):
        kind, call = instruction.integer(0, "Uint8"), instruction.table(1)
        target = call.integer(0, "Int32")
        if kind == _DELEGATE_CALL and target in ours:
            calls.append(Call(ours.index(target), call.integers(1)))
        elif kind == _DELEGATE_CALL:
            host_ops.append(delegates[target].text(0))
        else:
            host_ops.append(operators[target].text(0) if kind == _KERNEL_CALL else "control flow")

    def tensors(ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(index for index in ids if values[index].integer(0, "Uint8") == _TENSOR)

    def specs(ids: tuple[int, ...]) -> tuple[TensorSpec, ...]:
        tables = (values[index].table(1) for index in ids)
        return tuple(
            TensorSpec(table.integers(2), _DTYPES[table.integer(0, "Int8")]) for table in tables
        )

    inputs, outputs = tensors(plan.integers(3)), tensors(plan.integers(4))
    pieces = tuple(_read_piece(root, delegates[index]) for index in ours)
    return Program(
        plan.text(0),
        specs(inputs),
        specs(outputs),
        inputs,
        outputs,
        pieces,
        tuple(calls),
        tuple(host_ops),
    )


def _read_piece(root: Table, delegate: Table) -> Piece:
    reference, function = delegate.table(1), "main"
    index = reference.integer(1, "Uint32")
    archive = (
        segment(root, index) if reference.integer(0, "Int8") else root.tables(3)[index].blob(0)
    )
    if archive[:4] == b"CMJR":  # a pointer to a model that several methods share
        pointer = json.loads(bytes(archive[4:]))
        named = {entry.text(0): entry.integer(1, "Uint32") for entry in root.tables(7)}
        archive, function = segment(root, named[pointer["key"]]), pointer["functionName"]
    files = list_files(archive)
    specs = {spec.text(0): spec.text(1) for spec in delegate.tables(2)}
    if model_suffix(files) == ".mlmodelc":
        return Piece(len(archive), specs, function, (), (), (), (), files)
    metadata = json.loads(bytes(files["metadata.json"]))
    names = metadata["methods"][function] if "methods" in metadata else metadata
    values, ops = read_function(files, function)
    inputs, outputs = (
        tuple(values[name] for name in names[key]) for key in ("inputNames", "outputNames")
    )
    states = tuple(value for value in values.values() if value.is_state)
    return Piece(len(archive), specs, function, inputs, outputs, states, tuple(ops), files)
