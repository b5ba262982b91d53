"""Read the methods of a Core ML .pte: their tensors, their pieces, and the calls that join them.

The file is mapped, not loaded.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
_SHARED_MODEL = b"CMJR"  # starts a pointer to a model that several methods share
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}

# Field numbers in the tables of ExecuTorch's schema, program.fbs.
_PROGRAM_PLANS, _PROGRAM_INLINE_DATA, _PROGRAM_NAMED_DATA = 1, 3, 7
_PLAN_VALUES, _PLAN_INPUTS, _PLAN_OUTPUTS = 2, 3, 4
_PLAN_CHAINS, _PLAN_OPERATORS, _PLAN_DELEGATES = 5, 6, 7
_CHAIN_INSTRUCTIONS = 2
_CALL_TARGET, _CALL_ARGUMENTS = 0, 1
_TENSOR_DTYPE, _TENSOR_SIZES = 0, 2
_DELEGATE_DATA, _DELEGATE_SPECS = 1, 2
_DATA_IS_SEGMENT, _DATA_INDEX = 0, 1
_NAME, _VALUE = 0, 1  # in each table that has a name
_UNION_TAG, _UNION_VALUE = 0, 1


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
    def compute_units(self) -> str:
        return self.compile_specs.get("compute_units", "all")

    @property
    def is_compiled(self) -> bool:
        """A model compiled at export cannot be read, so it has no inputs, outputs or ops here."""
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
    host_ops: tuple[str, ...]  # what runs outside Core ML: ExecuTorch's kernels and other backends


def read_program(path: Path, method: str | None = None) -> Program:
    """By default `forward` or `body`, and in a file with neither the first that uses Core ML."""
    with _reading(path) as (root, plans):
        if method is None:
            method = next(name for name in ("forward", "body", *plans) if name in plans)
        if method not in plans:
            raise ValueError(f"it lacks its method {method}")
        return _read_method(root, plans[method])


def read_programs(path: Path) -> list[Program]:
    """Every method that uses Core ML."""
    with _reading(path) as (root, plans):
        return [_read_method(root, plan) for plan in plans.values()]


@contextmanager
def _reading(path: Path) -> Iterator[tuple[Table, dict[str, Table]]]:
    """The file's root table, and by name the plan of each method that uses Core ML."""
    data = map_file(path)
    try:
        root = Table.root(data)
        plans = {
            plan.text(_NAME): plan
            for plan in root.tables(_PROGRAM_PLANS)
            if any(map(_is_core_ml, plan.tables(_PLAN_DELEGATES)))
        }
        if not plans:
            raise AneLlamaError(f"{path} holds no Core ML model. Export it with `backend=coreml`.")
        yield root, plans
    except (*DAMAGE, DecodeError) as error:
        raise AneLlamaError(f"{path} is damaged ({error}). Copy or export it again.") from error


def delegate_segments(root: Table, method: str) -> list[int]:
    """The segment of each of a method's pieces."""
    (plan,) = (plan for plan in root.tables(_PROGRAM_PLANS) if plan.text(_NAME) == method)
    references = (delegate.table(_DELEGATE_DATA) for delegate in plan.tables(_PLAN_DELEGATES))
    return [reference.integer(_DATA_INDEX, "Uint32") for reference in references]


def _is_core_ml(delegate: Table) -> bool:
    return delegate.text(_NAME) == _BACKEND


def _read_method(root: Table, plan: Table) -> Program:
    delegates, operators = plan.tables(_PLAN_DELEGATES), plan.tables(_PLAN_OPERATORS)
    ours = [index for index, delegate in enumerate(delegates) if _is_core_ml(delegate)]
    calls, host_ops = [], []
    for chain in plan.tables(_PLAN_CHAINS):
        for instruction in chain.tables(_CHAIN_INSTRUCTIONS):
            kind, call = instruction.integer(_UNION_TAG, "Uint8"), instruction.table(_UNION_VALUE)
            target = call.integer(_CALL_TARGET, "Int32")
            if kind == _DELEGATE_CALL and target in ours:
                calls.append(Call(ours.index(target), call.integers(_CALL_ARGUMENTS)))
            elif kind == _DELEGATE_CALL:
                host_ops.append(delegates[target].text(_NAME))
            elif kind == _KERNEL_CALL:
                host_ops.append(operators[target].text(_NAME))
            else:
                host_ops.append("control flow")

    input_ids, inputs = _tensors(plan, _PLAN_INPUTS)
    output_ids, outputs = _tensors(plan, _PLAN_OUTPUTS)
    return Program(
        method=plan.text(_NAME),
        inputs=inputs,
        outputs=outputs,
        input_ids=input_ids,
        output_ids=output_ids,
        pieces=tuple(_read_piece(root, delegates[index]) for index in ours),
        calls=tuple(calls),
        host_ops=tuple(host_ops),
    )


def _tensors(plan: Table, listed_in: int) -> tuple[tuple[int, ...], tuple[TensorSpec, ...]]:
    """The ids and the specs of a method's inputs or outputs, without those that are not tensors."""
    values = plan.tables(_PLAN_VALUES)
    ids, specs = [], []
    for index in plan.integers(listed_in):
        if values[index].integer(_UNION_TAG, "Uint8") == _TENSOR:
            tensor = values[index].table(_UNION_VALUE)
            dtype = _DTYPES[tensor.integer(_TENSOR_DTYPE, "Int8")]
            ids.append(index)
            specs.append(TensorSpec(tensor.integers(_TENSOR_SIZES), dtype))
    return tuple(ids), tuple(specs)


def _find_archive(root: Table, delegate: Table) -> tuple[memoryview, str]:
    """A delegate's packed model, and the function of it that the delegate calls."""
    reference = delegate.table(_DELEGATE_DATA)
    index = reference.integer(_DATA_INDEX, "Uint32")
    if reference.integer(_DATA_IS_SEGMENT, "Int8"):
        archive = segment(root, index)
    else:
        archive = root.tables(_PROGRAM_INLINE_DATA)[index].blob(0)
    if archive[: len(_SHARED_MODEL)] != _SHARED_MODEL:
        return archive, "main"
    pointer = json.loads(bytes(archive[len(_SHARED_MODEL) :]))
    named = root.tables(_PROGRAM_NAMED_DATA)
    segments = {entry.text(_NAME): entry.integer(_VALUE, "Uint32") for entry in named}
    return segment(root, segments[pointer["key"]]), pointer["functionName"]


def _read_piece(root: Table, delegate: Table) -> Piece:
    archive, function = _find_archive(root, delegate)
    files = list_files(archive)
    specs = {spec.text(_NAME): spec.text(_VALUE) for spec in delegate.tables(_DELEGATE_SPECS)}
    if model_suffix(files) == ".mlmodelc":
        return Piece(len(archive), specs, function, (), (), (), (), files)
    metadata = json.loads(bytes(files["metadata.json"]))
    names = metadata["methods"][function] if "methods" in metadata else metadata
    values, ops = read_function(files, function)
    inputs = tuple(values[name] for name in names["inputNames"])
    outputs = tuple(values[name] for name in names["outputNames"])
    states = tuple(value for value in values.values() if value.is_state)
    return Piece(len(archive), specs, function, inputs, outputs, states, tuple(ops), files)
