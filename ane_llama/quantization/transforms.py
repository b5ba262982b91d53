"""Changes to the float weights that leave the logits as they are, made before any rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, read_head, read_layer
from ane_llama.model.devices import CPU, moved
from ane_llama.model.matrix import Matrix
from ane_llama.model.reference import Reference, embed
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import BLOCK_ROWS, Layer
from ane_llama.quantization.headroom import Headroom
from ane_llama.quantization.rotation import Rotation


def is_whitened(config: ModelConfig) -> bool:
    """Whether a square matrix goes before the head. It costs little only beside a tall one."""
    return config.vocab_size >= 4 * config.dim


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
