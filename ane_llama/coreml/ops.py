"""MIL's ops in torch, and when their results overflow. Parameters carry MIL's names.

The caller rounds each result to its dtype. On fp16 tensors torch's elementwise kernels and softmax compute in fp32
and round once, so only ops of several stages widen their operands here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# These parameters arrive as tensors, and all others as Python numbers, strings and lists.
TENSOR_PARAMETERS = frozenset(
    {"x", "y", "a", "b", "cond", "values", "indices", "weight", "bias", "gamma", "beta"}
    | {"data", "scale", "offset", "lut", "query", "key", "value", "attn_mask"}
)
Ints = Sequence[int]


def _dequantize(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    blocked = [
        n
        for size, count in zip(data.shape, scale.shape, strict=True)
        for n in (count, size // count)
    ]
    per_block = [n for count in scale.shape for n in (count, 1)]
    weight = data.reshape(blocked).to(scale.dtype, copy=True)
    if offset is not None:
        weight -= offset.reshape(per_block)
    return weight.mul_(scale.reshape(per_block)).reshape(data.shape)


def _look_up(indices: Tensor, lut: Tensor) -> Tensor:
    """Each block of the indices has a table of its own."""
    *counts, entries, vector = lut.shape
    if vector != 1:
        raise NotImplementedError("the emulator has no tables of vectors")
    blocked = [
        n for size, count in zip(indices.shape, counts, strict=True) for n in (count, size // count)
    ]
    starts = torch.arange(0, lut.numel(), entries, dtype=torch.int32).view(
        [n for count in counts for n in (count, 1)]
    )
    return (
        lut.flatten()
        .index_select(0, (indices.reshape(blocked) + starts).flatten())
        .view(indices.shape)
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


def _matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x, y = x.float(), y.float()
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.float()
    return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), attn_mask)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Ints | None = None, keep_dims: bool = False) -> Tensor:
        wide = x.float() if x.is_floating_point() else x
        return reduce(wide, dim=tuple(range(x.ndim) if axes is None else axes), keepdim=keep_dims)

    return run


def _gather(
    x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    if batch_dims:
        raise NotImplementedError("the emulator has no batched gather")
    axis %= x.ndim
    flat = indices.flatten().long()
    if len(outside := flat[(flat < 0) | (flat >= x.shape[axis])]):
        raise IndexError(f"index {int(outside[0])} is outside a table of {x.shape[axis]} rows")
    rows = x.index_select(axis, flat)
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _concat(values: Sequence[Tensor], axis: int, interleave: bool = False) -> Tensor:
    if interleave:
        axis %= values[0].ndim
        return torch.stack(list(values), axis + 1).flatten(axis, axis + 1)
    return torch.cat([torch.atleast_1d(value) for value in values], axis)


def _split(
    x: Tensor, axis: int, num_splits: int = 1, split_sizes: Ints | None = None
) -> tuple[Tensor, ...]:
    return x.split(list(split_sizes) if split_sizes else x.shape[axis] // num_splits, axis)


def _slice(
    x: Tensor,
    begin: Ints,
    end: Ints,
    stride: Ints = (),
    begin_mask: Ints = (),
    end_mask: Ints = (),
    squeeze_mask: Ints = (),
) -> Tensor:
    index: list[int | slice] = []
    for axis in range(x.ndim):
        start = 0 if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        step = stride[axis] if stride else 1
        index.append(start if squeeze_mask and squeeze_mask[axis] else slice(start, stop, step))
    return x[tuple(index)]


def _reshape(x: Tensor, shape: Ints) -> Tensor:
    # A 0 keeps the length of the input's axis, counted from the right.
    return x.reshape([length or x.shape[axis - len(shape)] for axis, length in enumerate(shape)])


def _expand_dims(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _layer_norm(
    x: Tensor,
    axes: Ints,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    named = sorted(axis % x.ndim for axis in axes)
    last, sizes = list(range(x.ndim - len(named), x.ndim)), [x.shape[axis] for axis in named]
    gamma, beta = (None if t is None else t.float().reshape(sizes) for t in (gamma, beta))
    return F.layer_norm(x.float().movedim(named, last), sizes, gamma, beta, epsilon).movedim(
        last, named
    )


# Finite operands give these a finite result, so they need no overflow check.
BOUNDED: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x.abs(),
    "clip": lambda x, alpha, beta: x.clamp(float(alpha), float(beta)),
    "concat": _concat,
    "equal": lambda x, y: x == y,
    "expand_dims": _expand_dims,
    "gather": _gather,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "identity": lambda x: x,
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: torch.minimum(x, y),
    "reduce_max": _reduction(torch.amax),
    "reduce_mean": _reduction(torch.mean),
    "reshape": _reshape,
    "select": lambda cond, a, b: torch.where(cond, a, b),
    "shape": lambda x: torch.tensor(x.shape),
    "sigmoid": lambda x: x.sigmoid(),
    "silu": lambda x: F.silu(x),
    "slice_by_index": _slice,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "split": _split,
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(tuple(axes)),
    "stack": lambda values, axis: torch.stack(values, axis),
    "tanh": lambda x: x.tanh(),
    "tile": lambda x, reps: x.repeat(reps),
    "transpose": lambda x, perm: x.permute(perm),
}

OPS: dict[str, Callable[..., Any]] = BOUNDED | {
    "add": lambda x, y: x + y,
    "cast": lambda x, dtype: x,
    "constexpr_blockwise_shift_scale": _dequantize,
    "constexpr_lut_to_dense": _look_up,
    "exp": lambda x: x.exp(),
    "layer_norm": _layer_norm,
    "linear": _linear,
    "matmul": _matmul,
    "mul": lambda x, y: x * y,
    "pow": lambda x, y: x.float() ** y.float(),
    "real_div": lambda x, y: x / y,
    "reduce_l2_norm": _reduction(torch.linalg.vector_norm),
    "reduce_sum": _reduction(torch.sum),
    "rsqrt": lambda x, epsilon=1e-12: (x.float() + epsilon).rsqrt(),
    "scaled_dot_product_attention": _attention,
    "sqrt": lambda x: x.sqrt(),
    "square": lambda x: x * x,
    "sub": lambda x, y: x - y,
}


_PRODUCT_CEILING = 32768
_SLICE_CEILING = 4094


def find_overflow(
    op_type: str, arguments: Mapping[str, Any], results: Sequence[Tensor]
) -> str | None:
    """Describes an overflow, in the dtype or at the lower ceilings of some Neural Engines, if there is one."""
    result = results[0]
    if not result.is_floating_point():
        return None
    half = result.dtype == torch.float16
    if op_type in BOUNDED:
        for part in _offset_parts(op_type, arguments, results) if half else ():
            if _peak(part) > _SLICE_CEILING and (peak := _finite_peak(part)) > _SLICE_CEILING:
                return (
                    f"it passes {peak:g} through a last-axis slice with a nonzero start, where the Neural "
                    f"Engine of M1 and M2 chips is reported to turn values above {_SLICE_CEILING} into inf"
                )
        return None
    peak = _peak(result)
    if not math.isfinite(peak):
        # An infinite operand, such as a mask of -inf, was put there on purpose or by the caller.
        operands = (value for value in arguments.values() if isinstance(value, Tensor))
        if all(value.isfinite().all() for value in operands):
            return f"finite inputs give {peak} in {'fp16' if half else 'fp32'}"
    elif half and peak >= _PRODUCT_CEILING and op_type in ("linear", "matmul"):
        return (
            f"its result reaches {peak:g}, and the Neural Engine of M1 chips is reported to turn "
            f"matrix products of {_PRODUCT_CEILING} or more into inf"
        )
    return None


def _offset_parts(
    op_type: str, arguments: Mapping[str, Any], results: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The results that are cut from the last axis at a nonzero start."""
    if op_type == "split" and arguments["axis"] in (-1, arguments["x"].ndim - 1):
        return results[1:]
    if op_type == "slice_by_index" and not arguments.get("begin_mask", [False])[-1]:
        begin = arguments["begin"][-1]
        if begin != 0 and begin > -arguments["x"].shape[-1]:
            return results
    return ()


def _peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-low.item(), high.item())


def _finite_peak(tensor: Tensor) -> float:
    return _peak(tensor.nan_to_num(0, 0, 0))
