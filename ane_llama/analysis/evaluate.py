"""Perplexity, KL and top-1 agreement on a text, by llama.cpp's protocol so that figures compare."""

import logging
from itertools import islice
from pathlib import Path

import torch

from ane_llama.errors import AneLlamaError
from ane_llama.model.scoring import Score
from ane_llama.progress import track
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.text import windows

log = logging.getLogger(__name__)


def evaluate(
    session: Session, reference: Session | None, tokenizer: Tokenizer, text: Path, count: int, size: int
) -> Score:
    """Score the second half of each window, every window from an empty cache."""
    ours, theirs = (s.signature.config.vocab_size for s in (session, reference or session))
    if ours != theirs:
        raise AneLlamaError(
            f"the model has a vocabulary of {ours} and the reference has {theirs}. "
            "Give --reference the checkpoint that the model came from."
        )
    if session.manager.cache_size < size - 2:
        log.warning(
            "cache_size %d is shorter than a window of %d: the score includes eviction.",
            session.manager.cache_size,
            size,
        )
    score, done = Score(), 0
    for window in track(islice(windows(text, tokenizer, size), count), "Evaluating", count):
        logits = session.logits_after(window[:-1], size // 2)
        expected = reference.logits_after(window[:-1], size // 2) if reference else None
        score.add(logits, targets=torch.tensor(window[size // 2 + 1 :]), reference=expected)
        done += 1
    if done < count:
        log.warning("%s holds %d of the %d windows asked for.", text, done, count)
    return score
