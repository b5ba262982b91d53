"""A new question behind a 600-token system prompt: python benchmarks/saved_prompt.py [MODEL.pte]

Each timing is a new process, from after `load` to the first token. The two sides alternate.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from harness import table
from served import model_path, serving

import ane_llama

SYSTEM_TOKENS = 600
REPEATS = 5
RULES = Path(__file__).with_name("tuning_prompts.txt").read_text().split()
QUESTIONS = Path(__file__).with_name("prompts.txt").read_text().splitlines()


def conversation(system: str, index: int) -> list[dict]:
    return [{"role": "system", "content": system}, {"role": "user", "content": QUESTIONS[index]}]


def first_token(path: str, system: str, index: str, saved: str = "") -> None:
    model = ane_llama.load(path)
    start = time.perf_counter()
    if saved:
        model.load_state(saved)
    model.chat(conversation(system, int(index)), n_steps=1, temperature=0)
    seconds, result = time.perf_counter() - start, model.last
    print(json.dumps([seconds, len(result.prompt_token_ids) - result.reused_tokens]))


def in_a_new_process(*arguments: object) -> list[float]:
    command = [sys.executable, __file__, "--first_token", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    path = model_path()
    model, words = ane_llama.load(path), []
    while model.chat_request(conversation(" ".join(words), 0)).n_sinks < SYSTEM_TOKENS:
        words.append(RULES[len(words) % len(RULES)])
    system, rows = " ".join(words), []
    with tempfile.TemporaryDirectory() as folder, serving(path) as (url, _):
        saved = Path(folder, "prompt")
        model.chat(conversation(system, 0), n_steps=1)
        model.save_state(saved)
        print(f"The saved prompt takes {saved.stat().st_size / 1e6:.1f} MB.")
        ask = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
        ask(model="any", messages=conversation(system, 0), max_tokens=1)
        for index in range(1, REPEATS + 1):
            request = model.chat_request(conversation(system, index))
            usage = ask(model="any", messages=conversation(system, index), max_tokens=1).usage
            served = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
            whole, _ = in_a_new_process(path, system, index)
            quick, fed = in_a_new_process(path, system, index, saved)
            rows.append(
                [len(request.ids) - request.n_sinks, fed, served, whole, quick, quick / whole]
            )
    rows.append([statistics.median(column) for column in zip(*rows, strict=True)])
    header = (
        "Last turn's tokens | Fed after loading | Fed by serve | Seconds, all fed | Saved | Ratio"
    )
    table(header, [[f"{value:.3g}" for value in row] for row in rows])
    print("The last row has the medians.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first_token"]:
        first_token(*sys.argv[2:])
    else:
        main()
