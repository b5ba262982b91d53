"""Quality, memory and time over cache sizes, with the text streamed through the real InputManager."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ane_llama.model.scoring import Score
from ane_llama.progress import track
from ane_llama.pte.limits import check_window
from ane_llama.runtime.model import Model
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows


@dataclass(frozen=True)
class Case:
    cache_size: int
    n_sinks: int
    seq_length: int


@dataclass(frozen=True)
class Row(Case):
    perplexity: float
    cache_bytes: int  # in fp16, as a device holds it
    step_ms: float
    engine: str


def default_sizes(largest: int, seq_length: int) -> list[int]:
    """Halving down from the largest, with cache_size + seq_length a multiple of 32 as the Neural Engine wants it."""
    halves = [max(largest >> i, 1) for i in range(5)]
    aligned = {size - (size + seq_length) % 32 for size in halves}
    return sorted(size for size in aligned if size > 0) or sorted(set(halves))


def measure(session: Session, case: Case, ids: Sequence[int], scored: int) -> Row:
    """Stream the ids, and score the last `scored` of them."""
    score, seconds, first = Score(), [], len(ids) - scored - 1
    for part, scoring in ((ids[:first], False), (ids[first:-1], True)):
        start = time.perf_counter()
        for step in session.feed(part):
            seconds.append(time.perf_counter() - start)
            if scoring:
                logits, end = step.logits(), session.manager.position + 1
                score.add(logits, targets=torch.tensor(ids[end - len(logits) : end]))
            start = time.perf_counter()
    signature = session.signature
    cache_bytes = 2 * 2 * signature.config.n_layers * math.prod(signature.cache_shape(case.cache_size))
    return Row(
        **vars(case),
        perplexity=score.perplexity,
        cache_bytes=cache_bytes,
        step_ms=1000 * statistics.median(seconds),
        engine=session.engine.name,
    )


def sweep(model: Model, cases: Sequence[Case], text: Path, tokens: int) -> list[Row]:
    """One row per case. Every row scores the second half of the same ids."""
    for case in cases:
        check_window(model.signature.config, case.cache_size)
    ids = next(windows(text, model.tokenizer, tokens))
    return [
        measure(model.resized(case.seq_length, case.cache_size, case.n_sinks).session, case, ids, tokens // 2)
        for case in track(cases, "Sweeping", len(cases))
    ]


def smallest_within(rows: Sequence[Row], tolerance: float) -> Row:
    best = min(row.perplexity for row in rows)
    good = [row for row in rows if row.perplexity <= best * (1 + tolerance)]
    return min(good, key=lambda row: (row.cache_size, row.perplexity))
