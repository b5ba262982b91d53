"""Attention in the Neural Engine's shapes: the cache, then the step's own rows."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ane_llama.config import GLOBAL
from ane_llama.model.builder import Builder
from ane_llama.model.interface import State, TensorSpec
from ane_llama.model.linear import SplitLinear
from ane_llama.model.mixers.base import Matrices, StaticMixer, Vectors, scale_in
from ane_llama.model.mixers.key_offset import KeyOffset, large_key_bias
from ane_llama.model.rope import apply_rope

if TYPE_CHECKING:
    from ane_llama.model.mixers.attention import Attention
    from ane_llama.model.spec import ModelConfig


def norm_eps(config: "ModelConfig", vectors: Vectors) -> float:
    """Of the norms on Q, K and V, whose inputs headroom may have scaled."""
    return config.norm_eps * scale_in(vectors, "reader_scale") ** 2


def _split_heads(heads: Tensor, **counts: int) -> dict[str, Tensor]:
    present = {name: count for name, count in counts.items() if count}
    parts = heads.split(list(present.values()), 1) if len(present) > 1 else [heads]
    return dict(zip(present, parts, strict=True))


class StaticAttention(StaticMixer):
    def __init__(
        self, spec: "Attention", matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ):
        super().__init__()
        self.spec = spec
        self.key_offset: KeyOffset | None = None
        self._taken_off: tuple[float, ...] = ()
        if not vectors and spec.own_kv_heads:  # a norm would undo it
            matrices = self._without_key_bias(matrices, builder)

        eps, rows = norm_eps(builder.config, vectors), builder.rows
        self.qkv = self._projections(matrices, vectors, builder)
        self.qk_norm = self.v_norm = None
        if "qk_gain" in vectors:
            shape = (1, spec.n_heads + spec.own_kv_heads, rows, spec.head_dim)
            self.qk_norm = builder.norm(shape, eps, vectors["qk_gain"])
        if spec.v_norm and spec.own_kv_heads:
            gain = torch.full([spec.head_dim], spec.head_dim**0.5)
            self.v_norm = builder.norm((1, spec.n_kv_heads, rows, spec.head_dim), eps, gain)
        self.o = builder.split_linear(matrices["o"])
        self._declare_tensors(builder, layer)

    def _without_key_bias(self, matrices: Matrices, builder: Builder) -> Matrices:
        k, rope = matrices["k"], builder.config.ropes[self.spec.group]
        if not self.spec.rotated:  # it then adds the same to every score of a row
            return {**matrices, "k": replace(k, bias=None)}
        offset = large_key_bias(self.spec.n_kv_heads, matrices, rope)
        if builder.dtype != "fp16" or offset is None or k.bias is None:
            return matrices
        self.key_offset = KeyOffset(offset, rope.amplitude)
        self._taken_off = tuple((offset * rope.amplitude).flatten().tolist())
        return {**matrices, "k": replace(k, bias=k.bias - offset.flatten())}

    def _projections(self, matrices: Matrices, vectors: Vectors, builder: Builder) -> nn.Module:
        """All the readers' outputs side by side."""
        if not self.spec.joint_norm:
            return builder.split_linear(*(matrices[name] for name in self.spec.readers()))

        def normed(name: str) -> nn.Module:
            shape, eps = (1, builder.rows, len(matrices[name])), norm_eps(builder.config, vectors)
            norm = builder.norm(shape, eps, vectors[f"{name}_gain"])
            return nn.Sequential(builder.split_linear(matrices[name]), norm)

        return SplitLinear([normed("q"), normed("k"), builder.split_linear(matrices["v"])])

    def _declare_tensors(self, builder: Builder, layer: int) -> None:
        spec, rows = self.spec, builder.rows
        group = spec.cache_groups(builder.config, builder.slots)[spec.group]
        owner = layer if spec.kv_from is None else spec.kv_from

        def k_and_v(kind: str, role: str, length: int) -> tuple[TensorSpec, ...]:
            shape = (1, spec.n_kv_heads, length, spec.head_dim)
            names = (f"k_{kind}_{owner}", f"v_{kind}_{owner}")
            return tuple(builder.tensor(name, shape, role, spec.group) for name in names)

        # A backend drops an input that nothing reads, and would then misplace the others.
        widths = dict.fromkeys(("cos", "sin") if spec.rotated else (), spec.head_dim)
        if group.rope and group.rope.query_growth:
            widths["query_scale"] = spec.head_dim
        widths["mask"] = group.slots + rows
        suffix = "" if spec.group == GLOBAL else f"_{spec.group}"
        self._by_role = {
            role: builder.tensor(role + suffix, (rows, width), role, spec.group)
            for role, width in widths.items()
        }
        self._caches = k_and_v("cache", "state", group.slots)
        self._added = k_and_v("new", "state_rows", rows)
        self.inputs = (*self._by_role.values(), *self._caches)
        if not spec.own_kv_heads:
            self.inputs += self._added
            return
        self.outputs = self._added
        held, added = (tuple(t.name for t in tensors) for tensors in (self._caches, self._added))
        self.states = (State("kv", spec.group, held, added, spec.rotated, self._taken_off),)

    def _repeated(self, mask: Tensor, given: dict[str, Tensor]) -> Tensor:
        """Once for each query head of a KV head. A piece's layers share the result."""
        count = self.spec.heads_per_kv
        name = f"{self.spec.group} mask, {count} times"
        if name not in given:
            given[name] = torch.cat([mask] * count) if count > 1 else mask
        return given[name]

    def _after_cache(self, added: tuple[Tensor, ...], given: dict[str, Tensor]) -> list[Tensor]:
        """All of K and of V. The layers of a piece that read the same ones join them once."""
        joined = []
        for cache, rows in zip(self._caches, added, strict=True):
            name = f"{cache.name} and the step"
            if name not in given:
                given[name] = torch.cat([given[cache.name], rows], 2)
            joined.append(given[name])
        return joined

    def _heads(self, x: Tensor, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        """Q and any gate, K and V, each [1, heads, rows, head_dim], after their norms and RoPE."""
        spec, kv_heads = self.spec, self.spec.own_kv_heads
        projected = self.qkv(x).reshape(1, x.shape[1], -1, spec.head_dim).permute(0, 2, 1, 3)
        heads = _split_heads(
            projected,
            gate=spec.n_heads if spec.gated else 0,
            qk=spec.n_heads + kv_heads,
            v=0 if spec.v_from_k else kv_heads,
        )
        qk = heads.pop("qk")
        if spec.v_from_k and kv_heads:
            heads["v"] = qk[:, spec.n_heads :]
        if self.v_norm is not None:
            heads["v"] = self.v_norm(heads["v"])
        if self.qk_norm is not None:
            qk = self.qk_norm(qk)
        if spec.rotated:
            qk = apply_rope(qk, tables["cos"], tables["sin"])
        heads |= _split_heads(qk, q=spec.n_heads, k=kv_heads)
        if self.key_offset is not None:
            heads["k"] = heads["k"] + self.key_offset(tables["cos"], tables["sin"])
        if "query_scale" in tables:
            heads["q"] = heads["q"] * tables["query_scale"]
        return heads

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        spec, rows = self.spec, x.shape[1]
        tables = {role: given[tensor.name] for role, tensor in self._by_role.items()}
        mask = self._repeated(tables["mask"], given)
        heads = self._heads(x, tables)
        own = (heads["k"], heads["v"]) if spec.own_kv_heads else ()
        k, v = self._after_cache(own or tuple(given[t.name] for t in self._added), given)

        # The queries of one KV head become more rows, so K and V are not repeated and rank stays 4.
        q = heads["q"].reshape(1, spec.n_kv_heads, -1, spec.head_dim)
        # Written out, because Core ML's fused attention is reported to be wrong in iOS 26.
        scores = q @ k.permute(0, 1, 3, 2) + mask
        mixed = (scores.softmax(-1) @ v).reshape(1, spec.n_heads, rows, spec.head_dim)
        if spec.gated:
            mixed = mixed * heads["gate"].sigmoid()
        return (self.o(mixed.permute(0, 2, 1, 3).reshape(1, rows, -1)), *own)
