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
        """Each input once, unless a part makes it, and the states after those that layers share."""
        outputs = tuple(tensor for part in parts for tensor in part.outputs)
        inputs = dict.fromkeys(t for part in parts for t in part.inputs if t not in outputs)
        return Ports(
            tuple(sorted(inputs, key=lambda tensor: tensor.role == "state")),
            outputs,
            tuple(state for part in parts for state in part.states),
        )


class Part(nn.Module):
    """What a backend lowers as one piece."""

    method: Method


def by_name(specs: Sequence[TensorSpec], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


class StaticSublayer(nn.Module):
    norm: nn.Module
    post_norm: nn.Module
    scale: Tensor | None

    def __init__(self, sublayer: Sublayer, builder: Builder, layer: int):
        super().__init__()
        self.layer = layer
        self.norm = self.post_norm = nn.Identity()
        if sublayer.spec.pre_norm:
            self.norm = builder.residual_norm(sublayer.gain)
        if sublayer.post_gain is not None:
            eps = sublayer.post_eps(builder.config)
            self.post_norm = builder.norm(builder.hidden.shape, eps, sublayer.post_gain)
        self.rotation = builder.rotation(sublayer.rotation)
        scale = sublayer.stream_scale
        self.register_buffer("scale", None if scale is None else scale.to(builder.torch_dtype))
        self.mixer = sublayer.mixer.static(sublayer.matrices, sublayer.vectors, builder, layer)
        self.ports = Ports(self.mixer.inputs, self.mixer.outputs, self.mixer.states)

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Its outputs join `given`, for the later layers that read them."""
        written, *outputs = self.mixer(self.rotation(self.norm(x)), given)
        given |= by_name(self.ports.outputs, outputs)
        x = x + self.post_norm(written)
        return (x if self.scale is None else x * self.scale, *outputs)


class Layers(Part):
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
        hidden = builder.hidden
        self.method = Method((hidden, *self.ports.inputs), (hidden, *self.ports.outputs))

    def forward(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, outputs = by_name(self.ports.inputs, inputs), []
        for sublayer in self.sublayers:
            x, *own = sublayer(x, given)
            outputs += own
        return (x, *outputs)


class Embedding(Part):
    def __init__(self, table: Matrix, builder: Builder):
        super().__init__()
        self.table = Constant(table, builder.torch_dtype)
        self.method = builder.embedding

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        rows, scales = nn.functional.embedding(tokens, self.table()), self.table.scales
        if self.table.table is None or scales is None:
            return (rows,)
        return (rows * nn.functional.embedding(tokens, scales.view(-1, 1)),)


class Body(nn.Module):
    """The pieces in a chain. They are the modules above, or what a backend lowered them to."""

    def __init__(self, embedding: nn.Module, pieces: Sequence[tuple[nn.Module, Ports]]):
        super().__init__()
        self.embedding = embedding
        self.pieces = nn.ModuleList(piece for piece, _ in pieces)
        self.piece_ports = [ports for _, ports in pieces]
        self.ports = Ports.joined(self.piece_ports)

    def forward(self, tokens: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, outputs = by_name(self.ports.inputs, inputs), []
        (x,) = self.embedding(tokens)
        for piece, ports in zip(self.pieces, self.piece_ports, strict=True):
            x, *own = piece(x, *(given[tensor.name] for tensor in ports.inputs))
            given |= by_name(ports.outputs, own)
            outputs += own
        return (x, *outputs)


class Logits(Part):
    """The final norm and the head. Its parts stay apart: a vocabulary exceeds the axis limit."""

    def __init__(self, head: Head, builder: Builder, first: int = 0):
        """`head` may be a run of the vocabulary, whose first part then has the number `first`."""
        super().__init__()
        self.norm = builder.residual_norm(head.gain)
        self.whitening = builder.split_linear(head.whitening) if head.whitening else nn.Identity()
        parts = builder.parts(head.blocks)
        outputs = [
            builder.tensor(f"logits_{number}", (1, builder.rows, len(part)), "logits")
            for number, part in enumerate(parts, first)
        ]
        self.parts = nn.ModuleList(builder.linear(part) for part in parts)
        self.centre = builder.linear(head.centre) if head.centre else None
        self.cap = builder.config.logit_cap
        if head.centre and not self.cap:
            outputs.append(builder.tensor("logit_offset", (1, builder.rows, 1), "logit_offset"))
        self.method = Method((builder.hidden,), tuple(outputs))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        normed = self.whitening(self.norm(x))
        parts = [part(normed) for part in self.parts]
        offsets = [] if self.centre is None else [self.centre(normed)]
        if not self.cap:
            return (*parts, *offsets)
        # A cap needs the whole logit, so the offset cannot be left to the host.
        return tuple((sum(offsets, part) * (1 / self.cap)).tanh() * self.cap for part in parts)


def interface_of(embedding: Method, ports: Ports, head: Method, builder: Builder) -> Interface:
    step = Method((*embedding.inputs, *ports.inputs), (*embedding.outputs, *ports.outputs))
    groups = builder.config.cache_groups(builder.slots)
    return Interface({BODY: step, HEAD: head}, groups, ports.states)


def eager_network(
    weights: Weights, rows: int, slots: int, dtype: str
) -> tuple[nn.ModuleDict, Interface]:
    """Each method as a module, with all the layers in one piece."""
    builder = Builder(weights.config, rows, slots, dtype, weights.residual_scale)
    layers = Layers(weights.layers, 0, builder)
    body = Body(Embedding(weights.embedding, builder), [(layers, layers.ports)])
    head = Logits(weights.head, builder)
    interface = interface_of(builder.embedding, body.ports, head.method, builder)
    return nn.ModuleDict({BODY: body, HEAD: head}), interface
