"""MIL's ops in torch. Parameters carry MIL's names.

The caller rounds each result to its dtype. On fp16 tensors torch's elementwise kernels and softmax
compute in fp32 and round once, so only ops of several stages widen their operands here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ane_llama.model.products import linear

# These parameters arrive as tensors, and all others as Python numbers, strings and lists.
TENSOR_PARAMETERS = frozenset(
    {"x", "y", "a", "b", "cond", "values", "indices", "weight", "bias", "gamma", "beta"}
    | {"data", "scale", "offset", "lut", "query", "key", "value", "attn_mask"}
)
Ints = Sequence[int]


def _in_blocks(data: Tensor, counts: Ints) -> Tensor:
    """Each axis becomes two: its blocks, and the places in a block."""
    shape = []
    for length, count in zip(data.shape, counts, strict=True):
        shape += [count, length // count]
    return data.reshape(shape)


def _dequantize(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    counts = scale.shape
    weight = _in_blocks(data, counts).to(scale.dtype, copy=True)
    if offset is not None:
        weight -= _in_blocks(offset, counts)
    return weight.mul_(_in_blocks(scale, counts)).reshape(data.shape)


def _look_up(indices: Tensor, lut: Tensor) -> Tensor:
    """Each block of the indices has a table of its own."""
    *counts, entries, vector = lut.shape
    if vector != 1:
        raise NotImplementedError("the emulator has no tables of vectors")
    table_starts = torch.arange(0, lut.numel(), entries, dtype=torch.int32).view(counts)
    places = _in_blocks(indices, counts) + _in_blocks(table_starts, counts)
    return lut.flatten().index_select(0, places.flatten()).view(indices.shape)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x.float(), weight.float(), None if bias is None else bias.float())


def _matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    if transpose_x and x.ndim > 1:
        x = x.mT
    if transpose_y and y.ndim > 1:
        y = y.mT
    return x.float() @ y.float()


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
    outside = flat[(flat < 0) | (flat >= x.shape[axis])]
    if len(outside):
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
    last = list(range(x.ndim - len(named), x.ndim))
    sizes = [x.shape[axis] for axis in named]
    gamma, beta = (None if t is None else t.float().reshape(sizes) for t in (gamma, beta))
    normed = F.layer_norm(x.float().movedim(named, last), sizes, gamma, beta, epsilon)
    return normed.movedim(last, named)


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
    "relu": lambda x: x.relu(),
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
