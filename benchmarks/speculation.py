"""Tokens per model call in chat: python benchmarks/speculation.py [MODEL,ROWS,TEMPERATURE...]"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import remembered, shaped, table
from task_prompts import ANSWER_TOKENS, loops, own_prompts

from ane_llama.pte.container import read_contents
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import load

PROMPTS = [prompt for (prompt,) in own_prompts(tuning=False)]
CASES = ("135M-Instruct,32,0", "135M-Instruct,64,0", "135M-Instruct,32,0.6")
# The figures must not move with a model's own sampling settings.
PLAIN_SAMPLING = {"top_p": 0.9, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def answers(path: Path, temperature: float) -> Iterator[Generation]:
    """Each from an empty cache, and the drafter as the file holds it."""
    model = load(path)
    for seed, prompt in enumerate(PROMPTS):
        model.session.manager.reset()
        messages = [{"role": "user", "content": prompt}]
        model.chat(
            messages, temperature=temperature, seed=seed, n_steps=ANSWER_TOKENS, **PLAIN_SAMPLING
        )
        yield model.last


def decoded(result: Generation) -> int:
    """Tokens that decode calls sampled: the prefill gives the first, and a stop token counts."""
    stop_tokens = 1 if result.stop_reason == "stop_token" else 0
    return len(result.token_ids) - 1 + stop_tokens


def tokens_per_call(model: str, rows: str, temperature: float) -> dict:
    # The prompts and answers fit 256 tokens, and a larger cache would only slow the emulator.
    path = shaped(model, f"--seq_length {rows} --max_seq_length 256")
    kept = [result for result in answers(path, temperature) if not loops(result.token_ids)]
    calls = sum(result.decode_calls for result in kept)
    share = len(read_contents(path).ngram_table) / path.stat().st_size
    return {"kept": len(kept), "per_call": sum(map(decoded, kept)) / calls, "share": share}


def table_row(case: str) -> list[str]:
    model, rows, temperature = case.split(",")
    measure = partial(tokens_per_call, model, rows, float(temperature))
    found = remembered(f"speculation-{case}", measure)
    kept = f"{found['kept']} of {len(PROMPTS)}"
    return [model, rows, temperature, kept, f"{found['per_call']:.2f}", f"{found['share']:.1%}"]


if __name__ == "__main__":
    table(
        "Model | Rows | Temperature | Answers that do not loop | Tokens per call | Drafter's share",
        [table_row(case) for case in sys.argv[1:] or CASES],
    )
