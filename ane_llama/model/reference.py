"""The reference network: plain float32 over batches of whole sequences, [batch, tokens, dim].

Calibration and the checks run it a layer at a time. It shares only RoPE with the static network.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import Context
from ane_llama.model.norm import unit_norm
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import Head, Layer, Sublayer, Weights

# Sees each linear's output by its name, and its input as NAME.in.
Watch = Callable[[str, Tensor], object]


@dataclass(frozen=True)
class Past:
    """For writing a token at a time: what a sublayer has kept of the tokens before `position`."""

    memory: Tensor
    position: int


def _apply(sublayer: Sublayer, name: str, inputs: Tensor, watch: Watch | None) -> Tensor:
    outputs = sublayer.matrices[name](inputs)
    if watch:
        watch(f"{name}.in", inputs)
        watch(name, outputs)
    return outputs


@dataclass(frozen=True)
class Reference:
    config: ModelConfig
    residual_scale: float = 1.0
    mask: Tensor | None = None  # which tokens each token sees; by default all up to itself

    def norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return unit_norm(x, self.config.norm_eps * self.residual_scale**2, gain)

    def read(
        self, sublayer: Sublayer, x: Tensor, watch: Watch | None = None, past: Past | None = None
    ) -> Tensor:
        """From the residual stream to the writer's input."""
        mixer, normed = sublayer.mixer, self.norm(x, sublayer.gain)
        outputs = [_apply(sublayer, name, normed, watch) for name in mixer.readers()]
        context = Context(self.config, sublayer.vectors, self.mask)
        if past is None:
            return mixer.mix(context, *outputs)
        return mixer.mix_next(context, past.memory, past.position, *outputs)

    def sublayer(
        self, sublayer: Sublayer, x: Tensor, watch: Watch | None = None, past: Past | None = None
    ) -> Tensor:
        mixed = self.read(sublayer, x, watch, past)
        return x + _apply(sublayer, sublayer.mixer.writer, mixed, watch)

    def layer(self, layer: Layer, x: Tensor) -> Tensor:
        for sublayer in layer.sublayers:
            x = self.sublayer(sublayer, x)
        return x

    def logits(self, head: Head, x: Tensor) -> Tensor:
        normed = self.norm(x, head.gain)
        if head.whitening:
            normed = head.whitening(normed)
        logits = torch.cat([block(normed) for block in head.blocks], -1)
        return logits.add_(head.centre(normed)) if head.centre else logits


def embed(embedding: Matrix, tokens: Tensor) -> Tensor:
    return embedding[tokens.flatten()].dense().unflatten(0, tokens.shape)


def final_states(weights: Weights, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
    reference = Reference(weights.config, weights.residual_scale, mask)
    x = embed(weights.embedding, tokens)
    for layer in weights.layers:
        x = reference.layer(layer, x)
    return x


def reference_logits(weights: Weights, ids: Sequence[int], mask: Tensor | None = None) -> Tensor:
    """`mask[i, j]` says whether token i sees token j. By default it sees all up to itself."""
    states = final_states(weights, torch.tensor([ids]), mask)
    return Reference(weights.config, weights.residual_scale).logits(weights.head, states)[0]
