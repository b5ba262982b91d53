"""An emulator step beside an eager fp32 step, and fp16's KL to transformers.

python benchmarks/emulator.py TEXT
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from harness import exported, hub
from transformers import AutoModelForCausalLM

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.model.scoring import Score
from ane_llama.runtime.model import load
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows

MODEL, ROWS, CACHE, TOKENS, REPEATS = "135M", 64, 960, 512, 10


def step_ms(session: Session, ids: list[int]) -> float:
    """Of the body and the head."""
    start = time.perf_counter()
    session.step(ids).logits(0)
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def main(text: Path) -> None:
    path, _ = exported(MODEL, f"--seq_length {ROWS}")
    model = load(path, engine="emulator")
    ids = next(windows(text, model.tokenizer, TOKENS))
    peer = AutoModelForCausalLM.from_pretrained(hub(MODEL), dtype=torch.float32)
    score = Score().add(model.session.logits(ids), reference=peer(torch.tensor([ids])).logits[0])
    print(f"KL to transformers: {score.kl:.5f}")

    eager = from_checkpoint(open_checkpoint(hub(MODEL))).resized(ROWS, CACHE).session
    # In turns, so that a busy moment slows both.
    pairs = [
        (step_ms(model.session, ids[:ROWS]), step_ms(eager, ids[:ROWS])) for _ in range(REPEATS)
    ]
    ours, base = map(statistics.median, zip(*pairs, strict=True))
    print(f"Step: emulator {ours:.0f} ms, eager fp32 {base:.0f} ms, ratio {ours / base:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
