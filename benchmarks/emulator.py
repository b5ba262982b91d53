"""An emulator step beside an eager fp32 step, and fp16's KL to transformers: python benchmarks/emulator.py TEXT"""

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
from ane_llama.tokenizers.text import windows

if __name__ == "__main__":
    path, _ = exported("135M", "--seq_length 64")
    model = load(path, engine="emulator")
    ids = next(windows(Path(sys.argv[1]), model.tokenizer, 512))
    emulated, eager = (
        model.session,
        from_checkpoint(open_checkpoint(hub("135M"))).resized(64, 960).session,
    )
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(hub("135M"), dtype=torch.float32)(
            torch.tensor([ids])
        )
    print(
        f"KL to transformers: {Score().add(emulated.logits(ids), reference=reference.logits[0]).kl:.5f}"
    )
    times = {emulated: [], eager: []}
    for _ in range(10):
        for session, taken in times.items():
            start = time.perf_counter()
            session.step(ids[:64])
            taken.append(1000 * (time.perf_counter() - start))
    ours, base = (sorted(taken)[5] for taken in times.values())
    print(f"Step: emulator {ours:.0f} ms, eager fp32 {base:.0f} ms, ratio {ours / base:.2f}")
