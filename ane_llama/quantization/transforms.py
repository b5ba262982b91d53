"""Changes to the float weights that leave the model's logits as they are, made before any rounding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.config import ModelConfig
from ane_llama.model.devices import CPU, moved
from ane_llama.model.reference import Reference, embed
from ane_llama.model.weights import BLOCK_ROWS, Head, Layer, Matrix, read_head, read_layer

# A matmul result of 32768 is inf on the Neural Engine. Row norms bound every entry in any rotation, and a
# factor of 4 is left for text that the samples did not cover.
_LIMIT = 8192
TURNED_OUTPUTS = ("v", "o", "down")


def _shrink(peak: float) -> float:
    return 2.0 ** -math.ceil(math.log2(max(peak / _LIMIT, 1)))


def is_whitened(config: ModelConfig) -> bool:
    """Whether calibration puts a square matrix before the head, which costs little only beside a tall one."""
    return config.vocab_size >= 4 * config.dim


@dataclass(frozen=True)
class Headroom:
    """Powers of two that keep activations inside fp16."""

    peaks: Mapping[tuple[int, str], float]

    @property
    def residual_scale(self) -> float:
        return _shrink(
            max(peak for (_, name), peak in self.peaks.items() if name in ("o", "down", "residual"))
        )

    def apply(self, layer: Layer, index: int) -> Layer:
        v = _shrink(self.peaks[index, "v"])
        up = _shrink(max(self.peaks[index, "up"], self.peaks[index, "down.in"]))
        residual = self.residual_scale
        if v == up == residual == 1:
            return layer
        return replace(
            layer,
            v=layer.v.times(v),
            o=layer.o.map_inputs(lambda w: w / v).times(residual),
            up=layer.up.times(up),
            down=layer.down.map_inputs(lambda w: w / up).times(residual),
        )


@dataclass(frozen=True)
class Rotation:
    """Orthogonal changes of basis that spread outliers."""

    residual: Tensor  # [dim, dim]
    values: Tensor  # [head_dim, head_dim], between V and O in every head

    @staticmethod
    def random(config: ModelConfig, seed: int) -> "Rotation":
        generator = torch.Generator().manual_seed(seed)
        sizes = (config.dim, config.head_dim)
        return Rotation(*(torch.linalg.qr(torch.randn(n, n, generator=generator)).Q for n in sizes))

    def rotate(self, rows: Tensor) -> Tensor:
        return rows @ self.residual

    def _rotate_heads(self, rows: Tensor) -> Tensor:
        return (rows.unflatten(-1, (-1, len(self.values))) @ self.values).flatten(-2)

    def outputs(self, name: str, rows: Tensor) -> Tensor:
        """A linear's outputs, or their gradient, in the new basis."""
        return (
            self.rotate(rows)
            if name in ("o", "down")
            else self._rotate_heads(rows)
            if name == "v"
            else rows
        )

    def inputs(self, name: str, rows: Tensor) -> Tensor:
        return (
            rows
            if name == "down"
            else self._rotate_heads(rows)
            if name == "o"
            else self.rotate(rows)
        )

    def layer(self, layer: Layer) -> Layer:
        def rotated(name: str, matrix: Matrix) -> Matrix:
            if name in TURNED_OUTPUTS:
                matrix = matrix.map_outputs(partial(self.outputs, name))
            return matrix.map_inputs(partial(self.inputs, name))

        # A norm commutes with a rotation only once its gain is gone.
        return layer.folded().map(rotated)


@dataclass(frozen=True)
class FloatWeights:
    """The weights as they go into rounding: read on demand, given headroom, and rotated."""

    checkpoint: Checkpoint
    headroom: Headroom | None = None
    rotation: Rotation | None = None
    device: torch.device = CPU  # of all that this gives, and of the rotation

    @property
    def reference(self) -> Reference:
        return Reference(
            self.checkpoint.config, self.headroom.residual_scale if self.headroom else 1.0
        )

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
        layer = self.headroom.apply(layer, index) if self.headroom else layer
        return self.rotation.layer(layer) if self.rotation else layer

    def head_blocks(self) -> Iterator[Matrix]:
        """With the final norm's gain folded in."""
        head = read_head(self.checkpoint)
        for block in head.blocks:
            (folded,) = moved(Head((block,), head.gain), self.device).folded().blocks
            yield folded.map_inputs(self.rotation.rotate) if self.rotation else folded
