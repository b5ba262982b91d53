"""Texts that a float model writes for the benchmarks. They are made once, and serve every side."""

from functools import partial
from itertools import takewhile
from pathlib import Path

from harness import hub, remembered, revision

from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.quantization.samples import fixed, openings, sample

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()
SAMPLES, SAMPLE_TOKENS = 68, 256  # as a default export has them
DIALOGUE_TOKENS = 160


def _samples(model: str) -> dict:
    checkpoint = open_checkpoint(hub(model))
    scripts = openings(checkpoint.config, checkpoint.tokenizer, SAMPLES, 0)
    return {"ids": sample(read_weights(checkpoint), scripts, SAMPLE_TOKENS, 0).tokens.tolist()}


def calibration_samples(model: str) -> list[list[int]]:
    measure = partial(_samples, model)
    return remembered(f"samples-{model}", measure, revision(model), of_our_code=False)["ids"]


def _dialogues(model: str, count: int) -> dict:
    checkpoint = open_checkpoint(hub(model))
    tokenizer = checkpoint.tokenizer
    if tokenizer.chat_template is None:
        return {"pairs": []}
    questions = ([{"role": "user", "content": prompt}] for prompt in PROMPTS[:count])
    prompts = [tokenizer.chat_template.encode(messages)[0] for messages in questions]
    written = sample(read_weights(checkpoint), list(map(fixed, prompts)), DIALOGUE_TOKENS, 1)
    pairs = []
    for prompt, ids in zip(prompts, written.tokens.tolist(), strict=True):
        answer = takewhile(lambda id_: id_ not in tokenizer.stop_ids, ids[len(prompt) :])
        pairs.append([prompt, list(answer)])
    return {"pairs": pairs}


def dialogues(model: str, count: int) -> list[tuple[list[int], list[int]]]:
    """The ids of chat prompts that nothing is calibrated on, and of an answer to each."""
    measure = partial(_dialogues, model, count)
    found = remembered(f"dialogues-{model}", measure, revision(model), PROMPTS, of_our_code=False)
    return found["pairs"]
