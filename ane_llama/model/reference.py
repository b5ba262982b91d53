"""The reference network: plain float32 functions over batches of whole sequences, [batch, tokens, dim].

Calibration and the checks run it a layer at a time. It shares only RoPE with the static network.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from ane_llama.config import ModelConfig
from ane_llama.model.rope import apply_rope, rope_tables
from ane_llama.model.weights import Head, Layer, Matrix, Weights

Watch = Callable[[str, Tensor], object]


def _unit(x: Tensor, eps: float, gain: Tensor | None) -> Tensor:
    y = x * (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + x.shape[-1] * eps).rsqrt()
    return y if gain is None else y * gain


@dataclass(frozen=True)
class Sublayer:
    """Half a layer. Its readers take the normed residual stream, `mix` joins their outputs, and its writer adds."""

    gain: Tensor | None
    readers: tuple[str, ...]
    mix: Callable[..., Tensor]
    writer: str


@dataclass(frozen=True)
class Reference:
    config: ModelConfig
    residual_scale: float = 1.0
    mask: Tensor | None = None  # which tokens each token sees; by default all up to itself

    def norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return _unit(x, self.config.norm_eps * self.residual_scale**2, gain)

    def _attend(
        self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, cache: Tensor | None = None
    ) -> Tensor:
        """Causal attention. A cache, [2, batch, kv_heads, tokens, head_dim], takes one new token last."""
        config = self.config
        q, k, v = (t.unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for t in (q, k, v))
        if layer.qk_gain is not None:
            q = _unit(q, config.norm_eps, layer.qk_gain[0])
            k = _unit(k, config.norm_eps, layer.qk_gain[-1])
        if layer.rope:
            positions = range(q.shape[2]) if cache is None else [cache.shape[3] - 1]
            cos, sin = (table.to(q.device) for table in rope_tables(config.rope, positions))
            q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        if cache is None:
            mixed = scaled_dot_product_attention(
                q, k, v, self.mask, is_causal=self.mask is None, scale=1.0, enable_gqa=True
            )
            return mixed.transpose(1, 2).flatten(2)
        largest = torch.finfo(cache.dtype).max
        cache[:, :, :, -1:] = torch.stack([k, v]).clamp_(-largest, largest)
        groups = q.reshape(len(q), config.n_kv_heads, -1, config.head_dim)
        # A cache in fp16 is widened a few sequences at a time, which then stay in the CPU's cache.
        rows = (
            max(2**19 // cache[:, 0].numel(), 1)
            if cache.is_cpu and cache.dtype != q.dtype
            else len(q)
        )
        parts = zip(groups.split(rows), cache.split(rows, 1), strict=True)
        mixed = torch.cat(
            [
                scaled_dot_product_attention(g, kv[0].float(), kv[1].float(), scale=1.0)
                for g, kv in parts
            ]
        )
        return mixed.reshape(len(q), 1, -1)

    def sublayers(self, layer: Layer, cache: Tensor | None = None) -> tuple[Sublayer, ...]:
        return (
            Sublayer(
                layer.attention_gain,
                ("q", "k", "v"),
                partial(self._attend, layer, cache=cache),
                "o",
            ),
            Sublayer(layer.ffn_gain, ("gate", "up"), lambda gate, up: silu(gate).mul_(up), "down"),
        )

    def layer(
        self, layer: Layer, x: Tensor, cache: Tensor | None = None, watch: Watch | None = None
    ) -> Tensor:
        """One layer. `watch` sees each linear's input, as `<name>.in`, and its output."""

        def apply(name: str, inputs: Tensor) -> Tensor:
            outputs = getattr(layer, name)(inputs)
            if watch:
                watch(f"{name}.in", inputs)
                watch(name, outputs)
            return outputs

        for sublayer in self.sublayers(layer, cache):
            h = self.norm(x, sublayer.gain)
            x = x + apply(
                sublayer.writer, sublayer.mix(*(apply(name, h) for name in sublayer.readers))
            )
        return x

    def logits(self, head: Head, x: Tensor) -> Tensor:
        h = self.norm(x, head.gain)
        h = head.whitening(h) if head.whitening else h
        return torch.cat([block(h) for block in head.blocks], -1)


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
