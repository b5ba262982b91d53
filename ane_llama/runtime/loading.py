"""Putting a model together, from a .pte or straight from a checkpoint."""

import logging
from pathlib import Path

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.model.network import Block, Embedding, Layers, Logits, Network
from ane_llama.model.weights import Weights, read_weights
from ane_llama.runtime.engines import EagerEngine, open_engine
from ane_llama.passage import PASSAGE
from ane_llama.pte import Contents
from ane_llama.runtime.runner import Runner
from ane_llama.runtime.successors import Successors
from ane_llama.tokenizers import Tokenizer, find_tokenizer, load_tokenizer, unpack_tokenizer
from ane_llama.runtime.session import Session
from ane_llama.shapes import check_model_fits
from ane_llama.signature import Signature

log = logging.getLogger(__name__)


def eager_engine(weights: Weights, seq_length: int, cache_size: int, dtype: str = "fp32") -> EagerEngine:
    if dtype not in ("fp16", "fp32"):
        raise AneLlamaError(f"dtype is fp16 or fp32, not {dtype!r}.")
    config = weights.config
    build = (weights, seq_length, Splitting(), torch.float16 if dtype == "fp16" else torch.float32)
    layers = Layers([Block(layer, *build) for layer in weights.layers], config)
    logits = Logits(weights.head, *build)
    network = Network(Embedding(weights.embedding, build[-1]), [(layers, config.n_layers)], logits)
    sizes = (seq_length, cache_size, seq_length + cache_size)
    return EagerEngine(network, Signature(config, *sizes, dtype, "eager", logits.widths, config.stop_ids))


def eager_session(
    checkpoint: Checkpoint, seq_length: int, cache_size: int, n_sinks: int | None = None, dtype: str = "fp32"
) -> Session:
    check_model_fits(checkpoint.config, seq_length, cache_size)
    return Session(eager_engine(read_weights(checkpoint), seq_length, cache_size, dtype), n_sinks)


def pte_tokenizer(path: Path, contents: Contents, source: str | Path | None) -> Tokenizer:
    """The tokenizer that the user names, or else the one in the file."""
    stored = unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None
    tokenizer = stored if source is None else load_tokenizer(source)
    if tokenizer is None:
        raise AneLlamaError(f"{path} carries no tokenizer. Name one with -t.")
    tokenizer.check_fits(contents.signature.config.vocab_size)
    if stored and stored is not tokenizer and (difference := tokenizer_difference(tokenizer, stored)):
        log.warning("%s is not the tokenizer that %s carries: %s. Leave out -t to use that one.", source, path, difference)
    return tokenizer


def tokenizer_difference(a: Tokenizer, b: Tokenizer) -> str | None:
    if a.bos_id != b.bos_id:
        return f"one starts prompts with id {a.bos_id}, the other with {b.bos_id}"
    ids_a, ids_b = a.encode(PASSAGE), b.encode(PASSAGE)
    if ids_a != ids_b:
        return f"they encode a test passage differently ({len(ids_a)} ids from {ids_a[:4]}, {len(ids_b)} from {ids_b[:4]})"
    return None


def checkpoint_tokenizer(checkpoint: Checkpoint, source: str | Path | None) -> Tokenizer:
    tokenizer = find_tokenizer(checkpoint.folder) if source is None else load_tokenizer(source)
    if tokenizer is None:
        raise AneLlamaError(f"there is no tokenizer in {checkpoint.folder}. Name one with -t.")
    tokenizer.check_fits(checkpoint.config.vocab_size)
    return tokenizer


def open_runner(
    path: Path, contents: Contents, tokenizer: str | Path | None, engine: str | None, n_sinks: int | None
) -> Runner:
    found = pte_tokenizer(path, contents, tokenizer)
    session = Session(open_engine(path, contents.signature, engine), n_sinks)
    return Runner(session, found, Successors.unpack(contents.drafter) if contents.drafter else None)
