"""Divide the network into pieces, lower each, and write the program that chains them."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

from torch import nn

from ane_llama.exporting.memory import import_quickly, release_memory, without_bookkeeping
from ane_llama.exporting.options import Target
from ane_llama.exporting.runner_parts import chat_format, tokenizer_digest
from ane_llama.files import reading
from ane_llama.model.input_rotation import BLOCK
from ane_llama.model.interface import BODY, HEAD, PREFILL
from ane_llama.model.matrix import DTYPES
from ane_llama.model.norm import EPS_COLUMNS, joined_width
from ane_llama.model.spec import ModelConfig, SublayerSpec
from ane_llama.model.static import Body, interface_of
from ane_llama.progress import quiet_libraries, track
from ane_llama.pte.container import Contents, write_checksum
from ane_llama.pte.ngram_table import with_scorer
from ane_llama.pte.signature import Signature, WeightBytes
from ane_llama.quantization.budget import LINEAR_BYTES, matrix_shapes
from ane_llama.quantization.layer_inputs import table_format
from ane_llama.quantization.rotation import is_rotated_in_graph
from ane_llama.quantization.store import LAYER_INPUTS, Quantized

# The names and alignment in a file, and each op's share of the signature.
_OP_BYTES, _FILE_BYTES = 330, 34_000
_NORM_OPS, _ROTATION_OPS = 5, 5


def graph_bytes(config: ModelConfig, target: Target) -> int:
    """What a file holds beside its weights, tokenizer and n-gram table, erring on the high side."""
    return sum(_method_bytes(config, target, rows) for rows in target.lowered_rows)


def _method_bytes(config: ModelConfig, target: Target, rows: int) -> int:
    total = _FILE_BYTES
    for name, (outputs, _) in matrix_shapes(config).items():
        parts = len(target.splitting.edges(outputs)) - 1
        is_capped = config.logit_cap and name.startswith("head.")
        total += parts * LINEAR_BYTES * (2 if is_capped else 1)
    return total + sum(_sublayer_bytes(config, spec, target, rows) for spec in config.sublayers())


def _sublayer_bytes(config: ModelConfig, spec: SublayerSpec, target: Target, rows: int) -> int:
    mixer, norms = spec.mixer, spec.pre_norm + spec.post_norm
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
        prefill_length=target.prefill_length,
        flexible=target.traced_rows is not None,
        row_cost=target.row_cost,
    )


def _signature(quantized: Quantized, target: Target) -> Signature:
    """All but the methods, which the built network gives."""
    tokenizer = quantized.tokenizer
    stop_ids = {*quantized.config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())}
    return replace(
        planned_signature(quantized.config, target),
        stop_ids=tuple(sorted(stop_ids)),
        quantization=quantized.quantization,
        weight_bytes=WeightBytes.of(quantized.weights, target.dtype),
        residual_scale=quantized.weights.residual_scale,
        quality=quantized.quality,
        fp16_loss=quantized.fp16_loss if target.dtype == "fp16" else None,
        fingerprint=quantized.fingerprint,
        table_format=table_format(quantized.config, quantized.recipe),
    )


@without_bookkeeping()
def lower(quantized: Quantized, target: Target, path: Path) -> Signature:
    """Write the .pte. This is the quick half of an export, and it needs no checkpoint."""
    weights, tokenizer = quantized.weights, quantized.tokenizer
    chat, digest = chat_format(tokenizer), tokenizer_digest(tokenizer)
    with quiet_libraries(), import_quickly():
        from ane_llama.exporting.pieces import HeadPieces, lower_embedding, lower_layers
        from ane_llama.exporting.program import write_program

        lowering = target.backend.lowering()(weights, target)
    with quiet_libraries():  # again, for the loggers that the import made
        embedding = lower_embedding(lowering, weights.embedding, target.most_rows)
    runs, pieces = lowering.divide(weights.layers), []
    release_memory()
    for run in track(runs, "Lowering", len(runs)):
        with quiet_libraries():
            pieces.append(lower_layers(lowering, weights, run))
        release_memory()

    for _ in track([path], "Writing", 1):
        with quiet_libraries():
            head = HeadPieces(weights.head, lowering)
        body = Body(embedding.call, [(piece.call, ports) for piece, ports in pieces])
        methods: dict[str, nn.Module] = {BODY: body, HEAD: head}
        if len(target.lowered_rows) > 1:
            wide_pieces = [(piece.wide_call, ports) for piece, ports in pieces]
            methods[PREFILL] = Body(embedding.wide_call, wide_pieces)
        builder = lowering.builder(target.lengths.seq_length)
        interface = interface_of(embedding.method, body.ports, head.method, builder)
        contents = Contents(
            replace(_signature(quantized, target), interface=interface),
            tokenizer.pack() if tokenizer else None,
            with_scorer(quantized.ngram_table),
            chat,
            digest,
        )
        with quiet_libraries():
            write_program(methods, contents, path)
        lowering.finish(path)
        if weights.table:  # after the program, where ExecuTorch never loads it
            with reading(quantized.folder.path / LAYER_INPUTS) as table, path.open("ab") as file:
                shutil.copyfileobj(table, file)
        write_checksum(path)
    return contents.signature
