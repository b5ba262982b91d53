"""Grouped-query attention with RoPE. Its state is a K/V cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ane_llama.config import AXIS_MULTIPLE, GLOBAL, LOCAL
from ane_llama.model.builder import Builder
from ane_llama.model.interface import MASKED, CacheGroup, TensorSpec
from ane_llama.model.mixers.base import (
    Context,
    LinearPath,
    Matrices,
    Mixer,
    Shape,
    Shrink,
    StaticMixer,
    Vectors,
)
from ane_llama.model.mixers.static_attention import StaticAttention, norm_eps
from ane_llama.model.norm import EPS_COLUMNS, as_gain, unit_norm
from ane_llama.model.rope import apply_rope, query_scales, rope_tables

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

_CACHED_VALUES = 2**19  # a block of K or V this large stays in the CPU's cache


def within_window(length: int, window: int | None) -> Tensor:
    """Whether token i sees token j."""
    return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))


@dataclass(frozen=True)
class Attention(Mixer):
    n_heads: int
    n_kv_heads: int
    head_dim: int
    group: str = GLOBAL
    rotated: bool = True  # by its group's RoPE
    qk_norm: bool | None = False  # on each head, before RoPE. Older files do not record it.
    joint_norm: bool = False  # in its place, one over all of Q and one over all of K
    v_norm: bool = False  # on each head, with no gain
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    gated: bool = False  # the first half of Q's rows gives a sigmoid gate on the output
    v_from_k: bool = False  # K's projection gives V too
    kv_from: int | None = None  # an earlier layer, whose K and V it reads in place of its own
    lends_kv: bool = False  # it is such a layer, and the last of its group

    kind = "attention"
    takes_any_rows = True
    writer = "o"
    # `qk_gain` is [heads of Q and K, 1, head_dim]. `reader_scale` is on all that a norm follows.
    vector_names = ("qk_gain", "q_gain", "k_gain", "reader_scale")
    fuses_readers = True

    @property
    def linear_path(self) -> LinearPath | None:  # type: ignore[override]
        if self.v_norm or self.v_from_k or self.lends_kv or self.kv_from is not None:
            return None
        return LinearPath("v", bounded=("v",), rotation_size=None if self.gated else self.head_dim)

    @property
    def gates_output(self) -> bool:  # type: ignore[override]
        return self.gated

    @property
    def heads_per_kv(self) -> int:
        return self.n_heads // self.n_kv_heads

    @property
    def own_kv_heads(self) -> int:
        return self.n_kv_heads if self.kv_from is None else 0

    def readers(self) -> dict[str, int]:
        queries = {"q": self.mixed_width() * (2 if self.gated else 1)}
        if self.kv_from is not None:
            return queries
        return queries | dict.fromkeys("k" if self.v_from_k else "kv", self._kv_width)

    @property
    def _kv_width(self) -> int:
        return self.n_kv_heads * self.head_dim

    def mixed_width(self) -> int:
        return self.n_heads * self.head_dim

    def reader_groups(self) -> tuple[tuple[str, ...], ...]:
        """Every token reads the first one's value, so that error counts many times."""
        return (("q", "k"), ("v",)) if "v" in self.readers() else super().reader_groups()

    def vector_shapes(self) -> dict[str, Shape]:
        if self.joint_norm:
            return {"q_norm": (self.mixed_width(),), "k_norm": (self._kv_width,)}
        normed = [name for name in "qk" if self.qk_norm and name in self.readers()]
        return {f"{name}_norm": (self.head_dim,) for name in normed}

    def prepare(self, matrices: Matrices, vectors: Vectors) -> tuple[Matrices, Vectors]:
        """The queries carry the scale of the scores."""
        scale = self.scale or self.head_dim**-0.5
        if not vectors:
            return {**matrices, "q": matrices["q"].times(scale)}, {}
        q_gain = as_gain(vectors["q_norm"]) * scale
        if self.joint_norm:
            return matrices, {"q_gain": q_gain, "k_gain": as_gain(vectors["k_norm"])}
        gains = [q_gain.expand(self.n_heads, 1, -1)]
        if self.own_kv_heads:
            gains.append(as_gain(vectors["k_norm"]).expand(self.n_kv_heads, 1, -1))
        return matrices, {"qk_gain": torch.cat(gains)}

    def watched(self) -> tuple[str, ...]:
        """The readers that a norm follows. Scaling Q would scale its gate too."""
        if self.gated or not (self.qk_norm or self.joint_norm):
            return ()
        return tuple(name for name in self.readers() if name != "v" or self.v_norm)

    def with_headroom(
        self, matrices: Matrices, vectors: Vectors, shrink: Shrink
    ) -> tuple[Matrices, Vectors]:
        scale = shrink(self.watched(), 1)
        if scale == 1:
            return matrices, vectors
        scaled = {name: matrices[name].times(scale) for name in self.watched()}
        return {**matrices, **scaled}, {**vectors, "reader_scale": torch.tensor(scale)}

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        """A ring of `window - 1` tokens holds all that its layers can see, so it needs no sinks."""
        rope, window = config.ropes[self.group], config.windows.get(self.group)
        is_ring = window is not None and (self.group == LOCAL or slots >= window)
        if window and is_ring:
            slots = min(slots, -(-window // AXIS_MULTIPLE) * AXIS_MULTIPLE)
        return {self.group: CacheGroup(slots, rope, window, config.trained_length, not is_ring)}

    def _heads(
        self, context: Context, read: Sequence[Tensor], positions: Sequence[int]
    ) -> dict[str, Tensor]:
        """Q, and any K and V, each [batch, heads, tokens, head_dim], after their norms and RoPE."""
        vectors, rope = context.vectors, context.config.ropes[self.group]
        eps = norm_eps(context.config, vectors)
        rows = dict(zip(self.readers(), read, strict=True))
        rows["q"] = rows["q"][..., -self.mixed_width() :]
        if self.v_from_k and "k" in rows:
            rows["v"] = rows["k"]
        scored = [name for name in "qk" if name in rows]
        if self.joint_norm:
            rows |= {name: unit_norm(rows[name], eps, vectors[f"{name}_gain"]) for name in scored}

        heads = {n: x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for n, x in rows.items()}
        if "qk_gain" in vectors:
            gains = {"q": vectors["qk_gain"][0], "k": vectors["qk_gain"][-1]}
            heads |= {name: unit_norm(heads[name], eps, gains[name]) for name in scored}
        if self.v_norm and "v" in heads:
            heads["v"] = unit_norm(heads["v"], eps, None) * self.head_dim**0.5

        device = read[0].device
        if self.rotated:
            cos, sin = (table.to(device) for table in rope_tables(rope, positions))
            heads |= {name: apply_rope(heads[name], cos, sin) for name in scored}
        if rope.query_growth:
            heads["q"] = heads["q"] * query_scales(rope, positions).to(device)
        return heads

    def _keys_and_values(self, context: Context, own: Tensor | None) -> Tensor:
        """[batch, 2, kv_heads, tokens, head_dim]: its own, or those that it borrows."""
        if own is None:
            return context.side.shared[self.group]
        if self.lends_kv:
            context.side.shared[self.group] = own
        return own

    def _gated(self, mixed: Tensor, queries: Tensor) -> Tensor:
        return mixed * queries[..., : self.mixed_width()].sigmoid() if self.gated else mixed

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        length, window = read[0].shape[1], context.config.windows.get(self.group)
        heads = self._heads(context, read, range(length))
        own = torch.stack([heads["k"], heads["v"]], 1) if self.own_kv_heads else None
        k, v = self._keys_and_values(context, own).unbind(1)
        mask = context.masks.get(self.group)
        if mask is None and window and window < length:
            mask = within_window(length, window).to(k.device)
        mixed = scaled_dot_product_attention(
            heads["q"], k, v, mask, is_causal=mask is None, scale=1.0, enable_gqa=True
        )
        return self._gated(mixed.transpose(1, 2).flatten(2), read[0])

    def memory_shape(self, length: int) -> Shape:
        return (2, self.own_kv_heads, length, self.head_dim)

    def mix_next(self, context: Context, memory: Tensor, position: int, *read: Tensor) -> Tensor:
        heads, own = self._heads(context, read, [position]), None
        if self.own_kv_heads:
            own, largest = memory[:, :, :, : position + 1], torch.finfo(memory.dtype).max
            own[:, :, :, -1:] = torch.stack([heads["k"], heads["v"]], 1).clamp_(-largest, largest)
        window = context.config.windows.get(self.group, position + 1)
        cache = self._keys_and_values(context, own)[:, :, :, -window:]

        batch = len(cache)
        queries = heads["q"].reshape(batch, self.n_kv_heads, -1, self.head_dim)
        at_once = batch
        if cache.is_cpu and cache.dtype != queries.dtype:  # it is widened a few sequences at a time
            at_once = max(_CACHED_VALUES // cache[0].numel(), 1)
        mixed = [
            scaled_dot_product_attention(q, kv[:, 0].float(), kv[:, 1].float(), scale=1.0)
            for q, kv in zip(queries.split(at_once), cache.split(at_once), strict=True)
        ]
        return self._gated(torch.cat(mixed).reshape(batch, 1, -1), read[0])

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticAttention(self, matrices, vectors, builder, layer)

    def first_input(self, context: Context, tensor: TensorSpec) -> Tensor:
        if tensor.role == "state":
            return torch.zeros(tensor.shape)
        (rows, columns), rope = tensor.shape, context.config.ropes[self.group]
        if tensor.role == "mask":
            seen = within_window(rows, context.config.windows.get(self.group))
            return torch.cat([torch.full((rows, columns - rows), MASKED), ~seen * MASKED], 1)
        if tensor.role == "query_scale":
            return query_scales(rope, range(rows))
        cos, sin = rope_tables(rope, range(rows))
        return cos if tensor.role == "cos" else sin

    def widest_axis(self) -> int:
        return sum(self.readers().values())

    def rows_per_token(self) -> int:
        return self.heads_per_kv

    def constant_values(self, rows: int) -> int:
        if self.joint_norm:
            return 2 * (rows * EPS_COLUMNS + self.mixed_width() + self._kv_width)
        normed = self.n_heads + self.n_kv_heads if self.qk_norm else 0
        normed += self.n_kv_heads if self.v_norm else 0
        return normed * (rows * EPS_COLUMNS + self.head_dim)

    def graph_ops(self, rows: int) -> int:
        norms = bool(self.qk_norm) + 2 * self.joint_norm + self.v_norm
        return 30 + 6 * norms + 2 * self.gated

    def describe(self) -> str:
        return f"{self.n_heads} heads over {self.n_kv_heads} KV heads"
