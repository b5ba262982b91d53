"""Grouped-query attention with RoPE. Its state is a K/V cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ane_llama.config import GLOBAL, Rope
from ane_llama.model.builder import Builder
from ane_llama.model.interface import MASKED, CacheGroup, State, TensorSpec
from ane_llama.model.mixers.base import (
    Context,
    LinearPath,
    Matrices,
    Mixer,
    Shape,
    StaticMixer,
    Vectors,
)
from ane_llama.model.norm import EPS_COLUMNS, as_gain, unit_norm
from ane_llama.model.rope import apply_rope, rope_tables

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

_CACHED_VALUES = 2**19  # a block of K or V this large stays in the CPU's cache
# K's bias is taken off in the channels that add this much to a score, and rotate this slowly.
_LARGE_SCORE = 8
_SLOW_FREQUENCY = 1 / 1024


@dataclass(frozen=True)
class Attention(Mixer):
    n_heads: int
    n_kv_heads: int
    head_dim: int
    group: str = GLOBAL
    rotated: bool = True  # by its group's RoPE
    qk_norm: bool | None = False  # on each head, before RoPE. Older files do not record it.

    kind = "attention"
    writer = "o"
    vector_names = ("qk_gain",)  # [n_heads + n_kv_heads, 1, head_dim]
    fuses_readers = True

    @property
    def linear_path(self) -> LinearPath:  # type: ignore[override]
        return LinearPath("v", bounded=("v",), rotation_size=self.head_dim)

    @property
    def heads_per_kv(self) -> int:
        return self.n_heads // self.n_kv_heads

    def readers(self) -> dict[str, int]:
        kv_width = self.n_kv_heads * self.head_dim
        return {"q": self.mixed_width(), "k": kv_width, "v": kv_width}

    def mixed_width(self) -> int:
        return self.n_heads * self.head_dim

    def reader_groups(self) -> tuple[tuple[str, ...], ...]:
        """Every token reads the first one's value, so that error counts many times."""
        return ("q", "k"), ("v",)

    def vector_shapes(self) -> dict[str, Shape]:
        return {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)} if self.qk_norm else {}

    def prepare(self, matrices: Matrices, vectors: Vectors) -> tuple[Matrices, Vectors]:
        """The queries carry attention's 1 / sqrt(head_dim)."""
        scale = self.head_dim**-0.5
        if not self.qk_norm:
            return {**matrices, "q": matrices["q"].times(scale)}, {}
        q_gain = (as_gain(vectors["q_norm"]) * scale).expand(self.n_heads, 1, -1)
        k_gain = as_gain(vectors["k_norm"]).expand(self.n_kv_heads, 1, -1)
        return matrices, {"qk_gain": torch.cat([q_gain, k_gain])}

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        rope, window = config.ropes[self.group], config.windows.get(self.group)
        return {self.group: CacheGroup(slots, rope, window, config.trained_length)}

    def _heads(
        self, context: Context, read: Sequence[Tensor], positions: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V, each [batch, heads, tokens, head_dim], after their norms and RoPE."""
        q, k, v = (rows.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for rows in read)
        if "qk_gain" in context.vectors:
            gains, eps = context.vectors["qk_gain"], context.config.norm_eps
            q, k = unit_norm(q, eps, gains[0]), unit_norm(k, eps, gains[-1])
        if self.rotated:
            tables = rope_tables(context.config.ropes[self.group], positions)
            cos, sin = (table.to(q.device) for table in tables)
            q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        return q, k, v

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        q, k, v = self._heads(context, read, range(read[0].shape[1]))
        mixed = scaled_dot_product_attention(
            q, k, v, context.mask, is_causal=context.mask is None, scale=1.0, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)

    def memory_shape(self, length: int) -> Shape:
        return (2, self.n_kv_heads, length, self.head_dim)

    def mix_next(self, context: Context, memory: Tensor, position: int, *read: Tensor) -> Tensor:
        q, k, v = self._heads(context, read, [position])
        cache = memory[:, :, :, : position + 1]
        largest = torch.finfo(cache.dtype).max
        cache[:, :, :, -1:] = torch.stack([k, v], 1).clamp_(-largest, largest)

        queries = q.reshape(len(q), self.n_kv_heads, -1, self.head_dim)
        at_once = len(q)
        if cache.is_cpu and cache.dtype != q.dtype:  # it is widened a few sequences at a time
            at_once = max(_CACHED_VALUES // cache[0].numel(), 1)
        mixed = [
            scaled_dot_product_attention(own, kv[:, 0].float(), kv[:, 1].float(), scale=1.0)
            for own, kv in zip(queries.split(at_once), cache.split(at_once), strict=True)
        ]
        return torch.cat(mixed).reshape(len(q), 1, -1)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticAttention(self, matrices, vectors, builder, layer)

    def first_input(self, config: "ModelConfig", tensor: TensorSpec) -> Tensor:
        if tensor.role == "state":
            return torch.zeros(tensor.shape)
        rows, columns = tensor.shape
        if tensor.role == "mask":
            own = torch.full((rows, rows), MASKED).triu(1)
            return torch.cat([torch.full((rows, columns - rows), MASKED), own], 1)
        cos, sin = rope_tables(config.ropes[self.group], range(rows))
        return cos if tensor.role == "cos" else sin

    def widest_axis(self) -> int:
        return sum(self.readers().values())

    def rows_per_token(self) -> int:
        return self.heads_per_kv

    def constant_values(self, rows: int) -> int:
        return rows * (self.n_heads + self.n_kv_heads) * EPS_COLUMNS if self.qk_norm else 0

    def describe(self) -> str:
        return f"{self.n_heads} heads over {self.n_kv_heads} KV heads"


def _large_key_bias(spec: Attention, matrices: Matrices, rope: Rope) -> Tensor | None:
    """The part of K's bias that fp16 cannot carry, [kv_heads, 1, head_dim].

    It is large, and in channels that barely rotate, so it adds nearly the same to every score of a
    row. Softmax ignores that, but it drowns the differences in rounding.
    """
    k_bias, q_bias = matrices["k"].bias, matrices["q"].bias
    if k_bias is None:
        return None
    key = k_bias.view(spec.n_kv_heads, 1, 2, -1)  # RoPE's pairs lie along the third axis
    query = torch.zeros_like(key) if q_bias is None else q_bias.view(len(key), -1, *key.shape[2:])
    largest_query = query.norm(dim=2, keepdim=True).amax(1, keepdim=True).clamp(min=1)
    score = key.norm(dim=2, keepdim=True) * largest_query
    chosen = (score > _LARGE_SCORE) & (torch.tensor(rope.frequencies) < _SLOW_FREQUENCY)
    return (key * chosen).flatten(2).half().float() if chosen.any() else None


class KeyOffset(nn.Module):
    """RoPE of a bias less the bias itself, found without ever holding a number as large as that."""

    straight: Tensor
    swapped: Tensor

    def __init__(self, offset: Tensor, amplitude: float):
        super().__init__()
        self.amplitude = amplitude
        self.register_buffer("straight", (offset / 1024).half())
        self.register_buffer("swapped", offset.roll(offset.shape[-1] // 2, -1).half())

    def forward(self, cos: Tensor, sin: Tensor) -> Tensor:
        # 1024 (cos - 1). Near 1, cos has no digits left and sin has.
        # The factor keeps sin's square from underflowing.
        size, wide = cos.abs(), sin * 32
        quotient = (wide * wide / (size + self.amplitude)).to(cos.dtype, copy=True)
        below_one = (cos - size) * 1024 - quotient
        return below_one * self.straight + sin * self.swapped


class StaticAttention(StaticMixer):
    def __init__(
        self, spec: Attention, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ):
        super().__init__()
        self.spec = spec
        self.qk_norm = None
        if "qk_gain" in vectors:
            shape = (1, spec.n_heads + spec.n_kv_heads, builder.rows, spec.head_dim)
            self.qk_norm = builder.norm(shape, builder.config.norm_eps, vectors["qk_gain"])

        k, rope = matrices["k"], builder.config.ropes[spec.group]
        self.key_offset = None
        taken_off: tuple[float, ...] = ()
        if self.qk_norm is None and not spec.rotated:
            k = replace(k, bias=None)  # unrotated, it adds the same to every score of a row
        elif self.qk_norm is None and builder.dtype == "fp16":
            offset = _large_key_bias(spec, matrices, rope)
            if offset is not None and k.bias is not None:
                k = replace(k, bias=k.bias - offset.flatten())
                self.key_offset = KeyOffset(offset, rope.amplitude)
                taken_off = tuple((offset * rope.amplitude).flatten().tolist())

        self.qkv = builder.split_linear(matrices["q"], k, matrices["v"])
        self.o = builder.split_linear(matrices["o"])
        self._declare_tensors(builder, layer, taken_off)

    def _declare_tensors(self, builder: Builder, layer: int, key_offset: tuple[float, ...]) -> None:
        spec, rows, slots = self.spec, builder.rows, builder.slots

        def shared(role: str, width: int) -> TensorSpec:
            name = role if spec.group == GLOBAL else f"{role}_{spec.group}"
            return builder.tensor(name, (rows, width), role, spec.group)

        def k_and_v(kind: str, role: str, length: int) -> tuple[TensorSpec, ...]:
            shape = (1, spec.n_kv_heads, length, spec.head_dim)
            names = (f"k_{kind}_{layer}", f"v_{kind}_{layer}")
            return tuple(builder.tensor(name, shape, role, spec.group) for name in names)

        # A backend drops an input that nothing reads, and would then misplace the others.
        tables = [shared(role, spec.head_dim) for role in ("cos", "sin")] if spec.rotated else []
        caches = k_and_v("cache", "state", slots)
        self.inputs = (*tables, shared("mask", slots + rows), *caches)
        self.outputs = k_and_v("new", "state_rows", rows)
        cache_names = tuple(tensor.name for tensor in caches)
        new_names = tuple(tensor.name for tensor in self.outputs)
        self.states = (State("kv", spec.group, cache_names, new_names, spec.rotated, key_offset),)

    def _repeated(self, mask: Tensor, given: dict[str, Tensor]) -> Tensor:
        """Once for each query head of a KV head. A piece's layers share the result."""
        count = self.spec.heads_per_kv
        name = f"{self.spec.group} mask, {count} times"
        if name not in given:
            given[name] = torch.cat([mask] * count) if count > 1 else mask
        return given[name]

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        *tables, mask, k_cache, v_cache = (given[tensor.name] for tensor in self.inputs)
        heads, kv_heads, head_dim = self.spec.n_heads, self.spec.n_kv_heads, self.spec.head_dim
        rows = x.shape[1]
        mask = self._repeated(mask, given)

        qkv = self.qkv(x).reshape(1, rows, -1, head_dim).permute(0, 2, 1, 3)
        qk, v = qkv.split([heads + kv_heads, kv_heads], 1)
        if self.qk_norm is not None:
            qk = self.qk_norm(qk)
        if tables:
            qk = apply_rope(qk, *tables)
        q, k = qk.split([heads, kv_heads], 1)
        if self.key_offset is not None:
            k = k + self.key_offset(*tables)

        # The queries of one KV head become more rows, so K and V are not repeated and rank stays 4.
        q = q.reshape(1, kv_heads, -1, head_dim)
        # Written out, because Core ML's fused attention is reported to be wrong in iOS 26.
        scores = q @ torch.cat([k_cache, k], 2).permute(0, 1, 3, 2) + mask
        mixed = scores.softmax(-1) @ torch.cat([v_cache, v], 2)
        mixed = mixed.reshape(1, heads, rows, head_dim).permute(0, 2, 1, 3).reshape(1, rows, -1)
        return self.o(mixed), k, v
