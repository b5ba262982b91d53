"""A checkpoint or a weights folder as a `Model`, with no export."""

from functools import cache

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.checkpoints.probing import checked_order
from ane_llama.model.devices import CPU
from ane_llama.pte.limits import resolve_lengths
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.pte.signature import Quantization, Signature
from ane_llama.quantization.store import Quantized, weights_of
from ane_llama.runtime.engines import EagerEngine
from ane_llama.runtime.model import Model
from ane_llama.tokenizers import Tokenizer


def from_checkpoint(
    source: Checkpoint | Quantized,
    dtype: str = "fp32",
    tokenizer: Tokenizer | None = None,
    device: torch.device = CPU,
) -> Model:
    """On the eager engine, in the default shapes until it is resized."""
    quantization, table = Quantization(), None
    if isinstance(source, Checkpoint):
        checked_order(source)
    else:
        quantization = source.quantization
        table = NgramTable.unpack(source.ngram_table) if source.ngram_table else None
    lengths = resolve_lengths(reach=source.config.reach, rope_limit=source.config.rope_limit)
    signature = Signature.of(
        source.config,
        lengths.seq_length,
        lengths.cache_size,
        max_seq_length=lengths.max_seq_length,
        dtype=dtype,
        backend="eager",
        quantization=quantization,
    )
    weights = cache(lambda: weights_of(source).resident())
    return Model(
        signature,
        tokenizer or source.required_tokenizer(),
        lambda resized: EagerEngine(weights(), resized, device),
        table,
        files=source.files,
    )
