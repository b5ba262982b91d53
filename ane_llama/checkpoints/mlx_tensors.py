"""Undo what mlx-lm and mlx-vlm change in a model's tensors, which leaves Hugging Face's."""

from collections.abc import Iterable
from dataclasses import replace

from ane_llama.checkpoints.families import Family
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.tensors import HF, bare_name, role


def in_hf_layout(tensors: Iterable[StoredTensor], family: Family) -> list[StoredTensor]:
    """A model's tensors. As in mlx-lm, its convolutions tell whether the others are MLX's too."""
    tensors = list(tensors)
    if not any(map(_is_mlx_convolution, tensors)):
        return tensors
    return [from_mlx(tensor, family) for tensor in tensors]


def from_mlx(tensor: StoredTensor, family: Family) -> StoredTensor:
    if _is_mlx_convolution(tensor):
        channels, taps, _ = tensor.shape
        shape = (channels, 1, taps)
        return replace(tensor, shape=shape, load=lambda: tensor.load().reshape(shape))
    if family.mlx.whole_gains and _is_offset_gain(tensor, family):
        return replace(tensor, load=lambda: tensor.load().float() - 1)
    return tensor


def _is_mlx_convolution(tensor: StoredTensor) -> bool:
    """MLX stores a depthwise convolution as [channels, taps, 1], and PyTorch as [.., 1, taps]."""
    is_text = bare_name(tensor.name) is not None
    return is_text and len(tensor.shape) == 3 and tensor.shape[1] > 1 and tensor.shape[2] == 1


def _is_offset_gain(tensor: StoredTensor, family: Family) -> bool:
    spellings = (family.roles[name].spellings[HF] for name in family.offset_gains)
    return role(bare_name(tensor.name) or "") in spellings
