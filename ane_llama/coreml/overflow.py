"""When an op's result overflows: in its dtype, or at the lower ceilings of some Neural Engines."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ane_llama.coreml.ops import BOUNDED

_PRODUCT_CEILING = 32768
_SLICE_CEILING = 4094


def find_overflow(
    op_type: str, arguments: Mapping[str, Any], results: Sequence[Tensor]
) -> str | None:
    """Describes the overflow, if there is one."""
    result = results[0]
    if not result.is_floating_point():
        return None
    is_fp16 = result.dtype == torch.float16
    if op_type in BOUNDED:
        return _slice_overflow(_offset_slices(op_type, arguments, results)) if is_fp16 else None

    peak = _peak(result)
    if not math.isfinite(peak):
        # An infinite operand, such as a mask of -inf, was put there on purpose or by the caller.
        operands = (value for value in arguments.values() if isinstance(value, Tensor))
        if all(value.isfinite().all() for value in operands):
            return f"finite inputs give {peak} in {'fp16' if is_fp16 else 'fp32'}"
    elif is_fp16 and peak >= _PRODUCT_CEILING and op_type in ("linear", "matmul"):
        return (
            f"its result reaches {peak:g}, and the Neural Engine of M1 chips is reported to turn "
            f"matrix products of {_PRODUCT_CEILING} or more into inf"
        )
    return None


def _offset_slices(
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


def _slice_overflow(slices: Sequence[Tensor]) -> str | None:
    for values in slices:
        peak = _peak(values)
        if not math.isfinite(peak):  # what was infinite before the slice is not its fault
            peak = _peak(values.nan_to_num(0, 0, 0))
        if peak > _SLICE_CEILING:
            return (
                f"it passes {peak:g} through a last-axis slice with a nonzero start, where the "
                "Neural Engine of M1 and M2 chips is reported to turn values above "
                f"{_SLICE_CEILING} into inf"
            )
    return None


def _peak(tensor: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-low.item(), high.item())
