"""Divide the network into pieces, lower each, and write the program that chains them."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ane_llama.exporting.memory import import_quickly, release_memory, without_bookkeeping
from ane_llama.exporting.options import Target
from ane_llama.exporting.runner_parts import chat_format, tokenizer_digest
from ane_llama.files import reading
from ane_llama.model.input_rotation import BLOCK
from ane_llama.model.interface import BODY, HEAD, Method, TensorSpec
from ane_llama.model.matrix import DTYPES
from ane_llama.model.norm import EPS_COLUMNS, joined_width
from ane_llama.model.spec import ModelConfig, SublayerSpec
from ane_llama.model.static import Body, Layers, Logits, interface_of
from ane_llama.model.weights import Head
from ane_llama.progress import quiet_libraries, track
from ane_llama.pte.container import Contents, write_checksum
from ane_llama.pte.ngram_table import with_votes
from ane_llama.pte.signature import Signature
from ane_llama.quantization.budget import LINEAR_BYTES, matrix_shapes
from ane_llama.quantization.layer_inputs import table_format
from ane_llama.quantization.rotation import is_rotated_in_graph
from ane_llama.quantization.store import LAYER_INPUTS, Quantized

if TYPE_CHECKING:
    from ane_llama.exporting.delegates import Lowering

# The names and alignment in a file, and each op's share of the signature.
_OP_BYTES, _FILE_BYTES = 330, 34_000
_NORM_OPS, _ROTATION_OPS = 5, 5


def graph_bytes(config: ModelConfig, target: Target) -> int:
    """What a file holds beside its weights, tokenizer and n-gram table, erring on the high side."""
    total = _FILE_BYTES
    for name, (outputs, _) in matrix_shapes(config).items():
        parts = len(target.splitting.edges(outputs)) - 1
        is_capped = config.logit_cap and name.startswith("head.")
        total += parts * LINEAR_BYTES * (2 if is_capped else 1)
    return total + sum(_sublayer_bytes(config, spec, target) for spec in config.sublayers())


def _sublayer_bytes(config: ModelConfig, spec: SublayerSpec, target: Target) -> int:
    rows, mixer, norms = target.lengths.seq_length, spec.mixer, spec.pre_norm + spec.post_norm
    ops = mixer.graph_ops(rows) + norms * _NORM_OPS
    values = mixer.constant_values(rows) + norms * (rows * EPS_COLUMNS + joined_width(config.dim))
    widths = {next(iter(mixer.readers())): config.dim, mixer.writer: mixer.mixed_width()}
    for name, width in widths.items():
        if is_rotated_in_graph(config, mixer, name):
            ops += _ROTATION_OPS
            values += width + math.gcd(width, BLOCK) ** 2
    return ops * _OP_BYTES + values * DTYPES[target.dtype].itemsize


def planned_signature(config: ModelConfig, target: Target) -> Signature:
    lengths = target.lengths
    return Signature.of(
        config,
        lengths.seq_length,
        lengths.cache_size,
        max_seq_length=lengths.max_seq_length,
        dtype=target.dtype,
        backend=target.backend.name,
        compute_units=target.compute_units,
    )


def _signature(quantized: Quantized, target: Target) -> Signature:
    """All but the methods, which the built network gives."""
    tokenizer = quantized.tokenizer
    stop_ids = {*quantized.config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())}
    return replace(
        planned_signature(quantized.config, target),
        stop_ids=tuple(sorted(stop_ids)),
        quantization=quantized.quantization,
        residual_scale=quantized.weights.residual_scale,
        quality=quantized.quality,
        fp16_loss=quantized.fp16_loss if target.dtype == "fp16" else None,
        fingerprint=quantized.fingerprint,
        table_format=table_format(quantized.config, quantized.recipe),
    )


class _HeadPieces(nn.Module):
    """Each gives a run of the vocabulary."""

    def __init__(self, head: Head, lowering: "Lowering"):
        super().__init__()
        builder, runs = lowering.builder, lowering.divide_head(head.blocks)
        self.pieces = nn.ModuleList()
        outputs: tuple[TensorSpec, ...] = ()
        for run in runs:
            needs_centre = run == runs[-1] or builder.config.logit_cap
            blocks = head.blocks[run.start : run.stop]
            own = replace(head, blocks=blocks, centre=head.centre if needs_centre else None)
            logits = Logits(own, builder, first=len(outputs))
            outputs += logits.method.outputs
            self.pieces.append(lowering.lower(logits, [builder.hidden]))
        self.method = Method((builder.hidden,), outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part for piece in self.pieces for part in piece(x))


@without_bookkeeping()
def lower(quantized: Quantized, target: Target, path: Path) -> Signature:
    """Write the .pte. This is the quick half of an export, and it needs no checkpoint."""
    weights, tokenizer = quantized.weights, quantized.tokenizer
    chat, digest = chat_format(tokenizer), tokenizer_digest(tokenizer)
    with quiet_libraries(), import_quickly():
        lowering = target.backend.lowering()(weights, target)
    with quiet_libraries():  # again, for the loggers that the import made
        embedding = lowering.embedding(weights.embedding)
    builder, runs, pieces = lowering.builder, lowering.divide(weights.layers), []
    release_memory()
    for run in track(runs, "Lowering", len(runs)):
        layers = Layers((weights.layers[index] for index in run), run.start, builder)
        with quiet_libraries():
            lowered = lowering.lower(layers, [builder.hidden, *layers.ports.inputs])
        pieces.append((lowered, layers.ports))
        del layers
        release_memory()

    for _ in track([path], "Writing", 1):
        with quiet_libraries():
            body, head = Body(embedding, pieces), _HeadPieces(weights.head, lowering)
        interface = interface_of(body, head.method, builder)
        contents = Contents(
            replace(_signature(quantized, target), interface=interface),
            tokenizer.pack() if tokenizer else None,
            with_votes(quantized.ngram_table),
            chat,
            digest,
        )
        with quiet_libraries():
            _write({BODY: body, HEAD: head}, contents, path)
        if weights.table:  # after the program, where ExecuTorch never loads it
            with reading(quantized.folder.path / LAYER_INPUTS) as table, path.open("ab") as file:
                shutil.copyfileobj(table, file)
        write_checksum(path)
    return contents.signature


def _write(methods: dict[str, nn.Module], contents: Contents, path: Path) -> None:
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from executorch.exir.passes import MemoryPlanningPass

    from ane_llama.exporting.delegates import examples

    specs = contents.signature.interface.methods
    programs = {
        name: torch.export.export(module, examples(specs[name].inputs))
        for name, module in methods.items()
    }
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(programs, contents.constant_methods(), unchecked)
    # Inputs are borrowed, so that the runtime does not copy the cache on every step.
    planning = MemoryPlanningPass(alloc_graph_input=False)
    program = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
    with path.open("wb") as file:
        program.write_to_file(file)
