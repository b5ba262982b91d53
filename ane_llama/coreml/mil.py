"""Parse MIL, the language of Core ML programs, into records. Constants are decoded on demand."""

import functools
import importlib.util
import math
import runpy
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from ane_llama.pte.flatbuffer import region

MODEL_FOLDER = "model.mlpackage/Data/com.apple.CoreML"
MODEL_FILE = f"{MODEL_FOLDER}/model.mlmodel"
PRODUCTS = {"linear", "matmul", "conv", "einsum", "scaled_dot_product_attention"}
_ML_PROGRAM_FIELD = 502
BLOB_HEADER = struct.Struct("<IIQQ")  # a mark, the dtype, and the size and offset of the values
_BLOB_MARK = 0xDEADBEEF
_DTYPES = {
    1: "bool",
    2: "string",
    10: "fp16",
    11: "fp32",
    12: "fp64",
    13: "bf16",
    21: "int8",
    22: "int16",
    23: "int32",
    24: "int64",
    25: "int4",
    31: "uint8",
    32: "uint16",
    33: "uint32",
    34: "uint64",
    35: "uint4",
    36: "uint2",
    37: "uint1",
    38: "uint6",
    39: "uint3",
    40: "fp8",
    41: "fp8",
}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str  # as MIL spells it: fp16, int4, bool, ...
    shape: tuple[int | None, ...]  # None where a size is known only at run time
    is_state: bool = False
    # Only a constant has this.
    load: Callable[[], np.ndarray] | None = field(default=None, repr=False, compare=False)

    @property
    def size(self) -> int:
        """The number of elements, taking unknown axes as 1."""
        return math.prod(1 if length is None else length for length in self.shape)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * _bits(self.dtype) / 8)


@dataclass(frozen=True)
class Op:
    type: str
    name: str  # of its first output
    inputs: Mapping[str, tuple[Value, ...]]  # by parameter; a few, such as concat's, hold several
    outputs: tuple[Value, ...]

    @property
    def operands(self) -> list[Value]:
        return [value for values in self.inputs.values() for value in values]

    @property
    def is_weight(self) -> bool:
        """Whether this op only expands a compressed constant."""
        return self.type.startswith("constexpr_")

    @property
    def is_product(self) -> bool:
        return self.type in PRODUCTS

    @property
    def block_size(self) -> int | None:
        """How many weights share a scale, if that is less than a whole channel."""
        if self.type != "constexpr_blockwise_shift_scale":
            return None
        (data,), (scale,) = self.inputs["data"], self.inputs["scale"]
        per_channel = scale.size in (1, *data.shape) and scale.size in scale.shape
        whole_axes = all(
            count in (1, length) for count, length in zip(scale.shape, data.shape, strict=True)
        )
        return None if per_channel and whole_axes else data.size // scale.size


def read_function(files: Mapping[str, memoryview], name: str) -> tuple[dict[str, Value], list[Op]]:
    """A function's values by name, inputs first, and its ops in order without the `const` ones."""
    fields = UnknownFieldSet(Empty.FromString(bytes(files[MODEL_FILE])))
    encoded = {entry.field_number: entry.data for entry in fields}[_ML_PROGRAM_FIELD]
    function = dict(_program_message().FromString(encoded).functions)[name]
    values = {entry.name: _declared(entry.name, entry.type) for entry in function.inputs}
    ops = list(_read_block(function.block_specializations[function.opset], values, files))
    return values, ops


@functools.cache
def _program_message() -> Any:
    # Importing coremltools takes many seconds and prints warnings. Its MIL schema stands alone.
    package = importlib.util.find_spec("coremltools")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'coremltools'")
    return runpy.run_path(str(Path(package.origin).parent / "proto" / "MIL_pb2.py"))["Program"]


def _read_block(
    block: Any, values: dict[str, Value], files: Mapping[str, memoryview]
) -> Iterator[Op]:
    def operand(name: str, binding: Any) -> Value:
        """A binding names an earlier value, or holds a constant."""
        return values[binding.name] if binding.name else _constant(name, binding.value, files)

    values.update({entry.name: _declared(entry.name, entry.type) for entry in block.inputs})
    for op in block.operations:
        if op.type == "const":
            values[op.outputs[0].name] = _constant(op.outputs[0].name, op.attributes["val"], files)
            continue
        name = op.outputs[0].name if op.outputs else op.type
        inputs = {
            key: tuple(operand(f"{name}.{key}", binding) for binding in argument.arguments)
            for key, argument in op.inputs.items()
        }
        if op.type.startswith("constexpr_"):  # before iOS 18 their operands are attributes
            for key in set(op.attributes) - {"name"}:
                inputs[key] = (_constant(f"{name}.{key}", op.attributes[key], files),)
        for inner in op.blocks:
            yield from _read_block(inner, values, files)
        outputs = tuple(_declared(entry.name, entry.type) for entry in op.outputs)
        values.update({value.name: value for value in outputs})
        yield Op(op.type, name, inputs, outputs)


def _declared(name: str, kind: Any) -> Value:
    if kind.HasField("stateType"):
        return replace(_declared(name, kind.stateType.wrappedType), is_state=True)
    tensor = kind.tensorType
    shape = tuple(
        axis.constant.size if axis.HasField("constant") else None for axis in tensor.dimensions
    )
    return Value(name, _DTYPES.get(tensor.dataType, "other"), shape)


def _constant(name: str, stored: Any, files: Mapping[str, memoryview]) -> Value:
    value = _declared(name, stored.type)
    if stored.HasField("blobFileValue"):
        blobs = files[stored.blobFileValue.fileName.replace("@model_path", MODEL_FOLDER)]
        mark, _, size, start = BLOB_HEADER.unpack_from(blobs, stored.blobFileValue.offset)
        if mark != _BLOB_MARK or size != value.nbytes:
            raise ValueError(f"the weight {name} is corrupt")
        load = functools.partial(_decode, region(blobs, start, size), value)
    else:
        load = functools.partial(_immediate, stored.immediateValue.tensor, value)
    return Value(name, value.dtype, value.shape, load=load)


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz") or 8)


def _immediate(tensor: Any, value: Value) -> np.ndarray:
    kind = tensor.WhichOneof("value")
    if kind == "bytes":
        return _decode(memoryview(tensor.bytes.values), value)
    dtype = value.dtype.replace("fp", "float").replace("string", "str")
    return np.array(list(getattr(tensor, kind).values), dtype).reshape(np.array(value.shape, int))


def _decode(data: memoryview, value: Value) -> np.ndarray:
    bits, shape = _bits(value.dtype), np.array(value.shape, int)
    if bits >= 8:
        return np.frombuffer(data, value.dtype.replace("fp", "float")).reshape(shape).copy()
    # Narrow integers are packed from the lowest bit up.
    packed = np.frombuffer(data, np.uint8)
    if bits == 4:
        nibbles = np.stack([packed << 4, packed], axis=1).ravel()[: value.size]
        return (nibbles.view(value.dtype.replace("4", "8")) >> 4).reshape(shape)
    rows = np.unpackbits(packed, count=value.size * bits, bitorder="little").reshape(-1, bits)
    return np.packbits(rows, axis=1, bitorder="little").reshape(shape)
