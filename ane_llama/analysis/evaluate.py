"""Perplexity, KL and top-1 agreement on a text, by llama.cpp's protocol so that figures compare."""

import logging
from itertools import chain, islice
from pathlib import Path

import torch

from ane_llama.errors import AneLlamaError
from ane_llama.model.scoring import Score
from ane_llama.progress import track
from ane_llama.runtime.model import Model
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows

log = logging.getLogger(__name__)


def _session(model: Model, size: int) -> Session:
    if model.signature.backend == "eager":
        model = model.resized(
            min(128, size), min(size, model.signature.config.sliding_window or size) - 1, n_sinks=0
        )
    return model.session


def evaluate(
    model: Model, reference: Model | None, text: Path, count: int, size: int
) -> tuple[Score, str]:
    """Score the second half of each window, every window from an empty cache. Also names the engine."""
    ours, theirs = (m.signature.vocab_size for m in (model, reference or model))
    if ours != theirs:
        raise AneLlamaError(
            f"the model has a vocabulary of {ours} and the reference has {theirs}. "
            "Give `reference` the checkpoint that the model came from."
        )
    later = islice(windows(text, model.tokenizer, size), count)
    first = next(later)  # refuse a bad text before loading weights
    session, exact = _session(model, size), reference and _session(reference, size)
    if (cache_size := session.manager.cache_size) < size - 2:
        log.warning(
            "cache_size %d is shorter than a window of %d: the score includes eviction.",
            cache_size,
            size,
        )
    score, done = Score(), 0
    for window in track(chain([first], later), "Evaluating", count):
        logits = session.logits_after(window[:-1], size // 2)
        expected = exact.logits_after(window[:-1], size // 2) if exact else None
        score.add(logits, targets=torch.tensor(window[size // 2 + 1 :]), reference=expected)
        done += 1
    if done < count:
        log.warning("%s holds %d of the %d windows asked for.", text, done, count)
    return score, session.engine.name
