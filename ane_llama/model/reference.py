"""The reference network: plain float32 over batches of whole sequences, [batch, tokens, dim].

Calibration and the checks run it a layer at a time. It shares only RoPE with the static network.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import Context, SideInputs, Watch, ignore
from ane_llama.model.norm import unit_norm
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import Head, Layer, Sublayer, Weights

# A `Watch` sees each linear's output by its name, its input as NAME.in, and under this name what a
# sublayer adds to the stream and the stream after that.
RESIDUAL = "residual"

Masks = Mapping[str, Tensor]  # by cache group: whether token i sees token j


@dataclass(frozen=True)
class Past:
    """For writing a token at a time: what a sublayer has kept of the tokens before `position`."""

    memory: Tensor
    position: int


def _apply(sublayer: Sublayer, name: str, inputs: Tensor, watch: Watch) -> Tensor:
    outputs = sublayer.matrices[name](inputs)
    watch(f"{name}.in", inputs)
    watch(name, outputs)
    return outputs


@dataclass(frozen=True)
class Reference:
    config: ModelConfig
    residual_scale: float = 1.0
    masks: Masks = field(default_factory=dict)  # by default a token sees what it did in training

    def norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return unit_norm(x, self.config.norm_eps * self.residual_scale**2, gain)

    def read(
        self,
        sublayer: Sublayer,
        x: Tensor,
        side: SideInputs,
        watch: Watch = ignore,
        past: Past | None = None,
    ) -> Tensor:
        """From the residual stream to the writer's input."""
        if sublayer.spec.pre_norm:
            x = self.norm(x, sublayer.gain)
        if sublayer.rotation:
            x = sublayer.rotation(x)
        mixer = sublayer.mixer
        outputs = [_apply(sublayer, name, x, watch) for name in mixer.readers()]
        context = Context(self.config, sublayer.vectors, side, self.masks, watch)
        if past is None:
            return mixer.mix(context, *outputs)
        return mixer.mix_next(context, past.memory, past.position, *outputs)

    def add(self, sublayer: Sublayer, x: Tensor, written: Tensor, watch: Watch = ignore) -> Tensor:
        """From the writer's output to the stream after the sublayer."""
        if sublayer.post_gain is not None:
            written = unit_norm(written, sublayer.post_eps(self.config), sublayer.post_gain)
        x = x + written
        watch(RESIDUAL, written)
        watch(RESIDUAL, x)
        if sublayer.stream_scale is not None:
            x = x * sublayer.stream_scale
            watch(RESIDUAL, x)
        return x

    def sublayer(
        self,
        sublayer: Sublayer,
        x: Tensor,
        side: SideInputs,
        watch: Watch = ignore,
        past: Past | None = None,
    ) -> Tensor:
        mixed = self.read(sublayer, x, side, watch, past)
        return self.add(sublayer, x, _apply(sublayer, sublayer.mixer.writer, mixed, watch), watch)

    def layer(self, layer: Layer, x: Tensor, side: SideInputs) -> Tensor:
        for sublayer in layer.sublayers:
            x = self.sublayer(sublayer, x, side)
        return x

    def logits(self, head: Head, x: Tensor) -> Tensor:
        normed = self.norm(x, head.gain)
        if head.whitening:
            normed = head.whitening(normed)
        logits = torch.cat([block(normed) for block in head.blocks], -1)
        if head.centre:
            logits += head.centre(normed)
        cap = self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def embed(embedding: Matrix, tokens: Tensor) -> Tensor:
    return embedding[tokens.flatten()].dense().unflatten(0, tokens.shape)


def final_states(weights: Weights, tokens: Tensor, masks: Masks | None = None) -> Tensor:
    reference = Reference(weights.config, weights.residual_scale, masks or {})
    x, side = embed(weights.embedding, tokens), SideInputs(tokens, weights.table)
    for layer in weights.layers:
        x = reference.layer(layer, x, side)
    return x


def reference_logits(weights: Weights, ids: Sequence[int], masks: Masks | None = None) -> Tensor:
    states = final_states(weights, torch.tensor([ids]), masks)
    return Reference(weights.config, weights.residual_scale).logits(weights.head, states)[0]
