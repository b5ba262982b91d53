"""What a family does differently from Llama, folded into its weights so that the network need not know of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.tensors import ROLES, role


@dataclass(frozen=True)
class Folding:
    factors: dict[str, float]  # by role; a bias goes with its matrix
    head_dim: int
    turning: int  # of a head's channels, the first ones, that RoPE turns
    amplitude: float  # of those channels, where they are not all

    @staticmethod
    def of(settings: Settings, head_dim: int) -> "Folding":
        multipliers, rope = settings.multipliers, settings.rope
        factors = {
            "embedding": multipliers.embedding,
            "q": 1.0 if multipliers.attention is None else multipliers.attention * head_dim**0.5,
            "o": multipliers.residual,
            "down": multipliers.residual,
            "norm": multipliers.logits,
        }
        if multipliers.attention is not None and settings.extras.get("q_norm"):
            factors["q_norm"] = factors.pop("q")
        turning = rope.width(head_dim)
        return Folding(
            {k: x for k, x in factors.items() if x != 1},
            head_dim,
            turning,
            1.0 if turning == head_dim else rope.amplitude,
        )

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if factor := self.factors.get(role(name).removesuffix(".bias")):
            tensor = tensor.float().mul_(factor)
        if self.turning == self.head_dim or not ROLES[role(name)].follows_rope:
            return tensor
        # The network pairs channel i with i + head_dim / 2, so each half gets half of both kinds of channel.
        heads = tensor.float().unflatten(0, (-1, self.head_dim))
        turning, still = (
            part.unflatten(1, (2, -1))
            for part in heads.split([self.turning, self.head_dim - self.turning], 1)
        )
        return torch.cat([turning * self.amplitude, still], 2).flatten(0, 2)
