"""Tokens per model call on chat prompts: python benchmarks/speculation.py [ROWS,TEMPERATURE...]"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from harness import exported, remembered, table

from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import load

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()


def answers(path: Path, temperature: float) -> Iterator[Generation]:
    """128 tokens for each prompt, from an empty cache and the drafter as the file holds it."""
    model = load(path)
    for seed, prompt in enumerate(PROMPTS):
        model.session.manager.reset()
        model.chat([{"role": "user", "content": prompt}], temperature=temperature, seed=seed, n_steps=128)
        yield model.last


def loops(ids: list[int]) -> bool:
    """An answer that repeats itself is easy to guess, and would flatter the figure."""
    runs = [tuple(ids[i : i + 8]) for i in range(len(ids) - 7)]
    return len(set(runs)) < 0.85 * len(runs)


def decoded(result: Generation) -> int:
    """Tokens that decode calls drew: not the first, which the prefill gives, but the stop token."""
    return len(result.token_ids) - (result.stop_reason != "stop_token")


def tokens_per_call(path: Path, rows: int, temperature: float) -> dict:
    """A smaller draft in the same file accepts what a file of that many rows would."""
    draft = Drafter.draft
    with patch.object(Drafter, "draft", lambda self, root, _, *rest: draft(self, root, rows, *rest)):
        kept = [result for result in answers(path, temperature) if not loops(result.token_ids)]
    return {"kept": len(kept), "per_call": sum(map(decoded, kept)) / sum(result.decode_calls for result in kept)}


if __name__ == "__main__":
    # The prompts and answers fit 256 tokens, and a larger cache would only slow the emulator.
    path, _ = exported("135M-Instruct", "--coreml-quantize c4w --seq_length 64 --max_seq_length 256")
    lines = []
    for case in sys.argv[1:] or ("64,0", "64,0.6", "32,0"):
        rows, temperature = case.split(",")
        found = remembered(f"speculation-{case}", partial(tokens_per_call, path, int(rows), float(temperature)))
        lines.append([rows, temperature, f"{found['kept']} of {len(PROMPTS)}", f"{found['per_call']:.2f}"])
    table("Rows | Temperature | Answers that do not loop | Tokens per call", lines)
