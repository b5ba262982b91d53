"""Tokens per model call on chat prompts: python benchmarks/speculation.py [SEQ_LENGTH [TEMPERATURE...]]"""

import sys
from collections.abc import Iterator
from pathlib import Path

from harness import exported, table

from ane_llama.pte import read_contents
from ane_llama.runtime.generation import Generation, Limits
from ane_llama.runtime.loading import open_runner
from ane_llama.runtime.sampling import Sampling

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()


def answers(path: Path, temperature: float, speculation: bool = True) -> Iterator[Generation]:
    """128 tokens for each prompt, from an empty cache and the drafter as the file holds it."""
    runner = open_runner(path, read_contents(path), None, None, None)
    for seed, prompt in enumerate(PROMPTS):
        runner.restart(Sampling(temperature, seed=seed), speculation)
        result, pieces = runner.continue_with(runner.tokenizer.chat_template.first_turn(None, prompt)[0], Limits(128))
        list(pieces)
        yield result


def loops(ids: list[int]) -> bool:
    """An answer that repeats itself is easy to guess, and would flatter the figure."""
    runs = [tuple(ids[i : i + 8]) for i in range(len(ids) - 7)]
    return len(set(runs)) < 0.85 * len(runs)


def decoded(result: Generation) -> int:
    """Tokens that decode calls drew: not the first, which the prefill gives, but the stop token."""
    return len(result.token_ids) - (result.stop_reason != "stop_token")


if __name__ == "__main__":
    rows, seq_length = [], int(sys.argv[1]) if sys.argv[1:] else 64
    # The prompts and answers fit 256 tokens, and a larger cache would only slow the emulator.
    path, _ = exported("135M-Instruct", f"--coreml-quantize c4w --seq_length {seq_length} --max_seq_length 256")
    for temperature in map(float, sys.argv[2:] or (0, 0.6)):
        kept = [result for result in answers(path, temperature) if not loops(result.token_ids)]
        per_call = sum(map(decoded, kept)) / sum(result.decode_calls for result in kept)
        rows.append([seq_length, temperature, f"{len(kept)} of {len(PROMPTS)}", f"{per_call:.2f}"])
    table("Rows | Temperature | Answers that do not loop | Tokens per call", rows)
