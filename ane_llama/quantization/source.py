"""The float weights as they go into rounding: read on demand, given fp16 headroom, and rotated."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.model.plain import Plain, embed
from ane_llama.model.weights import BLOCK_ROWS, Head, Layer, Matrix, read_head, read_layer
from ane_llama.quantization.headroom import Headroom
from ane_llama.quantization.rotation import Rotation


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    headroom: Headroom | None = None
    rotation: Rotation | None = None

    @property
    def plain(self) -> Plain:
        return Plain(self.checkpoint.config, self.headroom.residual_scale if self.headroom else 1.0)

    def _into_residual(self, rows: Tensor) -> Tensor:
        rows = rows.float() * self.plain.residual_scale
        return self.rotation.turn(rows) if self.rotation else rows

    def embed(self, tokens: Tensor) -> Tensor:
        return self._into_residual(embed(Matrix(self.checkpoint.read("embedding")), tokens))

    def embedding_blocks(self) -> Iterator[Matrix]:
        for block in self.checkpoint.read("embedding").split(BLOCK_ROWS):
            yield Matrix(self._into_residual(block))

    def layer(self, index: int) -> Layer:
        layer = read_layer(self.checkpoint, index)
        layer = self.headroom.apply(layer, index) if self.headroom else layer
        return self.rotation.layer(layer) if self.rotation else layer

    def head_blocks(self) -> Iterator[Matrix]:
        """With the final norm's gain folded in."""
        head = read_head(self.checkpoint)
        for block in head.blocks:
            (folded,) = Head((block,), head.gain).folded().blocks
            yield folded.map_inputs(self.rotation.turn) if self.rotation else folded
