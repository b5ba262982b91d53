"""Changes to the float weights that leave the logits as they are, made before any rounding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, read_head, read_layer
from ane_llama.model.devices import CPU, moved
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers import Mixer
from ane_llama.model.reference import Reference, embed
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import BLOCK_ROWS, Layer, Sublayer

# A matmul result of 32768 is inf on the Neural Engine. Row norms bound every entry in any
# rotation, and a factor of 4 is left for text that the samples did not cover.
_LIMIT = 8192
RESIDUAL = "residual"  # the stream after a layer

Activation = tuple[int, str]  # a layer's number, and a name in it


def _shrink(peak: float) -> float:
    return 2.0 ** -math.ceil(math.log2(max(peak / _LIMIT, 1)))


def is_whitened(config: ModelConfig) -> bool:
    """Whether a square matrix goes before the head. It costs little only beside a tall one."""
    return config.vocab_size >= 4 * config.dim


def bounded_activations(config: ModelConfig) -> list[Activation]:
    """Those whose peaks `Headroom` needs."""
    found = []
    for index, layer in enumerate(config.layers):
        for sublayer in layer.sublayers:
            path = sublayer.mixer.linear_path
            names = (*(path.bounded if path else ()), sublayer.mixer.writer)
            found += [(index, name) for name in names]
        found.append((index, RESIDUAL))
    return found


@dataclass(frozen=True)
class Headroom:
    """Powers of two that keep activations inside fp16."""

    peaks: Mapping[Activation, float]  # the largest row norms
    residual_scale: float

    @staticmethod
    def of(config: ModelConfig, peaks: Mapping[Activation, float]) -> "Headroom":
        in_stream = {RESIDUAL, *(mixer.writer for mixer in config.mixers())}
        largest = max(peak for (_, name), peak in peaks.items() if name in in_stream)
        return Headroom(peaks, _shrink(largest))

    def layer(self, layer: Layer, index: int) -> Layer:
        return Layer(tuple(self._sublayer(sublayer, index) for sublayer in layer.sublayers))

    def _sublayer(self, sublayer: Sublayer, index: int) -> Sublayer:
        matrices, writer = dict(sublayer.matrices), sublayer.mixer.writer
        path = sublayer.mixer.linear_path
        scale = _shrink(max(self.peaks[index, name] for name in path.bounded)) if path else 1
        if path and scale != 1:
            matrices[path.reader] = matrices[path.reader].times(scale)
            matrices[writer] = matrices[writer].map_inputs(lambda weight: weight / scale)
        if self.residual_scale != 1:
            matrices[writer] = matrices[writer].times(self.residual_scale)
        return replace(sublayer, matrices=matrices)


def _rotation_size(mixer: Mixer) -> int | None:
    return mixer.linear_path.rotation_size if mixer.linear_path else None


def has_rotated_outputs(mixer: Mixer, name: str) -> bool:
    path = mixer.linear_path
    return name == mixer.writer or bool(path and path.rotation_size and name == path.reader)


@dataclass(frozen=True)
class Rotation:
    """Orthogonal changes of basis that spread outliers."""

    residual: Tensor  # [dim, dim]
    inner: dict[int, Tensor]  # by size, for the mixers that allow one between a reader and writer

    @staticmethod
    def random(config: ModelConfig, seed: int) -> "Rotation":
        generator = torch.Generator().manual_seed(seed)

        def orthogonal(size: int) -> Tensor:
            return torch.linalg.qr(torch.randn(size, size, generator=generator)).Q

        residual = orthogonal(config.dim)
        sizes = dict.fromkeys(filter(None, map(_rotation_size, config.mixers())))
        return Rotation(residual, {size: orthogonal(size) for size in sizes})

    def rotate(self, rows: Tensor) -> Tensor:
        return rows @ self.residual

    def _rotate_inner(self, mixer: Mixer, rows: Tensor) -> Tensor:
        size = _rotation_size(mixer)
        if size is None:
            return rows
        return (rows.unflatten(-1, (-1, size)) @ self.inner[size]).flatten(-2)

    def outputs(self, mixer: Mixer, name: str, rows: Tensor) -> Tensor:
        """A linear's outputs, or their gradient, in the new basis."""
        if name == mixer.writer:
            return self.rotate(rows)
        return self._rotate_inner(mixer, rows) if has_rotated_outputs(mixer, name) else rows

    def inputs(self, mixer: Mixer, name: str, rows: Tensor) -> Tensor:
        return self._rotate_inner(mixer, rows) if name == mixer.writer else self.rotate(rows)

    def layer(self, layer: Layer) -> Layer:
        # A norm commutes with a rotation only once its gain is gone.
        sublayers = layer.folded().sublayers
        return Layer(tuple(sub.map(partial(self._matrix, sub.mixer)) for sub in sublayers))

    def _matrix(self, mixer: Mixer, name: str, matrix: Matrix) -> Matrix:
        if has_rotated_outputs(mixer, name):
            matrix = matrix.map_outputs(partial(self.outputs, mixer, name))
        return matrix.map_inputs(partial(self.inputs, mixer, name))


@dataclass(frozen=True)
class FloatWeights:
    """The weights as they go into rounding: read on demand, given headroom, and rotated."""

    checkpoint: Checkpoint
    headroom: Headroom | None = None
    rotation: Rotation | None = None
    device: torch.device = CPU  # of all that this gives, and of the rotation

    @property
    def reference(self) -> Reference:
        scale = self.headroom.residual_scale if self.headroom else 1.0
        return Reference(self.checkpoint.config, scale)

    def _into_residual(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.device).float() * self.reference.residual_scale
        return self.rotation.rotate(rows) if self.rotation else rows

    def embed(self, tokens: Tensor) -> Tensor:
        return self._into_residual(embed(Matrix(self.checkpoint.read("embedding")), tokens))

    def embedding_blocks(self) -> Iterator[Matrix]:
        for block in self.checkpoint.read("embedding").split(BLOCK_ROWS):
            yield Matrix(self._into_residual(block))

    def layer(self, index: int) -> Layer:
        layer = moved(read_layer(self.checkpoint, index), self.device)
        if self.headroom:
            layer = self.headroom.layer(layer, index)
        return self.rotation.layer(layer) if self.rotation else layer

    def head_blocks(self) -> Iterator[Matrix]:
        """With the final norm's gain folded in."""
        head = read_head(self.checkpoint)
        gain = moved(head.gain, self.device)
        for block in head.blocks:
            folded = moved(block, self.device).after_gain(gain)
            yield folded.map_inputs(self.rotation.rotate) if self.rotation else folded
