"""What a family does differently from a plain layer, folded into its weights as they are read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints.settings import Settings
from ane_llama.model.spec import ModelConfig


@dataclass(frozen=True)
class Folding:
    factors: dict[str, float]  # by role; a bias goes with its matrix
    head_dim: int
    rotary_dim: int  # RoPE rotates this many of a head's channels, the first ones
    amplitude: float  # of those channels, where they are not all

    @staticmethod
    def of(settings: Settings, config: ModelConfig) -> "Folding":
        multipliers, head_dim = settings.multipliers, config.head_dim
        factors = {"embedding": multipliers.embedding, "norm": multipliers.logits}
        factors |= {mixer.writer: multipliers.residual for mixer in config.mixers()}
        if multipliers.attention is not None:
            queries = "q_norm" if settings.extras.get("q_norm") else "q"
            factors[queries] = multipliers.attention * head_dim**0.5
        rotary_dim = settings.rope.width(head_dim)
        return Folding(
            {role: factor for role, factor in factors.items() if factor != 1},
            head_dim,
            rotary_dim,
            1.0 if rotary_dim == head_dim else settings.rope.amplitude,
        )

    def apply(self, role: str, tensor: Tensor, follows_rope: bool) -> Tensor:
        factor = self.factors.get(role.removesuffix(".bias"))
        if factor:
            tensor = tensor.float().mul_(factor)
        if self.rotary_dim == self.head_dim or not follows_rope:
            return tensor
        # The network pairs channel i with i + head_dim / 2, so each half gets half of both kinds.
        heads = tensor.float().unflatten(0, (-1, self.head_dim))
        rotary, still = heads.split([self.rotary_dim, self.head_dim - self.rotary_dim], 1)
        halves = [rotary.unflatten(1, (2, -1)) * self.amplitude, still.unflatten(1, (2, -1))]
        return torch.cat(halves, 2).flatten(0, 2)
