"""What quantization costs on a task: ARC-Easy's science questions, answered with a letter.

    python benchmarks/task_accuracy.py arc_easy.jsonl

Each line of the file has `query`, `choices` and `gold`, as in mosaicml/llm-foundry's copy.
"""

import json
import sys
from functools import partial
from pathlib import Path
from string import ascii_uppercase

from harness import ane_llama, hub, remembered, revision, scratch, table, with_weights

TASK, QUESTIONS = "arc_easy_letters", 100
MODEL = "1.7B-Instruct"
FORMS = ("c4w", "lut4 --max_size 940.3")  # the size of llama.cpp's IQ4_XS


def _example(line: str) -> dict[str, str]:
    question = json.loads(line)
    lettered = zip(ascii_uppercase, question["choices"], strict=False)
    choices = [f"{letter}. {choice}" for letter, choice in lettered]
    prompt = "\n".join([question["query"], *choices, "Answer:"])
    return {"prompt": prompt, "letter": ascii_uppercase[question["gold"]]}


def write_task(questions: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    examples = folder / "examples.json"
    lines = questions.read_text().splitlines()[:QUESTIONS]
    examples.write_text(json.dumps(list(map(_example, lines))))
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(examples)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "letter",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))  # JSON is YAML


def accuracy(source: str | Path, questions: Path) -> dict[str, float]:
    folder = scratch(TASK)
    write_task(questions, folder)
    found = ane_llama("eval", "-c", source, "--tasks", TASK, "--include_path", folder)
    scores = found["tasks"][TASK]
    return {"right": scores["exact_match,none"], "error": scores["exact_match_stderr,none"]}


def main(questions: Path) -> None:
    sources: dict[str, str | Path] = {"float32": hub(MODEL)}
    sources |= {form: with_weights(MODEL, f"--coreml-quantize {form}")[1] for form in FORMS}
    rows = []
    for name, source in sources.items():
        found = remembered(TASK, partial(accuracy, source, questions), revision(MODEL))
        rows.append([name, f"{found['right']:.1%}", f"{found['error']:.1%}"])
    table("Weights | Right | Standard error", rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
