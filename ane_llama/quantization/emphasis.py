"""How much an error on each token counts.

A few tokens are attention's sinks. Their activations are massive, so that they would drown out the
rest, and every later token reads their values, so that an error there counts many times.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.reference import Reference
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import Sublayer

FIRST_TOKEN_FLOOR = 0.05
_OUTLIER = 12  # times the typical token's squared gradient
_TYPICAL_QUANTILE = 0.99  # tokens above it count as if they were at it
_TINY = 1e-30


def token_weights(stream: Tensor) -> Tensor:
    """What an error added to the residual stream counts for, [sequences, length, 1].

    All that follows reads the stream through a norm, so an error counts for as much less as the
    stream is longer.
    """
    lengths = torch.linalg.vector_norm(stream, dim=-1, keepdim=True).clamp(min=_TINY)
    return (lengths.median() / lengths).clamp(max=1)


def _writer_weights(
    config: ModelConfig, sublayer: Sublayer, stream: Tensor, written: Tensor
) -> Tensor:
    """The same for an error in a writer's outputs. A norm after it divides by their length."""
    weights = token_weights(stream)
    if sublayer.post_gain is None:
        return weights
    squares = written.square().sum(-1, keepdim=True) + config.dim * sublayer.post_eps(config)
    return weights * (squares.median() / squares).sqrt()


@dataclass(frozen=True)
class Observed:
    """One sublayer's pass over a chunk of the samples."""

    stream: Tensor  # after it
    activations: dict[str, Tensor]  # named as a `Watch` sees them
    weights: dict[str, Tensor]  # by linear, where its tokens do not count alike

    @staticmethod
    def of(reference: Reference, sublayer: Sublayer, x: Tensor, side: SideInputs) -> "Observed":
        mixer, seen = sublayer.mixer, dict[str, Tensor]()
        after = reference.sublayer(sublayer, x, side, seen.__setitem__)
        written = seen[mixer.writer].detach()
        weights = {
            mixer.writer: _writer_weights(reference.config, sublayer, after.detach(), written)
        }
        if not sublayer.spec.pre_norm:
            weights |= dict.fromkeys(mixer.readers(), token_weights(x.detach()))
        return Observed(after, seen, weights)

    def weighted_inputs(self, name: str) -> Tensor:
        inputs = self.activations[f"{name}.in"].detach()
        return inputs * self.weights[name] if name in self.weights else inputs


def measured_emphasis(gradients: Iterable[Tensor]) -> Tensor:
    """[sequences, length], from the gradients at the outputs of linears that share their inputs.

    Most tokens count once, since one gradient is a poor measure. An outlier counts by its own, and
    all first tokens count by their mean.
    """
    each = []
    for gradient in gradients:
        energies = torch.linalg.vector_norm(gradient, dim=-1).square().cpu()
        later = energies[:, 1:]
        typical = later.clamp(max=later.quantile(_TYPICAL_QUANTILE)).mean()
        ratios = energies / typical.clamp(min=_TINY)
        emphasis = ratios.where(ratios > _OUTLIER, 1)
        emphasis[:, 0] = ratios[:, 0].mean().clamp(min=FIRST_TOKEN_FLOOR)
        each.append(emphasis)
    return torch.stack(each).amax(0)


def unmeasured_emphasis(tokens: Tensor, first_token: float = FIRST_TOKEN_FLOOR) -> Tensor:
    emphasis = torch.ones(tokens.shape)
    emphasis[:, 0] = first_token
    return emphasis
