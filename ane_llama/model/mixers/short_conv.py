"""A short convolution between two gates."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ane_llama.model.builder import Builder
from ane_llama.model.interface import CacheGroup, TensorSpec
from ane_llama.model.mixers import convolution
from ane_llama.model.mixers.base import (
    Context,
    LinearPath,
    Matrices,
    Mixer,
    Shape,
    StaticMixer,
    Vectors,
)

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

_GATED, _CONVOLVED = "conv_gated", "conv_convolved"


@dataclass(frozen=True)
class ShortConv(Mixer):
    width: int
    taps: int
    biased: bool = False  # the convolution itself

    kind = "short_conv"
    takes_any_rows = True
    writer = "conv_out"
    vector_names = ("conv_weight", "conv_bias")
    gates_output = True

    @property
    def linear_path(self) -> LinearPath | None:  # type: ignore[override]
        bounded = ("conv_in", _GATED, _CONVOLVED, "conv_out.in")
        return None if self.biased else LinearPath("conv_in", bounded)

    def readers(self) -> dict[str, int]:
        return dict.fromkeys(("conv_in_gate", "conv_out_gate", "conv_in"), self.width)

    def mixed_width(self) -> int:
        return self.width

    def vector_shapes(self) -> dict[str, Shape]:
        bias: dict[str, Shape] = {"conv_bias": (self.width,)} if self.biased else {}
        return {"conv_weight": (self.width, 1, self.taps), **bias}

    def prepare(self, matrices: Matrices, vectors: Vectors) -> tuple[Matrices, Vectors]:
        return matrices, {**vectors, "conv_weight": convolution.by_tap(vectors["conv_weight"])}

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        return convolution.cache_group(self.taps)

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        in_gate, out_gate, rows = read
        convolved = convolution.convolve(rows * in_gate, context.vectors["conv_weight"])
        return (convolved + context.vectors.get("conv_bias", 0)) * out_gate

    def memory_shape(self, length: int) -> Shape:
        return (self.taps - 1, self.width)

    def mix_next(self, context: Context, memory: Tensor, position: int, *read: Tensor) -> Tensor:
        in_gate, out_gate, rows = read
        gated = rows * in_gate
        convolved = convolution.convolve_next(gated, context.vectors["conv_weight"], memory)
        context.watch(_GATED, gated)
        context.watch(_CONVOLVED, convolved)
        return (convolved + context.vectors.get("conv_bias", 0)) * out_gate

    def first_input(self, context: Context, tensor: TensorSpec) -> Tensor:
        return convolution.first_input(tensor, self.taps)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticShortConv(self, matrices, vectors, builder, layer)

    def rows_per_token(self) -> int:
        return self.taps

    def constant_values(self, rows: int) -> int:
        return (self.taps + 1) * self.width

    def describe(self) -> str:
        return f"convolutions of {self.taps} taps"


class StaticShortConv(StaticMixer):
    bias: Tensor | None

    def __init__(
        self, spec: ShortConv, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ):
        super().__init__()
        self.in_gate = builder.split_linear(matrices["conv_in_gate"])
        self.out_gate = builder.split_linear(matrices["conv_out_gate"])
        self.rows = builder.split_linear(matrices["conv_in"])
        self.out = builder.split_linear(matrices[spec.writer])
        self.convolve = convolution.StaticConvolution(vectors["conv_weight"], builder, layer)
        bias = vectors["conv_bias"].to(builder.torch_dtype, copy=True) if spec.biased else None
        self.register_buffer("bias", bias)
        self.inputs, self.outputs = self.convolve.inputs, (self.convolve.output,)
        self.states = (self.convolve.state,)

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        gated = self.rows(x) * self.in_gate(x)
        convolved = self.convolve(gated, given)
        if self.bias is not None:
            convolved = convolved + self.bias
        return self.out(convolved * self.out_gate(x)), gated
