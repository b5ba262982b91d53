"""The static network: a pure function of one step, in shapes that the Neural Engine accepts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ane_llama.model.builder import Builder
from ane_llama.model.interface import BODY, HEAD, Interface, Method, State, TensorSpec
from ane_llama.model.linear import Constant
from ane_llama.model.matrix import Matrix
from ane_llama.model.weights import Head, Layer, Sublayer, Weights


@dataclass(frozen=True)
class Ports:
    """The method's tensors that some layers read and add, beside the residual stream."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[State, ...]

    @staticmethod
    def joined(parts: Sequence["Ports"]) -> "Ports":
        """Each input once, and the states after those that layers share."""
        inputs = dict.fromkeys(tensor for part in parts for tensor in part.inputs)
        return Ports(
            tuple(sorted(inputs, key=lambda tensor: tensor.role == "state")),
            tuple(tensor for part in parts for tensor in part.outputs),
            tuple(state for part in parts for state in part.states),
        )

    def by_name(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {spec.name: tensor for spec, tensor in zip(self.inputs, inputs, strict=True)}


class StaticSublayer(nn.Module):
    def __init__(self, sublayer: Sublayer, builder: Builder, layer: int):
        super().__init__()
        self.layer = layer
        self.norm = builder.residual_norm(sublayer.gain)
        self.mixer = sublayer.mixer.static(sublayer.matrices, sublayer.vectors, builder, layer)
        self.ports = Ports(self.mixer.inputs, self.mixer.outputs, self.mixer.states)

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        added, *outputs = self.mixer(self.norm(x), given)
        return (x + added, *outputs)


class Layers(nn.Module):
    """A run of layers, the first of which has the number `first`."""

    def __init__(self, layers: Iterable[Layer], first: int, builder: Builder):
        super().__init__()
        sublayers = [
            StaticSublayer(sublayer, builder, index)
            for index, layer in enumerate(layers, first)
            for sublayer in layer.sublayers
        ]
        self.sublayers = nn.ModuleList(sublayers)
        self.ports = Ports.joined([sublayer.ports for sublayer in sublayers])

    def forward(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, outputs = self.ports.by_name(inputs), []
        for sublayer in self.sublayers:
            x, *own = sublayer(x, given)
            outputs += own
        return (x, *outputs)


class Embedding(nn.Module):
    def __init__(self, table: Matrix, builder: Builder):
        super().__init__()
        self.table = Constant(table, builder.torch_dtype)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (nn.functional.embedding(tokens, self.table()),)


class Body(nn.Module):
    """The pieces in a chain. They are the modules above, or what a backend lowered them to."""

    def __init__(self, embedding: nn.Module, pieces: Sequence[tuple[nn.Module, Ports]]):
        super().__init__()
        self.embedding = embedding
        self.pieces = nn.ModuleList(piece for piece, _ in pieces)
        self.piece_ports = [ports for _, ports in pieces]
        self.ports = Ports.joined(self.piece_ports)

    def forward(self, tokens: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, outputs = self.ports.by_name(inputs), []
        (x,) = self.embedding(tokens)
        for piece, ports in zip(self.pieces, self.piece_ports, strict=True):
            x, *own = piece(x, *(given[tensor.name] for tensor in ports.inputs))
            outputs += own
        return (x, *outputs)


class Logits(nn.Module):
    """The final norm and the head. Its parts stay apart: a vocabulary exceeds the axis limit."""

    def __init__(self, head: Head, builder: Builder):
        super().__init__()
        self.norm = builder.residual_norm(head.gain)
        self.whitening = builder.split_linear(head.whitening) if head.whitening else nn.Identity()
        parts = builder.parts(head.blocks)
        outputs = [
            builder.tensor(f"logits_{number}", (1, builder.rows, len(part)), "logits")
            for number, part in enumerate(parts)
        ]
        if head.centre:
            parts.append(head.centre)
            outputs.append(builder.tensor("logit_offset", (1, builder.rows, 1), "logit_offset"))
        self.parts = nn.ModuleList(builder.linear(part) for part in parts)
        self.method = Method((builder.hidden,), tuple(outputs))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        normed = self.whitening(self.norm(x))
        return tuple(part(normed) for part in self.parts)


def interface_of(body: Body, head: Logits, builder: Builder) -> Interface:
    ports = body.ports
    step = Method((builder.tokens, *ports.inputs), (builder.hidden, *ports.outputs))
    groups = builder.config.cache_groups(builder.slots)
    return Interface({BODY: step, HEAD: head.method}, groups, ports.states)


def eager_network(
    weights: Weights, rows: int, slots: int, dtype: str
) -> tuple[nn.ModuleDict, Interface]:
    """Each method as a module, with all the layers in one piece."""
    builder = Builder(weights.config, rows, slots, dtype, weights.residual_scale)
    layers = Layers(weights.layers, 0, builder)
    body = Body(Embedding(weights.embedding, builder), [(layers, layers.ports)])
    head = Logits(weights.head, builder)
    return nn.ModuleDict({BODY: body, HEAD: head}), interface_of(body, head, builder)
