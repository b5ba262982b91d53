"""Tokens per model call on chat prompts: python benchmarks/speculation.py [MODEL,ROWS,TEMPERATURE...]"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import remembered, shaped, table

from ane_llama.pte.container import read_contents
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import load

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()


def answers(path: Path, temperature: float) -> Iterator[Generation]:
    """128 tokens for each prompt, from an empty cache and the drafter as the file holds it."""
    model = load(path)
    for seed, prompt in enumerate(PROMPTS):
        model.session.manager.reset()
        model.chat(
            [{"role": "user", "content": prompt}], temperature=temperature, seed=seed, n_steps=128
        )
        yield model.last


def loops(ids: list[int]) -> bool:
    """An answer that repeats itself is easy to guess, and would flatter the figure."""
    runs = [tuple(ids[i : i + 8]) for i in range(len(ids) - 7)]
    return len(set(runs)) < 0.85 * len(runs)


def decoded(result: Generation) -> int:
    """Tokens that decode calls drew: not the first, which the prefill gives, but the stop token."""
    return len(result.token_ids) - (result.stop_reason != "stop_token")


def tokens_per_call(model: str, rows: str, temperature: float) -> dict:
    # The prompts and answers fit 256 tokens, and a larger cache would only slow the emulator.
    path = shaped(model, f"--seq_length {rows} --max_seq_length 256")
    kept = [result for result in answers(path, temperature) if not loops(result.token_ids)]
    share = len(read_contents(path).ngram_table) / path.stat().st_size
    return {
        "kept": len(kept),
        "per_call": sum(map(decoded, kept)) / sum(r.decode_calls for r in kept),
        "share": share,
    }


if __name__ == "__main__":
    lines = []
    for case in sys.argv[1:] or (
        "135M-Instruct,32,0",
        "135M-Instruct,64,0",
        "135M-Instruct,32,0.6",
        "granite,32,0",
    ):
        model, rows, temperature = case.split(",")
        found = remembered(
            f"speculation-{case}", partial(tokens_per_call, model, rows, float(temperature))
        )
        kept = f"{found['kept']} of {len(PROMPTS)}"
        lines.append(
            [model, rows, temperature, kept, f"{found['per_call']:.2f}", f"{found['share']:.1%}"]
        )
    table(
        "Model | Rows | Temperature | Answers that do not loop | Tokens per call | Drafter's share",
        lines,
    )
