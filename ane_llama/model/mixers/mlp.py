"""The gated feed-forward network: SwiGLU or GeGLU."""

from dataclasses import dataclass

from torch import Tensor, nn

from ane_llama.config import MAX_AXIS
from ane_llama.model import activations
from ane_llama.model.builder import Builder
from ane_llama.model.mixers.base import Context, LinearPath, Matrices, Mixer, StaticMixer, Vectors


@dataclass(frozen=True)
class Mlp(Mixer):
    hidden_dim: int
    activation: str = "silu"

    kind = "mlp"
    writer = "down"
    linear_path = LinearPath("up", bounded=("up", "down.in"))
    independent_readers = True

    def readers(self) -> dict[str, int]:
        return {"gate": self.hidden_dim, "up": self.hidden_dim}

    def mixed_width(self) -> int:
        return self.hidden_dim

    def mix(self, context: Context, *read: Tensor) -> Tensor:
        gate, up = read
        return activations.REFERENCE[self.activation](gate).mul_(up)

    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer:
        return StaticMlp(self, matrices, builder)

    def widest_axis(self) -> int:
        return min(self.hidden_dim, MAX_AXIS)

    def graph_ops(self, rows: int) -> int:
        return 14

    def describe(self) -> str:
        return f"MLP of {self.hidden_dim}"


class StaticMlp(StaticMixer):
    """A hidden layer wider than the axis limit runs as a sum of narrower ones."""

    def __init__(self, spec: Mlp, matrices: Matrices, builder: Builder):
        super().__init__()
        self.activation = builder.activation(spec.activation)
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
