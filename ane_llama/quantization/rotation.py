"""Orthogonal changes of basis that leave the float model's logits as they are, and spread its outliers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.config import ModelConfig
from ane_llama.model.weights import Head, Layer


@dataclass(frozen=True)
class Rotation:
    residual: Tensor  # [dim, dim]
    values: Tensor  # [head_dim, head_dim], between V and O in every head

    @staticmethod
    def random(config: ModelConfig, seed: int) -> "Rotation":
        generator = torch.Generator().manual_seed(seed)
        sizes = (config.dim, config.head_dim)
        return Rotation(*(torch.linalg.qr(torch.randn(n, n, generator=generator)).Q for n in sizes))

    def turn(self, rows: Tensor) -> Tensor:
        return rows @ self.residual

    def _turn_heads(self, rows: Tensor) -> Tensor:
        return (rows.unflatten(-1, (-1, len(self.values))) @ self.values).flatten(-2)

    def layer(self, layer: Layer) -> Layer:
        # A norm commutes with a rotation only once its gain is gone.
        layer = layer.folded().map(
            lambda name, m: m.map_outputs(self.turn) if name in ("o", "down") else m.map_inputs(self.turn)
        )
        return replace(layer, v=layer.v.map_outputs(self._turn_heads), o=layer.o.map_inputs(self._turn_heads))

    def head(self, head: Head) -> Head:
        return Head(tuple(block.map_inputs(self.turn) for block in head.folded().blocks), None)
