"""20,000 tokens through 256 slots, beside the window recomputed.

python benchmarks/long_run.py TEXT [EVICTION]
"""

import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from harness import hub, table

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.model.scoring import Score
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows

TOKENS, SCORED, CACHE, STRIDE = 20_000, 2000, 256, 50


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def sliding(session: Session, ids: list[int]) -> Score:
    """Prints the time and the memory as the text goes on."""
    rows, score = [], Score()
    for start in range(0, TOKENS, SCORED):
        times, before = [], time.perf_counter()
        for step in session.feed(ids[start : start + SCORED]):
            logits = step.logits()
            times.append(time.perf_counter() - before)
            if start == TOKENS - SCORED:
                end = session.manager.position + 1
                score.add(logits, targets=torch.tensor(ids[end - step.rows : end]))
            before = time.perf_counter()
        step_ms = 1000 * statistics.median(times)
        rows.append([start + SCORED, f"{step_ms:.0f}", f"{peak_megabytes():.0f}"])
    table("Tokens | Step, ms | Peak memory, MB", rows)
    return score


def recomputed(session: Session, ids: list[int]) -> Score:
    """A fresh window for every STRIDE tokens, placed so that they see CACHE tokens on average."""
    score, context = Score(), CACHE - STRIDE // 2
    for start in range(TOKENS - SCORED, TOKENS, STRIDE):
        logits = session.logits_after(ids[start - context : start + STRIDE], context)
        score.add(logits, targets=torch.tensor(ids[start + 1 : start + STRIDE + 1]))
    return score


if __name__ == "__main__":
    model = from_checkpoint(open_checkpoint(hub("135M")))
    ids = next(windows(Path(sys.argv[1]), model.tokenizer, TOKENS + 1))
    ours = sliding(model.resized(64, CACHE, None, *sys.argv[2:]).session, ids)
    fresh = recomputed(model.resized(96, CACHE + STRIDE).session, ids)
    print(
        f"Perplexity of the last {SCORED}: {ours.perplexity:.2f} sliding, "
        f"{fresh.perplexity:.2f} recomputed"
    )
