"""Weights that are published as 8-bit floats, with a scale for the tensor or for each block."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.errors import AneLlamaError

_FP8 = "F8_E4M3"
_SCALE = "_scale_inv"  # after the weight's name. Despite the name, it multiplies.
_INPUT_SCALE = ".activation_scale"  # for kernels that round the inputs to 8 bits too


def with_fp8_widened(
    tensors: Iterable[tuple[str, StoredTensor]],
) -> Iterator[tuple[str, StoredTensor]]:
    """Each such weight as floats, and without its scales."""
    listed = list(tensors)
    by_name = dict(listed)
    scaled = {n for n, tensor in listed if tensor.dtype == _FP8 and n + _SCALE in by_name}
    used_up = {name + _SCALE for name in scaled}
    used_up |= {name.removesuffix(".weight") + _INPUT_SCALE for name in scaled}
    for name, tensor in listed:
        if name in scaled:
            load = partial(_widened, tensor, by_name[name + _SCALE])
            yield name, replace(tensor, dtype="F32", load=load)
        elif name not in used_up:
            yield name, tensor


def _widened(weight: StoredTensor, stored_scales: StoredTensor) -> Tensor:
    values, scales = weight.load().float(), stored_scales.load().float()
    if scales.numel() == 1:
        return values.mul_(scales.item())
    is_matrix = values.ndim == scales.ndim == 2
    if not is_matrix or values.shape[0] % scales.shape[0] or values.shape[1] % scales.shape[1]:
        raise AneLlamaError(
            f"Tensor {stored_scales.name} in {stored_scales.file} has shape {list(scales.shape)}, "
            f"which does not divide {weight.name} into whole blocks. Use the model's BF16 copy."
        )
    rows, columns = scales.shape
    blocks = values.view(rows, len(values) // rows, columns, -1)
    return blocks.mul_(scales[:, None, :, None]).view(values.shape)
