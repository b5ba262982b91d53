"""The gated feed-forward network: SwiGLU or GeGLU."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ane_llama.config import MAX_AXIS
from ane_llama.model import activations
from ane_llama.model.builder import Builder
from ane_llama.model.mixers.base import (
    Context,
    Matrices,
    Mixer,
    Shrink,
    StaticMixer,
    Vectors,
    scale_in,
)


@dataclass(frozen=True)
class Mlp(Mixer):
    hidden_dim: int
    activation: str = "silu"

    kind = "mlp"
    takes_any_rows = True
    writer = "down"
    vector_names = ("gate_scale",)
    independent_readers = True
    gates_output = True

    def readers(self) -> dict[str, int]:
        return {"gate": self.hidden_dim, "up": self.hidden_dim}

    def mixed_width(self) -> int:
        return self.hidden_dim

    def watched(self) -> tuple[str, ...]:
        return ("gate", "up", "down.in")

    def with_headroom(
        self, matrices: Matrices, vectors: Vectors, shrink: Shrink
    ) -> tuple[Matrices, Vectors]:
        on_gate = shrink(["gate"], 1)
        on_up = min(shrink(["up"], 1), shrink(["down.in"], on_gate))
        if on_gate == on_up == 1:
            return matrices, vectors
        scaled = {
            "gate": matrices["gate"].times(on_gate),
            "up": matrices["up"].times(on_up),
            "down": matrices["down"].map_inputs(lambda weight: weight / (on_gate * on_up)),
        }
        return scaled, {"gate_scale": torch.tensor(on_gate)}

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        gate, up = read
        scale = scale_in(context.vectors, "gate_scale")
        return activations.reference(self.activation, gate, scale).mul_(up)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticMlp(self, matrices, vectors, builder)

    def widest_axis(self) -> int:
        return min(self.hidden_dim, MAX_AXIS)

    def graph_ops(self, rows: int) -> int:
        return 14

    def describe(self) -> str:
        return f"MLP of {self.hidden_dim}"


class StaticMlp(StaticMixer):
    """A hidden layer wider than the axis limit runs as a sum of narrower ones."""

    def __init__(self, spec: Mlp, matrices: Matrices, vectors: Vectors, builder: Builder):
        super().__init__()
        self.activation = builder.activation(spec.activation, scale_in(vectors, "gate_scale"))
        self.gate, self.up, self.down = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for start in range(0, spec.hidden_dim, MAX_AXIS):
            units = slice(start, start + MAX_AXIS)
            self.gate.append(builder.split_linear(matrices["gate"][units]))
            self.up.append(builder.split_linear(matrices["up"][units]))
            self.down.append(builder.split_linear(matrices["down"].columns(units)))

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        parts = zip(self.gate, self.up, self.down, strict=True)
        first, *others = (down(self.activation(gate(x)) * up(x)) for gate, up, down in parts)
        return (sum(others, first),)
