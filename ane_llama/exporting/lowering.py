"""Divide the network into pieces, lower each, and write the program that chains them."""

import gc
import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from ane_llama.checkpoints import LINEARS
from ane_llama.config import ModelConfig
from ane_llama.exporting.memory import as_if_missing, release_memory, without_bookkeeping
from ane_llama.exporting.options import Shapes
from ane_llama.files import replacing
from ane_llama.model.interface import BODY, HEAD
from ane_llama.model.static import (
    Block,
    Body,
    Embedding,
    Layers,
    LayersWithoutRope,
    Logits,
    Run,
    describe,
)
from ane_llama.model.weights import DTYPES, Layer
from ane_llama.progress import quiet_libraries, track
from ane_llama.pte.container import Contents, write_checksums
from ane_llama.pte.signature import Signature
from ane_llama.quantization.budget import LINEAR_BYTES, matrix_shapes
from ane_llama.quantization.quantize import Quantized
from ane_llama.tokenizers.turn_format import turn_format

log = logging.getLogger(__name__)

# Above 1 GB, Core ML runs a model on the CPU without a word.
PIECE_BYTES = 950 * 10**6
_LAYER_BYTES, _FILE_BYTES = 18_000, 30_000


def graph_bytes(config: ModelConfig, shapes: Shapes, qk_norm: bool) -> int:
    """What a file holds beside its weights, tokenizer and n-gram table, erring on the high side."""
    heads = (config.n_heads + config.n_kv_heads) * qk_norm
    parts = sum(len(shapes.splitting.edges(rows)) - 1 for rows, _ in matrix_shapes(config).values())
    norms = (shapes.seq_length * (2 + heads) * 32 + 4 * config.dim) * DTYPES[shapes.dtype].itemsize
    return _FILE_BYTES + parts * LINEAR_BYTES + config.n_layers * (_LAYER_BYTES + norms)


def divide_layers(layers: Sequence[Layer], float_bits: int) -> list[range]:
    """The fewest even runs of layers that each stay under the limit."""
    sizes = [
        sum(getattr(layer, name).stored_bytes(float_bits) for name in LINEARS) for layer in layers
    ]
    for count in range(1, len(layers) + 1):
        edges = [len(layers) * i // count for i in range(count + 1)]
        if all(sum(sizes[start:end]) < 0.99 * PIECE_BYTES for start, end in pairwise(edges)):
            break
    return [range(start, end) for start, end in pairwise(edges)]


def _signature(quantized: Quantized, shapes: Shapes) -> Signature:
    weights, tokenizer = quantized.weights, quantized.tokenizer
    stop_ids = {*quantized.config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())}
    head = Logits(weights.head, weights, shapes.seq_length, shapes.splitting, DTYPES[shapes.dtype])
    return Signature.of(
        quantized.config,
        shapes.seq_length,
        shapes.cache_size,
        interface=describe(
            weights, shapes.seq_length, shapes.cache_size, shapes.dtype, head.widths
        ),
        max_seq_length=shapes.max_seq_length,
        dtype=shapes.dtype,
        backend=shapes.backend,
        stop_ids=tuple(sorted(stop_ids)),
        compute_units=shapes.compute_units,
        quantization=quantized.quantization,
        residual_scale=weights.residual_scale,
        quality=quantized.quality,
        fp16_loss=quantized.fp16_loss if shapes.dtype == "fp16" else None,
        fingerprint=quantized.fingerprint,
    )


class _Call(nn.Module):
    def __init__(self, piece: nn.Module):
        super().__init__()
        self.piece = piece

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.piece(x))


def _chat_format(quantized: Quantized) -> bytes | None:
    if not (template := quantized.tokenizer and quantized.tokenizer.chat_template):
        return None
    found = turn_format(template)
    if "problem" in found:
        log.info("The C++ runner will take only plain prompts: %s", found["problem"])
    elif lacking := [role for role in ("system", "assistant") if role not in found["roles"]]:
        log.info(
            "With this chat template, the C++ runner will take no %s messages.",
            " or ".join(lacking),
        )
    return json.dumps(found).encode()


@without_bookkeeping()
def lower(quantized: Quantized, shapes: Shapes, path: Path) -> Signature:
    """Write the .pte. This is the quick half of an export, and it needs no checkpoint."""
    weights, config, signature = (
        quantized.weights,
        quantized.weights.config,
        _signature(quantized, shapes),
    )
    dtype, chat = DTYPES[signature.dtype], _chat_format(quantized)
    build = (weights, signature.seq_length, shapes.splitting, dtype)
    tokens, cos, sin, mask, *caches = inputs = [
        torch.zeros(tensor.shape, dtype=DTYPES[tensor.dtype])
        for tensor in signature.interface.step.inputs
    ]
    x = torch.zeros(1, signature.seq_length, config.dim, dtype=dtype)

    delegated: Callable[[nn.Module, Sequence[Tensor]], nn.Module]
    with quiet_libraries():
        from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
        from executorch.exir.passes import MemoryPlanningPass

        if signature.backend == "coreml":
            with as_if_missing("sklearn", "tensorflow", "transformers", "xgboost"):
                from ane_llama.exporting import coreml

            gc.freeze()  # the modules just imported need no scanning
            delegated = partial(coreml.lower_piece, signature=signature)
            # Pieces of their own: the lookup runs on the CPU, and one piece for all is slow on iOS 26.
            embedding = delegated(Embedding(weights.embedding, dtype), [tokens])
            runs = divide_layers(weights.layers, dtype.itemsize * 8)
        else:
            from ane_llama.exporting import xnnpack

            gc.freeze()
            delegated, embedding = (
                partial(xnnpack.lower_piece, known={}),
                xnnpack.Lookup(weights.embedding),
            )
            # ExecuTorch's passes grow faster than the graph, and a call between CPU pieces costs nothing.
            runs = [range(i, i + 1) for i in range(config.n_layers)]

    release_memory()
    lowered = []
    for run in track(runs, "Lowering", len(runs)):
        tables = [cos, sin] if set(run) - set(config.layers_without_rope) else []
        piece = (Layers if tables else LayersWithoutRope)(
            {i: Block(weights.layers[i], *build) for i in run}, config
        )
        with quiet_libraries():
            lowered.append(
                Run(
                    delegated(piece, [x, *tables, mask, *caches[: 2 * len(run)]]),
                    len(run),
                    bool(tables),
                )
            )
        del piece
        release_memory()

    for _ in track([path], "Writing", 1):
        head = Logits(weights.head, *build)
        tokenizer = quantized.tokenizer.pack() if quantized.tokenizer else None
        contents = Contents(signature, tokenizer, quantized.ngram_table, chat)
        with quiet_libraries():
            program = {
                BODY: torch.export.export(Body(embedding, lowered), tuple(inputs)),
                HEAD: torch.export.export(_Call(delegated(head, [x])), (x,)),
            }
            edge = to_edge(
                program, contents.constant_methods(), EdgeCompileConfig(_check_ir_validity=False)
            )
            # Inputs are borrowed, so that the runtime does not copy the cache on every step.
            planning = MemoryPlanningPass(alloc_graph_input=False)
            final = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning))
        with replacing(path) as partial_file:
            with partial_file.open("wb") as file:
                final.write_to_file(file)
            write_checksums(partial_file)
    return contents.signature
