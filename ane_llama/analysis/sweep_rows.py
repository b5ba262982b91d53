"""One row of a sweep: a way to run the cache, and what streaming a text through it shows."""

import csv
import io
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ane_llama.analysis.device_cost import cache_bytes
from ane_llama.model.scoring import Score
from ane_llama.runtime.session import Session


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

    def figures(self) -> dict[str, Any]:
        """The fields that were asked for."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Baseline(Row):
    """The row with the largest cache that the model has."""

    full_context: bool = False  # whether that cache held the whole text

    @property
    def label(self) -> str:
        if self.full_context:
            return "full context"
        return f"the model's largest cache, {self.cache_size}"


def measure(session: Session, case: Case, ids: Sequence[int], scored: int) -> Row:
    """Stream the ids, and score the last `scored` of them."""
    first = len(ids) - scored - 1
    for _ in session.feed(ids[:first]):
        pass
    score, seconds = Score(), []
    start = time.perf_counter()
    for step in session.feed(ids[first:-1]):
        logits = step.logits()  # timed too: a decode step runs the head
        seconds.append(time.perf_counter() - start)
        end = session.manager.position + 1
        score.add(logits, targets=torch.tensor(ids[end - len(logits) : end]))
        start = time.perf_counter()
    return Row(
        **asdict(case),
        perplexity=score.perplexity,
        cache_bytes=cache_bytes(session.signature, case.cache_size),
        step_ms=1000 * statistics.median(seconds),
        engine=session.engine.name,
    )


def csv_text(rows: Sequence[Row]) -> str:
    records = [_columns(row) for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _columns(row: Row) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in row.figures().items():
        if isinstance(value, tuple):
            columns[f"{name}_low"], columns[f"{name}_high"] = value
        else:
            columns[name] = value
    return columns
