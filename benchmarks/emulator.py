"""An emulator step beside an eager fp32 step, and fp16's KL to transformers: python benchmarks/emulator.py TEXT"""

import sys
import time
from pathlib import Path

import torch
from harness import exported, hub
from transformers import AutoModelForCausalLM

from ane_llama.checkpoints import open_checkpoint
from ane_llama.model.scoring import Score
from ane_llama.pte.container import read_contents
from ane_llama.runtime.engines import open_engine
from ane_llama.runtime.loading import eager_session
from ane_llama.runtime.session import Session
from ane_llama.runtime.tokenizer_choice import pte_tokenizer
from ane_llama.tokenizers.text import windows

if __name__ == "__main__":
    path, _ = exported("135M", "--seq_length 64")
    contents = read_contents(path)
    ids = next(windows(Path(sys.argv[1]), pte_tokenizer(path, contents, None), 512))
    emulated = Session(open_engine(path, contents.signature, "emulator"))
    eager = eager_session(open_checkpoint(hub("135M")), 64, 960)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(hub("135M"), dtype=torch.float32)(torch.tensor([ids]))
    print(f"KL to transformers: {Score().add(emulated.logits(ids), reference=reference.logits[0]).kl:.5f}")
    times = {emulated: [], eager: []}
    for _ in range(10):
        for session, taken in times.items():
            start = time.perf_counter()
            session.step(ids[:64])
            taken.append(1000 * (time.perf_counter() - start))
    ours, base = (sorted(taken)[5] for taken in times.values())
    print(f"Step: emulator {ours:.0f} ms, eager fp32 {base:.0f} ms, ratio {ours / base:.2f}")
