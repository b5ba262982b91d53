"""Find what would push a Core ML program off the Neural Engine, slow it, or spoil its results.

The rules come from Apple's documentation and from others' measurements. None was checked on a
device here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from ane_llama.config import AXIS_MULTIPLE, MAX_AXIS
from ane_llama.coreml.mil import Op, Value
from ane_llama.coreml.program import Piece, Program, read_programs

MAX_PIECE_BYTES = 10**9
_FP16_MAX = 65504
_GUARD_DEPTH = 4  # how many ops before its squares a norm may take the row's peak
_MASK_READERS = {
    "add",
    "select",
    "fill",
    "slice_by_index",
    "gather",
    "scaled_dot_product_attention",
}
_LARGEST_MASK = 4096 * 4096  # larger constants are taken for weights, and never decoded

Severity = Literal["error", "warning", "note"]
Check = Callable[[Piece], int]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    count: int
    basis: str  # how well the rule is founded
    message: str
    fix: str


_RULES: list[tuple[Finding, Check]] = []
_HOST_OPS = Finding(
    "host-ops",
    "warning",
    0,
    "read from the file",
    "Ops outside Core ML: they never reach the Neural Engine, and cut the model into more pieces.",
    "Rewrite them as ops that Core ML supports, or move them to the caller.",
)


def lint(*programs: Program) -> list[Finding]:
    """The rules that the methods break, errors first."""
    pieces = [piece for program in programs for piece in program.pieces]
    findings = [replace(rule, count=sum(map(check, pieces))) for rule, check in _RULES]
    findings.append(replace(_HOST_OPS, count=sum(len(program.host_ops) for program in programs)))
    found = (finding for finding in findings if finding.count)
    return sorted(found, key=lambda finding: get_args(Severity).index(finding.severity))


def lint_file(path: Path) -> list[Finding]:
    """The rules that any method of a file breaks, errors first."""
    return lint(*read_programs(path))


def _rule(
    rule: str, severity: Severity, *, basis: str, message: str, fix: str
) -> Callable[[Check], None]:
    """Registers a function that counts how often a piece breaks the rule."""

    def register(check: Check) -> None:
        _RULES.append((Finding(rule, severity, 0, basis, message, fix), check))

    return register


def _layer_ops(piece: Piece) -> list[Op]:
    """The ops meant for the Neural Engine. A piece that only looks up rows belongs on the CPU."""
    looks_up = any(op.type == "gather" for op in piece.ops)
    if looks_up and not any(op.is_product for op in piece.ops):
        return []
    return [op for op in piece.ops if not op.is_weight]


def _activations(piece: Piece) -> list[Value]:
    ops = _layer_ops(piece)
    return [*piece.inputs, *(value for op in ops for value in op.outputs)] if ops else []


@_rule(
    "fp32",
    "error",
    basis="documented by Apple",
    message="Ops in fp32: the Neural Engine has no fp32, so they run on the CPU or GPU.",
    fix="Export with `dtype=fp16`, and keep constants within 65504.",
)
def _fp32(piece: Piece) -> int:
    return sum(
        op.type != "cast" and any(out.dtype == "fp32" for out in op.outputs)
        for op in _layer_ops(piece)
    )


@_rule(
    "integer-ops",
    "warning",
    basis="measured by others",
    message="Integer ops in a piece with layers: "
    "they run on the CPU and interrupt the Neural Engine.",
    fix="Give the embedding lookup its own piece, and compute positions and masks in the caller.",
)
def _integer_ops(piece: Piece) -> int:
    weights = {op.name for op in piece.ops if op.is_weight}

    def is_computed_integer(value: Value) -> bool:
        is_constant = value.load is not None or value.name in weights
        return value.dtype.endswith(("int32", "int16")) and not is_constant

    ops = _layer_ops(piece)
    return sum(any(map(is_computed_integer, (*op.operands, *op.outputs))) for op in ops)


@_rule(
    "rank-5",
    "warning",
    basis="Apple documents rank 5 as the limit; the cost was measured by others",
    message="Tensors of rank 5: attention without them was reported 10-15% faster.",
    fix="Pass one rank-4 cache per layer, "
    "and fold grouped queries into rows instead of repeating K and V.",
)
def _rank_5(piece: Piece) -> int:
    return sum(len(value.shape) >= 5 for value in _activations(piece))


@_rule(
    "long-axis",
    "error",
    basis="measured by others; chips from M4 on appear to allow 65536",
    message=f"Activations with an axis over {MAX_AXIS}: "
    "before M4 their ops can fall back to the CPU.",
    fix=f"Split wide linears and the head, and keep cache_size + seq_length within {MAX_AXIS}.",
)
def _long_axis(piece: Piece) -> int:
    return sum(
        any((length or 0) > MAX_AXIS for length in value.shape) for value in _activations(piece)
    )


@_rule(
    "unaligned-axis",
    "note",
    basis="documented by Apple",
    message="Activations whose last axis is not a multiple of 32: "
    "its padding wastes memory and time.",
    fix="Make seq_length and cache_size + seq_length multiples of 32. "
    "The model fixes the other widths.",
)
def _unaligned_axis(piece: Piece) -> int:
    # No norm can avoid the last axis of 1 that its reduction leaves.
    lengths = (
        value.shape[-1] for value in _activations(piece) if value.shape and value.dtype == "fp16"
    )
    return sum(length != 1 and length % AXIS_MULTIPLE != 0 for length in lengths if length)


@_rule(
    "dynamic-shape",
    "error",
    basis="documented by Apple",
    message="Inputs with a range of shapes: Core ML runs such a model on the CPU or GPU.",
    fix="Export with fixed or enumerated shapes, and pad the inputs.",
)
def _dynamic_shape(piece: Piece) -> int:
    enumerated = "enumerated_shapes" in piece.compile_specs
    return 0 if enumerated else sum(None in value.shape for value in piece.inputs)


@_rule(
    "computed-shape",
    "warning",
    basis="others found no dynamic slice on M1; Core ML's choice on later chips is unconfirmed",
    message="Tensors whose shape depends on input values: their ops may run on the CPU.",
    fix="Slice in the caller and pass the result, such as the RoPE rows, as an input.",
)
def _computed_shape(piece: Piece) -> int:
    if any(None in value.shape for value in piece.inputs):
        return 0
    return sum(None in value.shape for value in _activations(piece))


@_rule(
    "blockwise-weights",
    "error",
    basis="measured by others",
    message="Weights with a scale per block, as b4w makes: Core ML runs their layers on the CPU.",
    fix="Use one scale per output channel: `coreml_quantize=c4w` or c8w.",
)
def _blockwise_weights(piece: Piece) -> int:
    used = {value.name for op in _layer_ops(piece) if op.type != "gather" for value in op.operands}
    return sum(op.name in used and op.block_size is not None for op in piece.ops)


@_rule(
    "scaled-table",
    "error",
    basis="reported by others on macOS 26",
    message="Lookup tables joined to constant scales: "
    "the model fails to load on the Neural Engine.",
    fix="Apply the scales to the linear's output, as `coreml_quantize=lut4` does.",
)
def _scaled_table(piece: Piece) -> int:
    tables = {op.name for op in piece.ops if op.type == "constexpr_lut_to_dense"}
    scaling = (op for op in piece.ops if op.type == "constexpr_blockwise_shift_scale")
    return sum(op.inputs["data"][0].name in tables for op in scaling)


@_rule(
    "fused-attention",
    "error",
    basis="reported by others on iOS 26; later systems are untested",
    message="Fused attention ops: they gave wrong results on the Neural Engine.",
    fix="Write attention as matmul, softmax, matmul.",
)
def _fused_attention(piece: Piece) -> int:
    return sum(op.type == "scaled_dot_product_attention" for op in piece.ops)


@_rule(
    "native-activation",
    "warning",
    basis="measured by others for SiLU on an M6; GELU is assumed to be alike",
    message="Native SiLU or GELU ops: the Neural Engine's SiLU put 2 to 6% of error into an MLP.",
    fix="Write them with tanh, as this release's export does.",
)
def _native_activation(piece: Piece) -> int:
    return sum(op.type in ("silu", "gelu") for op in _layer_ops(piece))


@_rule(
    "infinite-mask",
    "warning",
    basis="documented by Apple; one outside test saw no difference",
    message="Mask constants that are -inf in fp16: the Neural Engine's softmax mishandles them.",
    fix="Mask with -30000, which stays finite even when added twice.",
)
def _infinite_mask(piece: Piece) -> int:
    loaders = {
        value.name: value.load
        for op in _layer_ops(piece)
        if op.type in _MASK_READERS
        for value in op.operands
        if value.load and value.dtype in ("fp16", "fp32") and value.size <= _LARGEST_MASK
    }
    return sum(bool((load() < -_FP16_MAX).any()) for load in loaders.values())


@_rule(
    "unguarded-norm",
    "warning",
    basis="follows from the range of fp16; whether it strikes depends on the model",
    message="Norms that square their input in fp16: "
    "a value of 256 or more overflows and spoils the output.",
    fix="Use LayerNorm on [x, -x], or divide each row by its peak first. "
    "Lowering undoes an upcast in PyTorch.",
)
def _unguarded_norm(piece: Piece) -> int:
    producers = {value.name: op for op in piece.ops for value in op.outputs}

    def ancestors(value: Value, depth: int) -> Iterator[Op]:
        op = producers.get(value.name)
        if depth and op and not op.is_product:
            yield op
            for operand in op.operands:
                yield from ancestors(operand, depth - 1)

    def is_unguarded(op: Op | None) -> bool:
        if op and op.type == "cast":
            return is_unguarded(producers.get(op.inputs["x"][0].name))
        if op is None or op.outputs[0].dtype != "fp16" or not _squares(op):
            return False
        earlier = ancestors(op.inputs["x"][0], _GUARD_DEPTH)
        return all(ancestor.type != "reduce_max" for ancestor in earlier)

    sums = (op for op in piece.ops if op.type in ("reduce_mean", "reduce_sum"))
    summed = (producers.get(op.inputs["x"][0].name) for op in sums)
    fused = (op for op in piece.ops if op.type == "reduce_sum_square")
    return sum(map(is_unguarded, [*summed, *fused]))


def _squares(op: Op) -> bool:
    if op.type == "mul":
        return op.inputs["x"] == op.inputs["y"]
    if op.type == "pow":
        exponent = op.inputs["y"][0].load
        return exponent is not None and bool((exponent() == 2).all())
    return op.type in ("square", "reduce_sum_square")


@_rule(
    "large-piece",
    "error",
    basis="documented by Apple for iPhone; measured by others on macOS 27",
    message="Pieces over 1 GB: the whole piece runs on the CPU, and Core ML does not say so.",
    fix="Divide the layers among more pieces, or quantize the weights.",
)
def _large_piece(piece: Piece) -> int:
    return piece.nbytes > MAX_PIECE_BYTES and (piece.is_compiled or bool(_layer_ops(piece)))


@_rule(
    "state",
    "warning",
    basis="seen in ExecuTorch's macOS wheel; others report that state is fragile on devices",
    message="Core ML state: the macOS wheel of ExecuTorch 1.5.1 cannot run it.",
    fix="Pass caches as inputs, and lower with take_over_mutable_buffer=False.",
)
def _state(piece: Piece) -> int:
    return len(piece.states)


@_rule(
    "shared-weights",
    "warning",
    basis="seen in ExecuTorch's macOS wheel",
    message="Pieces shared between methods: the macOS wheel of ExecuTorch 1.5.1 cannot load them.",
    fix="Set the weight sharing strategy to disabled, or export one method.",
)
def _shared_weights(piece: Piece) -> int:
    return piece.function != "main"


@_rule(
    "compute-units",
    "note",
    basis="read from the file",
    message="Pieces not set to cpu_and_ne: Core ML may use the GPU, "
    "or may not use the Neural Engine at all.",
    fix="Export with `compute_units=cpu_and_ne`.",
)
def _compute_units(piece: Piece) -> int:
    return piece.compute_units != "cpu_and_ne"


@_rule(
    "compiled-model",
    "warning",
    basis="read from the file",
    message="Pieces compiled at export: their ops cannot be read, so most rules were not checked.",
    fix="Export with the model type MODEL instead of COMPILED_MODEL, and inspect that file.",
)
def _compiled_model(piece: Piece) -> int:
    return piece.is_compiled
