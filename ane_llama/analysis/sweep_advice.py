"""Which row of a sweep to choose, and how to export and run it."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from ane_llama.analysis.recall import FACTS, POOR_RECALL
from ane_llama.analysis.source import Source
from ane_llama.analysis.sweep_rows import Baseline, Row
from ane_llama.pte.limits import MAX_SEQ_LENGTH
from ane_llama.pte.signature import Signature

log = logging.getLogger(__name__)


def recall_counts(rows: Sequence[Row], baseline: Baseline) -> bool:
    """A model that forgets even with the whole text in view says nothing about its cache."""
    if baseline.recall is None:
        return False
    if any((row.recall or 0) >= POOR_RECALL for row in (*rows, baseline)):
        return True
    log.warning(
        "the model recalls only %.0f%% of the facts even with %s, so recall says little about "
        "the cache. Try fewer `tokens`.",
        100 * baseline.recall,
        baseline.label,
    )
    return not baseline.full_context


def recommend(rows: Sequence[Row], tolerance: float, by_recall: bool) -> Row:
    """The cheapest row that is near the best in recall, and among those in perplexity."""
    if by_recall:
        one_fact = 1 / len(FACTS)  # either way, that much is chance
        least = max(row.recall or 0 for row in rows) * (1 - tolerance) - one_fact
        rows = [row for row in rows if (row.recall or 0) >= least]
    most = min(row.perplexity for row in rows) * (1 + tolerance)
    return min((row for row in rows if row.perplexity <= most), key=_cost)


def _cost(row: Row) -> tuple[float, int, float]:
    speed = math.prod(row.estimated_tokens_per_s or ())  # the same for all, without a chip
    return -speed, row.cache_size, row.perplexity


def advice(row: Row, percent: float, by_recall: bool) -> str:
    merit = "quickest" if row.estimated_tokens_per_s else "smallest"
    measures = "recall and perplexity" if by_recall else "perplexity"
    running = f"`n_sinks={row.n_sinks}`"
    if row.eviction:
        running += f" `eviction={row.eviction}`"
    return (
        f"Recommended: cache_size {row.cache_size}, n_sinks {row.n_sinks}, "
        f"seq_length {row.seq_length}, the {merit} within {percent:g}% of the best {measures}. "
        f"Run it with {running}."
    )


def export_options(source: Source, signature: Signature, row: Row) -> dict[str, Any]:
    """The arguments of `export` for a file in the row's shapes, with the signature's weights.

    They lack `checkpoint` for a .pte, which does not say where its checkpoint is.
    """
    made = signature.quantization
    options: dict[str, Any] = {
        "checkpoint": source.checkpoint,
        "params": source.params,
        "tokenizer": source.tokenizer,
        "rope_scale_factor": source.rope_scale_factor,
        "adapter": source.adapter,
        "coreml_quantize": made.linears,
        "zero_points": made.zero_points,
        "seq_length": row.seq_length,
        "cache_size": row.cache_size,
    }
    if signature.backend == "xnnpack" or (made.linears == "c4w" and made.group_size):
        options |= {"backend": "xnnpack", "group_size": made.group_size}
    elif signature.backend == "coreml" and signature.dtype == "fp32":
        options["dtype"] = "fp32"
    length = row.cache_size + row.seq_length
    if length > MAX_SEQ_LENGTH:
        options["max_seq_length"] = min(length, signature.rope_limit or length)
    return {name: value for name, value in options.items() if value}
