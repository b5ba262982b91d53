"""ane-llama eval"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from ane_llama.cli import flags
from ane_llama.cli.streams import show

if TYPE_CHECKING:
    from ane_llama.analysis.evaluate import Evaluation, TaskScores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_device(parser, "-c and --reference")
    add = parser.add_argument
    add("--text", type=flags.path, metavar="FILE", help="a UTF-8 text")
    add(
        "--reference",
        metavar="CHECKPOINT",
        help="the float model, for KL and top-1 agreement, and for its task scores",
    )
    add("--windows", type=int, metavar="N", help="default: 16")
    add("--window_size", type=int, help="tokens; the second half is scored (default: 512)")
    add("--tasks", nargs="+", metavar="NAME", help="tasks of lm-evaluation-harness")
    add("--include_path", type=flags.path, metavar="DIR", help="a folder of your own tasks")
    add("--limit", type=int, metavar="N", help="examples of each task (default: all)")


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.evaluate import EvalOptions, evaluate

    result = evaluate(**{option.name: getattr(args, option.name) for option in fields(EvalOptions)})
    if args.json:
        figures = asdict(result)
        for key in ("tasks", "reference_tasks"):
            if figures[key] is None:
                del figures[key]
        show(json.dumps(figures, default=float))
        return 0
    if result.perplexity is not None:
        show(_text_line(result))
    for line in _task_lines(result.tasks or {}, result.reference_tasks):
        show(line)
    return 0


def _text_line(result: "Evaluation") -> str:
    line = f"perplexity {result.perplexity:.2f}"
    if result.kl is not None:
        line += f", KL {result.kl:.4f}, top-1 agreement {result.top1:.1%}"
    return f"{line} ({result.tokens} tokens, {result.engine} engine)"


def _task_lines(tasks: "TaskScores", reference: "TaskScores | None") -> Iterator[str]:
    for task, scores in tasks.items():
        for key, value in scores.items():
            metric, comma, filter_name = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            line = f"{task}: {key.removesuffix(',none')} {value:.4f}"
            error = scores.get(f"{metric}_stderr,{filter_name}")
            if isinstance(error, float):
                line += f" +/- {error:.4f}"
            if reference:
                line += f" (reference {reference[task][key]:.4f})"
            yield line
