"""20,000 tokens through 256 slots, beside the window recomputed: python benchmarks/long_run.py TEXT [EVICTION]"""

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
from ane_llama.tokenizers.text import windows

TOKENS, SCORED, CACHE, STRIDE = 20_000, 2000, 256, 50

if __name__ == "__main__":
    model = from_checkpoint(open_checkpoint(hub("135M")))
    ids = next(windows(Path(sys.argv[1]), model.tokenizer, TOKENS + 1))
    session, rows, sliding = model.resized(64, CACHE, None, *sys.argv[2:]).session, [], Score()
    for start in range(0, TOKENS, SCORED):
        times, before = [], time.perf_counter()
        for step in session.feed(ids[start : start + SCORED]):
            times.append(time.perf_counter() - before)
            if start == TOKENS - SCORED:
                end = session.manager.position + 1
                sliding.add(
                    step.logits(), targets=torch.tensor(ids[end - len(step.parts[0]) : end])
                )
            before = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e6 if sys.platform == "darwin" else 1e3
        )
        rows.append([start + SCORED, f"{1000 * statistics.median(times):.0f}", f"{peak:.0f}"])
    table("Tokens | Step, ms | Peak memory, MB", rows)

    # A fresh window for every STRIDE tokens, placed so that they see CACHE tokens on average.
    session, fresh, context = (
        model.resized(96, CACHE + STRIDE).session,
        Score(),
        CACHE - STRIDE // 2,
    )
    for start in range(TOKENS - SCORED, TOKENS, STRIDE):
        logits = session.logits_after(ids[start - context : start + STRIDE], context)
        fresh.add(logits, targets=torch.tensor(ids[start + 1 : start + STRIDE + 1]))
    print(
        f"Perplexity of the last {SCORED}: {sliding.perplexity:.2f} sliding, {fresh.perplexity:.2f} recomputed"
    )
