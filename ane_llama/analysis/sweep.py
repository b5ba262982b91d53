"""Quality, memory and time over cache sizes, with the text streamed through the real InputManager."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ane_llama.analysis.device_cost import Chip, cache_bytes, estimate
from ane_llama.analysis.recall import FACTS, POOR_RECALL, plant, recall
from ane_llama.model.scoring import Score
from ane_llama.progress import track
from ane_llama.pte.signature import Signature
from ane_llama.runtime.model import Model
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows


@dataclass(frozen=True)
class Case:
    cache_size: int
    n_sinks: int
    seq_length: int
    eviction: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Row(Case):
    perplexity: float
    cache_bytes: int  # in fp16, as a device holds it
    step_ms: float
    engine: str
    recall: float | None = None
    estimated_tokens_per_s: tuple[float, float] | None = None
    estimated_memory_bytes: tuple[int, int] | None = None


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
    size, step_ms = (
        cache_bytes(session.signature, case.cache_size),
        1000 * statistics.median(seconds),
    )
    return Row(
        **vars(case),
        perplexity=score.perplexity,
        cache_bytes=size,
        step_ms=step_ms,
        engine=session.engine.name,
    )


def sweep(
    model: Model, cases: Sequence[Case], text: Path, tokens: int, with_recall: bool = False
) -> list[Row]:
    """One row per case. Every row scores the second half of the same ids, and is asked for the same facts."""
    for case in cases:
        model.signature.check_window(case.cache_size)
    ids = next(windows(text, model.tokenizer, tokens))
    quiz, rows = plant(ids, model.tokenizer) if with_recall else None, []
    for case in track(cases, "Sweeping", len(cases)):
        session = model.resized(
            case.seq_length, case.cache_size, case.n_sinks, case.eviction
        ).session
        row = measure(session, case, ids, tokens // 2)
        rows.append(replace(row, recall=recall(session, quiz)) if quiz else row)
    return rows


def with_estimate(row: Row, signature: Signature, chip: Chip) -> Row:
    """For a file exported in the row's shapes."""
    found = estimate(replace(signature, seq_length=row.seq_length, cache_size=row.cache_size), chip)
    return replace(
        row, estimated_tokens_per_s=found.tokens_per_s, estimated_memory_bytes=found.memory_bytes
    )


def recalls_at_all(rows: Sequence[Row]) -> bool:
    return any((row.recall or 0) >= POOR_RECALL for row in rows)


def recommend(rows: Sequence[Row], tolerance: float, by_recall: bool) -> Row:
    """The cheapest of the rows that are near the best in recall, and of those near the best in perplexity."""
    if by_recall:
        # One fact either way is chance.
        least = max(row.recall or 0 for row in rows) * (1 - tolerance) - 1 / len(FACTS)
        rows = [row for row in rows if (row.recall or 0) >= least]
    best = min(row.perplexity for row in rows)
    good = [row for row in rows if row.perplexity <= best * (1 + tolerance)]
    return min(
        good,
        key=lambda row: (
            -math.prod(row.estimated_tokens_per_s or ()),
            row.cache_size,
            row.perplexity,
        ),
    )
