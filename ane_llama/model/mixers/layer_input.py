"""A gate on the stream picks from a second embedding, of which each layer has its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ane_llama.model import activations
from ane_llama.model.builder import Builder
from ane_llama.model.interface import CacheGroup, State, TensorSpec
from ane_llama.model.mixers.base import (
    Context,
    Matrices,
    Mixer,
    Shrink,
    SideInputs,
    StaticMixer,
    Vectors,
    scale_in,
)

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

GROUP = "layer_inputs"


@dataclass(frozen=True)
class LayerInput(Mixer):
    width: int
    column: int  # which of a token's rows in the table is this layer's
    activation: str

    kind = "layer_input"
    takes_any_rows = True
    writer = "input_out"
    vector_names = ("input_scale",)

    def readers(self) -> dict[str, int]:
        return {"input_gate": self.width}

    def mixed_width(self) -> int:
        return self.width

    def watched(self) -> tuple[str, ...]:
        return ("input_gate", "input_out.in")

    def with_headroom(
        self, matrices: Matrices, vectors: Vectors, shrink: Shrink
    ) -> tuple[Matrices, Vectors]:
        scale = shrink(self.watched(), 1)
        scaled = {
            "input_gate": matrices["input_gate"].times(scale),
            "input_out": matrices["input_out"].map_inputs(lambda weight: weight / scale),
        }
        return scaled, {"input_scale": torch.tensor(scale)}

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        return {GROUP: CacheGroup(slots=1, sinks=False)}

    def _rows(self, side: SideInputs) -> Tensor:
        assert side.table
        rows = side.table.look_up(side.tokens.flatten(), slice(self.column, self.column + 1))
        return rows.view(*side.tokens.shape, self.width)

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        (gate,) = read
        rows = self._rows(context.side).to(gate.device)
        scale = scale_in(context.vectors, "input_scale")
        return activations.reference(self.activation, gate, scale) * rows

    def first_input(self, context: Context, tensor: TensorSpec) -> Tensor:
        return self._rows(context.side)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticLayerInput(self, matrices, vectors, builder, layer)

    def describe(self) -> str:
        return f"per-layer embeddings of {self.width}"


class StaticLayerInput(StaticMixer):
    def __init__(
        self, spec: LayerInput, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ):
        super().__init__()
        self.gate = builder.split_linear(matrices["input_gate"])
        self.activation = builder.activation(spec.activation, scale_in(vectors, "input_scale"))
        self.out = builder.split_linear(matrices[spec.writer])
        shape = (1, builder.rows, spec.width)
        rows = builder.tensor(f"layer_input_{layer}", shape, "layer_input", GROUP)
        self.inputs = (rows,)
        self.states = (State("lookup", GROUP, (rows.name,), ()),)

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (self.out(self.activation(self.gate(x)) * given[self.inputs[0].name]),)
