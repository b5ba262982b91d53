"""Putting a model together, from a .pte or straight from a checkpoint."""

from pathlib import Path

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.model.static import Block, Embedding, Layers, Logits, StaticNetwork
from ane_llama.model.weights import Weights, read_weights
from ane_llama.pte.container import Contents
from ane_llama.pte.limits import check_model_fits
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import EagerEngine, open_engine
from ane_llama.runtime.runner import Runner
from ane_llama.runtime.session import Session
from ane_llama.runtime.tokenizer_choice import pte_tokenizer


def eager_engine(weights: Weights, seq_length: int, cache_size: int, dtype: str = "fp32") -> EagerEngine:
    if dtype not in ("fp16", "fp32"):
        raise AneLlamaError(f"dtype is fp16 or fp32, not {dtype!r}.")
    config = weights.config
    build = (weights, seq_length, Splitting(), torch.float16 if dtype == "fp16" else torch.float32)
    layers = Layers({i: Block(layer, *build) for i, layer in enumerate(weights.layers)}, config)
    logits = Logits(weights.head, *build)
    network = StaticNetwork(Embedding(weights.embedding, build[-1]), [(layers, config.n_layers)], logits)
    sizes = (seq_length, cache_size, seq_length + cache_size)
    return EagerEngine(network, Signature(config, *sizes, dtype, "eager", logits.widths, config.stop_ids))


def eager_session(
    checkpoint: Checkpoint, seq_length: int, cache_size: int, n_sinks: int | None = None, dtype: str = "fp32"
) -> Session:
    check_model_fits(checkpoint.config, seq_length, cache_size)
    return Session(eager_engine(read_weights(checkpoint), seq_length, cache_size, dtype), n_sinks)


def open_runner(
    path: Path, contents: Contents, tokenizer: str | Path | None, engine: str | None, n_sinks: int | None
) -> Runner:
    found = pte_tokenizer(path, contents, tokenizer)
    session = Session(open_engine(path, contents.signature, engine), n_sinks)
    return Runner(session, found, NgramTable.unpack(contents.drafter) if contents.drafter else None)
