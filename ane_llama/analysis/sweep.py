"""Quality, memory and time over cache sizes, with the text streamed through the real InputManager."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ane_llama.model.scoring import Score
from ane_llama.progress import track
from ane_llama.runtime.engines import Engine
from ane_llama.runtime.session import Session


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


def measure(engine: Engine, case: Case, ids: Sequence[int], scored: int) -> Row:
    """Stream the ids, and score the last `scored` of them."""
    session = Session(engine, case.n_sinks, case.cache_size)
    score, seconds, first = Score(), [], len(ids) - scored - 1
    for part, scoring in ((ids[:first], False), (ids[first:-1], True)):
        start = time.perf_counter()
        for step in session.feed(part):
            seconds.append(time.perf_counter() - start)
            if scoring:
                logits, end = step.logits(), session.manager.position + 1
                score.add(logits, targets=torch.tensor(ids[end - len(logits) : end]))
            start = time.perf_counter()
    signature = engine.signature
    cache_bytes = 2 * 2 * signature.config.n_layers * math.prod(signature.cache_shape(case.cache_size))
    return Row(
        **vars(case),
        perplexity=score.perplexity,
        cache_bytes=cache_bytes,
        step_ms=1000 * statistics.median(seconds),
        engine=engine.name,
    )


def sweep(engine_for: Callable[[Case], Engine], cases: Sequence[Case], ids: Sequence[int]) -> list[Row]:
    """One row per case. Every row scores the second half of the same ids."""
    return [measure(engine_for(s), s, ids, len(ids) // 2) for s in track(cases, "Sweeping", len(cases))]


def smallest_within(rows: Sequence[Row], tolerance: float) -> Row:
    best = min(row.perplexity for row in rows)
    good = [row for row in rows if row.perplexity <= best * (1 + tolerance)]
    return min(good, key=lambda row: (row.cache_size, row.perplexity))
