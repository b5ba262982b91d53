"""Gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ane_llama.model.activations import static_softplus
from ane_llama.model.builder import Builder
from ane_llama.model.interface import CacheGroup, State, TensorSpec
from ane_llama.model.mixers import convolution, delta_rule
from ane_llama.model.mixers.base import (
    Context,
    Matrices,
    Mixer,
    Shape,
    Shrink,
    StaticMixer,
    Vectors,
    scale_in,
)
from ane_llama.model.norm import EPS_COLUMNS, as_gain, unit_norm

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

GROUP = "delta"
_UNIT_EPS = 1e-6  # added to the squared length of a query or key
# Values are small, and the Neural Engine flushes fp16's subnormals. The norm undoes this factor.
_VALUE_BOOST = 64.0
_VALUES = "delta_values"


@dataclass(frozen=True)
class DeltaNet(Mixer):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    kind = "delta_net"
    writer = "delta_out"
    vector_names = ("conv_weight", "decay_rate", "decay_bias", "delta_gain", "value_scale")
    float_readers = ("delta_beta", "delta_decay")
    gates_output = True

    @property
    def conv_widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.mixed_width()

    def readers(self) -> dict[str, int]:
        return {
            "delta_qkv": sum(self.conv_widths),
            "delta_gate": self.mixed_width(),
            "delta_beta": self.value_heads,
            "delta_decay": self.value_heads,
        }

    def mixed_width(self) -> int:
        return self.value_heads * self.value_dim

    def vector_shapes(self) -> dict[str, Shape]:
        return {
            "conv_weight": (sum(self.conv_widths), 1, self.taps),
            "log_decay_rate": (self.value_heads,),
            "decay_bias": (self.value_heads,),
            "delta_norm": (self.value_dim,),
        }

    def prepare(self, matrices: Matrices, vectors: Vectors) -> tuple[Matrices, Vectors]:
        return matrices, {
            "conv_weight": convolution.by_tap(vectors["conv_weight"]),
            "decay_rate": -vectors["log_decay_rate"].exp(),
            "decay_bias": vectors["decay_bias"],
            "delta_gain": as_gain(vectors["delta_norm"]),
        }

    def watched(self) -> tuple[str, ...]:
        return (_VALUES,)

    def with_headroom(
        self, matrices: Matrices, vectors: Vectors, shrink: Shrink
    ) -> tuple[Matrices, Vectors]:
        scale = _VALUE_BOOST * shrink((_VALUES,), _VALUE_BOOST)
        return matrices, {**vectors, "value_scale": torch.tensor(scale)}

    def output_eps(self, config: "ModelConfig") -> float:
        """The queries keep length 1, which makes the outputs sqrt(key_dim) times larger."""
        return config.norm_eps * self.key_dim

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        return convolution.cache_group(self.taps) | {GROUP: CacheGroup(slots=1, sinks=False)}

    def _rule_inputs(
        self, context: Context, convolved: Tensor, beta: Tensor, decay: Tensor
    ) -> tuple[Tensor, ...]:
        def key_heads(rows: Tensor) -> Tensor:
            unit = unit_norm(rows.unflatten(-1, (-1, self.key_dim)), _UNIT_EPS / self.key_dim, None)
            return unit.repeat_interleave(self.value_heads // self.key_heads, 2)

        q, k, v = silu(convolved).split(list(self.conv_widths), -1)
        context.watch(_VALUES, v)
        log_decay = context.vectors["decay_rate"] * softplus(decay + context.vectors["decay_bias"])
        values = v.unflatten(-1, (-1, self.value_dim))
        heads = key_heads(q), key_heads(k), values, beta.sigmoid()[..., None], log_decay[..., None]
        return tuple(rows.transpose(1, 2) for rows in heads)

    def _gated(self, context: Context, outputs: Tensor, gate: Tensor) -> Tensor:
        normed = unit_norm(outputs, self.output_eps(context.config), context.vectors["delta_gain"])
        return normed.transpose(1, 2).flatten(2) * silu(gate)

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        qkv, gate, beta, decay = read
        convolved = convolution.convolve(qkv, context.vectors["conv_weight"])
        outputs = delta_rule.outputs(*self._rule_inputs(context, convolved, beta, decay))
        return self._gated(context, outputs, gate)

    @property
    def _memory_parts(self) -> tuple[Shape, Shape]:
        rows = (self.taps - 1, sum(self.conv_widths))
        return rows, (self.value_heads, self.key_dim, self.value_dim)

    def memory_shape(self, length: int) -> Shape:
        return (sum(map(math.prod, self._memory_parts)),)

    def mix_next(self, context: Context, memory: Tensor, position: int, *read: Tensor) -> Tensor:
        qkv, gate, beta, decay = read
        shapes = self._memory_parts
        parts = memory.split([math.prod(shape) for shape in shapes], 1)
        rows, held = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
        convolved = convolution.convolve_next(qkv, context.vectors["conv_weight"], rows)
        state = held.float()
        outputs = delta_rule.next_output(state, *self._rule_inputs(context, convolved, beta, decay))
        held.copy_(state)
        return self._gated(context, outputs, gate)

    def first_input(self, context: Context, tensor: TensorSpec) -> Tensor:
        if tensor.role == "ancestors":
            return torch.ones(tensor.shape).tril(-1)
        return convolution.first_input(tensor, self.taps)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticDeltaNet(self, matrices, vectors, builder, layer)

    def rows_per_token(self) -> int:
        return max(self.value_heads, self.taps)

    def constant_values(self, rows: int) -> int:
        norms = rows * (2 * self.key_heads + self.value_heads) * EPS_COLUMNS
        masks = (delta_rule.doublings(rows) + 1) * rows**2
        return norms + masks + self.taps * sum(self.conv_widths)

    def graph_ops(self, rows: int) -> int:
        return 100 + 4 * delta_rule.doublings(rows)

    def describe(self) -> str:
        return f"DeltaNet of {self.value_heads} heads"


class StaticDeltaNet(StaticMixer):
    decay_rate: Tensor
    decay_bias: Tensor

    def __init__(
        self, spec: DeltaNet, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ):
        super().__init__()
        self.spec, rows, dtype = spec, builder.rows, builder.torch_dtype
        self.qkv, self.gate, self.beta, self.decay = (
            builder.split_linear(matrices[name]) for name in spec.readers()
        )
        self.out = builder.split_linear(matrices[spec.writer])
        self.convolve = convolution.StaticConvolution(vectors["conv_weight"], builder, layer)
        self.silu = builder.activation("silu")
        self.register_buffer("decay_rate", vectors["decay_rate"].to(dtype, copy=True))
        self.register_buffer("decay_bias", vectors["decay_bias"].to(dtype, copy=True))
        self.rule: nn.Module = delta_rule.StaticDeltaRule(rows, dtype)

        self.value_scale = scale_in(vectors, "value_scale")
        qk_shape = (1, 2 * spec.key_heads, rows, spec.key_dim)
        self.qk_norm = builder.norm(qk_shape, _UNIT_EPS / spec.key_dim, None)
        eps = spec.output_eps(builder.config) * self.value_scale**2
        heads = (1, spec.value_heads, rows)
        self.norm = builder.norm((*heads, spec.value_dim), eps, vectors["delta_gain"])
        self._declare_tensors(builder, layer)

    def _declare_tensors(self, builder: Builder, layer: int) -> None:
        spec, rows = self.spec, builder.rows

        def per_head(name: str, role: str, *shape: int) -> TensorSpec:
            return builder.tensor(f"{name}_{layer}", (1, spec.value_heads, *shape), role, GROUP)

        ancestors = builder.tensor("ancestors", (1, rows, rows), "ancestors", GROUP)
        held = per_head("delta_state", "state", spec.key_dim, spec.value_dim)
        added = (
            per_head("delta_keys", "state_rows", rows, spec.key_dim),
            per_head("delta_updates", "state_rows", rows, spec.value_dim),
            per_head("delta_log_decay", "state_rows", 1, rows),
        )
        self.inputs = (*self.convolve.inputs, ancestors, held)
        self.outputs = (self.convolve.output, *added)
        own = State("delta", GROUP, (held.name,), tuple(tensor.name for tensor in added))
        self.states = (self.convolve.state, own)

    def _queries_and_keys(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Of length 1, and once for each value head."""
        spec, length = self.spec, rows.shape[1]
        unit = self.qk_norm(rows.reshape(1, length, -1, spec.key_dim).permute(0, 2, 1, 3))
        repeats = spec.value_heads // spec.key_heads
        if repeats > 1:
            unit = torch.cat([unit] * repeats, 2).reshape(1, -1, length, spec.key_dim)
        return tuple(unit.split(spec.value_heads, 1))

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        *_, ancestors, state = (given[tensor.name] for tensor in self.inputs)
        spec, rows = self.spec, x.shape[1]
        qkv = self.qkv(x)
        q_width, k_width, v_width = spec.conv_widths
        qk, v = self.silu(self.convolve(qkv, given)).split([q_width + k_width, v_width], -1)
        q, k = self._queries_and_keys(qk)
        v = (v * self.value_scale).reshape(1, rows, -1, spec.value_dim).permute(0, 2, 1, 3)

        beta = self.beta(x).sigmoid().permute(0, 2, 1).reshape(1, -1, rows, 1)
        steps = static_softplus(self.decay(x) + self.decay_bias)
        log_decay = (steps * self.decay_rate).permute(0, 2, 1).reshape(1, -1, 1, rows)
        outputs, updates = self.rule(q, k, v, beta, log_decay, state, ancestors)

        mixed = self.norm(outputs).permute(0, 2, 1, 3).reshape(1, rows, -1)
        return self.out(mixed * self.silu(self.gate(x))), qkv, k, updates, log_decay
