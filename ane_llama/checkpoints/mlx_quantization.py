"""MLX's quantized matrices, read as floats.

A matrix is stored as `weight`, with each row's codes packed from the lowest bit up, and `scales`,
with one for each group of columns. Integer codes also have `biases`, one for each group.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.settings import Keys
from ane_llama.checkpoints.tensors import bare_name
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json

_KEYS = ("quantization", "quantization_config")
_PACKED, _WORD_BITS = "U32", 32
_BYTE_BITS = 8
_BLOCK_VALUES = 2**22  # unpacked at a time
# A larger matrix is rounded to its scales' type, as MLX rounds every embedding that it looks up.
_MOST_FP32_VALUES = 2**30
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the 4-bit floats; the top bit is the sign
_E8M0_BIAS = 127

Decode = Callable[[Tensor], Tensor]


def _e2m1(codes: Tensor) -> Tensor:
    sizes = torch.tensor(_E2M1)
    return torch.cat([sizes, -sizes])[codes.int()]


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _e8m0(codes: Tensor) -> Tensor:
    return torch.exp2(codes.float() - _E8M0_BIAS)


@dataclass(frozen=True)
class _Mode:
    value: Decode
    scale: Decode
    bits: tuple[int, ...]
    group_size: int  # where none is stated


_AFFINE = "affine"
_MODES = {
    _AFFINE: _Mode(Tensor.float, Tensor.float, (1, 2, 3, 4, 5, 6, 8), 64),
    "mxfp4": _Mode(_e2m1, _e8m0, (4,), 32),
    "mxfp8": _Mode(_e4m3, _e8m0, (8,), 32),
    "nvfp4": _Mode(_e2m1, _e4m3, (4,), 16),
}


def unpack(words: Tensor, bits: int) -> Tensor:
    """uint8 codes. One may straddle two words, but eight always fill `bits` whole bytes."""
    runs = words.view(torch.uint8).unflatten(1, (-1, bits))
    codes = []
    for first_bit in range(0, _BYTE_BITS * bits, bits):
        byte, shift = divmod(first_bit, _BYTE_BITS)
        code = runs[..., byte] >> shift
        if shift + bits > _BYTE_BITS:
            code |= runs[..., byte + 1] << (_BYTE_BITS - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(1)


@dataclass(frozen=True)
class _Matrix:
    words: StoredTensor
    scales: StoredTensor
    biases: StoredTensor | None
    mode: str
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.scales.shape[1] * self.group_size

    @property
    def bits(self) -> int:
        """As in mlx-lm, from the shapes: mixed recipes do not always list their exceptions."""
        return self.words.shape[1] * _WORD_BITS // self.shape[1]

    def fits(self) -> bool:
        words, scales = self.words.shape, self.scales.shape
        if len(words) != 2 or len(scales) != 2 or words[0] != scales[0] or 0 in scales:
            return False
        if self.bits not in _MODES[self.mode].bits or self.shape[1] % _BYTE_BITS:
            return False
        if self.bits * self.shape[1] != words[1] * _WORD_BITS:
            return False
        if self.mode == _AFFINE:
            return self.biases is not None and self.biases.shape == scales
        return self.biases is None and self.scales.dtype == "U8"

    def as_floats(self) -> StoredTensor:
        kind = f"{self.bits}-bit" if self.mode == _AFFINE else self.mode
        name, file = self.words.name, self.words.file
        return StoredTensor(name, file, self.shape, "F32", self._load, f"MLX {kind}")

    def _load(self) -> Tensor:
        mode, words, scales = _MODES[self.mode], self.words.load(), self.scales.load()
        biases = self.biases.load() if self.biases else None
        narrow = scales.dtype if scales.is_floating_point() else torch.bfloat16
        is_large = math.prod(self.shape) > _MOST_FP32_VALUES
        values = torch.empty(self.shape, dtype=narrow if is_large else torch.float32)
        block_rows = max(_BLOCK_VALUES // self.shape[1], 1)
        for start in range(0, len(values), block_rows):
            rows = slice(start, start + block_rows)
            groups = mode.value(unpack(words[rows], self.bits)).unflatten(1, (-1, self.group_size))
            groups *= mode.scale(scales[rows])[..., None]
            if biases is not None:
                groups += biases[rows, :, None]
            values[rows] = groups.flatten(1)
        return values


def quantized_as(tensors: Iterable[StoredTensor]) -> str | None:
    """The type of most of those that were quantized."""
    kinds = Counter(tensor.dequantized_from for tensor in tensors if tensor.dequantized_from)
    return kinds.most_common(1)[0][0] if kinds else None


def dequantized(tensors: Iterable[StoredTensor], params: Path | None = None) -> list[StoredTensor]:
    """With one float tensor in place of each quantized matrix's two or three.

    The config.json beside them says how they were quantized, or else `params`.
    """
    tensors = list(tensors)
    by_name = {tensor.name: tensor for tensor in tensors}
    in_text_model = [tensor for tensor in tensors if bare_name(tensor.name)]
    packed = [t for t in in_text_model if t.dtype == _PACKED and _sibling(t, "scales") in by_name]
    if not packed:
        return tensors
    path = named(packed[0].file.parent, "config.json") or params
    config = Keys(str(path or "its folder"), read_json(path) if path else {})
    floats = {words.name: _matrix(words, by_name, config).as_floats() for words in packed}
    parts = {_sibling(words, leaf) for words in packed for leaf in ("scales", "biases")}
    return [floats.get(tensor.name, tensor) for tensor in tensors if tensor.name not in parts]


def _module(words: StoredTensor) -> str:
    return words.name.removesuffix(".weight")


def _sibling(words: StoredTensor, leaf: str) -> str:
    return f"{_module(words)}.{leaf}"


def _matrix(words: StoredTensor, by_name: Mapping[str, StoredTensor], config: Keys) -> _Matrix:
    scales, biases = by_name[_sibling(words, "scales")], by_name.get(_sibling(words, "biases"))
    matrix = _Matrix(words, scales, biases, *_mode_and_group_size(words, config))
    if not matrix.fits():
        parts = (part for part in (words, scales, biases) if part)
        shapes = ", ".join(f"{part.name} {list(part.shape)}" for part in parts)
        raise AneLlamaError(
            f"{words.file} holds {shapes}, which is not a matrix in MLX's {matrix.mode} mode with "
            f"groups of {matrix.group_size}, as {config.source} says. Give the config and weights "
            "of one model."
        )
    return matrix


def _mode_and_group_size(words: StoredTensor, config: Keys) -> tuple[str, int]:
    stated: Any = next((config.values[key] for key in _KEYS if key in config), None)
    if not isinstance(stated, Mapping):
        raise AneLlamaError(
            f"Tensor {words.name} in {words.file} is quantized by MLX, but {config.source} has "
            f'no "{_KEYS[0]}" to say how. Give the config.json that was saved with it.'
        )
    own = stated.get(_module(words))
    keys = Keys(config.source, own if isinstance(own, Mapping) else stated)
    keys.screen({"mode": tuple(_MODES)})
    mode = keys.values.get("mode") or _AFFINE
    return mode, keys.optional_size("group_size") or _MODES[mode].group_size
