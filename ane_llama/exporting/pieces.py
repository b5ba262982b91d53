"""Lower a part of the network in each shape that the file offers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from ane_llama.exporting.delegates import Lowering, delegate
from ane_llama.model.builder import Builder
from ane_llama.model.interface import Method, State, TensorSpec
from ane_llama.model.matrix import Matrix
from ane_llama.model.static import Embedding, Layers, Logits, Part, Ports
from ane_llama.model.weights import Head, Weights


@dataclass(frozen=True)
class Piece:
    method: Method  # with `seq_length` rows
    call: nn.Module
    wide_call: nn.Module  # for the method `prefill`; the same, where the piece is lowered once


def lower_piece(lowering: Lowering, build: Callable[[Builder], Part], most_rows: int) -> Piece:
    """`build` makes the part anew for each shape."""
    target = lowering.target
    rows = target.lengths.seq_length
    part = build(lowering.builder(rows))
    if target.traced_rows:
        marked = build(lowering.builder(target.traced_rows))
        method = part.method.growing_to(marked.method, target.traced_rows - rows)
        call = delegate(lowering.lower(marked), method.grown(most_rows - rows))
        return Piece(method, call, call)

    blob = lowering.lower(part)
    if most_rows == rows:
        call = delegate(blob, part.method)
        return Piece(part.method, call, call)
    wide = build(lowering.builder(most_rows))
    blob, wide_blob = lowering.shared(blob, lowering.lower(wide))
    method = part.method.growing_to(wide.method, most_rows - rows)
    return Piece(method, delegate(blob, part.method), delegate(wide_blob, wide.method))


def lower_embedding(lowering: Lowering, table: Matrix, most_rows: int) -> Piece:
    lookup = lowering.host_embedding(table)
    if lookup is None:
        return lower_piece(lowering, lambda builder: Embedding(table, builder), most_rows)
    rows = lowering.target.lengths.seq_length
    method, wider = (lowering.builder(count).embedding for count in (rows, rows + 1))
    return Piece(method.growing_to(wider, 1), lookup, lookup)


class HeadPieces(nn.Module):
    """Each gives a run of the vocabulary."""

    def __init__(self, head: Head, lowering: Lowering):
        super().__init__()
        runs = lowering.divide_head(head.blocks)
        self.pieces = nn.ModuleList()
        outputs: tuple[TensorSpec, ...] = ()
        for run in runs:
            needs_centre = run == runs[-1] or lowering.config.logit_cap
            blocks = head.blocks[run.start : run.stop]
            own = replace(head, blocks=blocks, centre=head.centre if needs_centre else None)
            build = partial(Logits, own, first=len(outputs))
            piece = lower_piece(lowering, build, lowering.target.lengths.seq_length)
            outputs += piece.method.outputs
            self.pieces.append(piece.call)
        self.method = Method(piece.method.inputs, outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part for piece in self.pieces for part in piece(x))


def lower_layers(lowering: Lowering, weights: Weights, run: range) -> tuple[Piece, Ports]:
    states: list[State] = []

    def build(builder: Builder) -> Layers:
        layers = Layers((weights.layers[index] for index in run), run.start, builder)
        states[:] = layers.ports.states
        return layers

    piece = lower_piece(lowering, build, lowering.target.most_rows)
    return piece, Ports(piece.method.inputs[1:], piece.method.outputs[1:], tuple(states))
