"""What a family does differently from a plain layer, folded into its weights as they are read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.checkpoints.families import family_of
from ane_llama.checkpoints.settings import Settings
from ane_llama.model.mixers import Attention
from ane_llama.model.spec import ModelConfig


@dataclass(frozen=True)
class Folding:
    factors: dict[str, float]  # by role; a bias goes with its matrix
    head_dim: int
    rotary_dim: int  # RoPE rotates this many of a head's channels, the first ones
    amplitude: float  # of those channels, where they are not all
    amplified: tuple[str, ...]  # the roles that carry it: those just before RoPE
    offset_gains: tuple[str, ...]  # see `Family`
    gated_queries: bool  # each head's rows of Q are followed by those of its gate

    @staticmethod
    def of(settings: Settings, config: ModelConfig) -> "Folding":
        multipliers, head_dim = settings.multipliers, 2 * len(config.rope.frequencies)
        queries, keys = ("q_norm", "k_norm") if settings.extras.get("q_norm") else ("q", "k")
        factors = {"embedding": multipliers.embedding, "norm": multipliers.logits}
        factors |= {mixer.writer: multipliers.residual for mixer in config.mixers()}
        if multipliers.attention is not None:
            factors[queries] = multipliers.attention * head_dim**0.5
        rotary_dim = settings.rope.width(head_dim)
        return Folding(
            {role: factor for role, factor in factors.items() if factor != 1},
            head_dim,
            rotary_dim,
            amplitude=1.0 if rotary_dim == head_dim else settings.rope.amplitude,
            amplified=(queries, keys),
            offset_gains=family_of(settings).offset_gains,
            gated_queries=any(isinstance(m, Attention) and m.gated for m in config.mixers()),
        )

    def apply(self, role: str, tensor: Tensor, follows_rope: bool) -> Tensor:
        role = role.removesuffix(".bias")
        if role in self.offset_gains:
            tensor = tensor.float() + 1
        if role in self.factors:
            tensor = tensor.float().mul_(self.factors[role])
        if role == "q" and self.gated_queries:
            queries, gates = tensor.unflatten(0, (-1, 2, self.head_dim)).unbind(1)
            return torch.cat([gates.flatten(0, 1), self._paired(role, queries.flatten(0, 1))])
        return self._paired(role, tensor) if follows_rope else tensor

    def _paired(self, role: str, tensor: Tensor) -> Tensor:
        """The network pairs channel i with i + head_dim / 2, so each half gets both kinds."""
        if self.rotary_dim == self.head_dim:
            return tensor
        heads = tensor.float().unflatten(0, (-1, self.head_dim))
        rotary, still = heads.split([self.rotary_dim, self.head_dim - self.rotary_dim], 1)
        if role in self.amplified:
            rotary = rotary * self.amplitude
        halves = [rotary.unflatten(1, (2, -1)), still.unflatten(1, (2, -1))]
        return torch.cat(halves, 2).flatten(0, 2)
