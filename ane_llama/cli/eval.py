"""ane-llama eval"""

import argparse
import json
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ane_llama.cli import flags
from ane_llama.cli.streams import show
from ane_llama.errors import AneLlamaError

if TYPE_CHECKING:
    from ane_llama.runtime.model import Model

_WINDOWS, _WINDOW_SIZE = 16, 512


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
    add("--windows", type=int, metavar="N", help=f"default: {_WINDOWS}")
    add(
        "--window_size",
        type=int,
        help=f"tokens; the second half is scored (default: {_WINDOW_SIZE})",
    )
    add("--tasks", nargs="+", metavar="NAME", help="tasks of lm-evaluation-harness")
    add("--include_path", type=flags.path, metavar="DIR", help="a folder of your own tasks")
    add("--limit", type=int, metavar="N", help="examples of each task (default: all)")


def _check(args: argparse.Namespace) -> None:
    flags.check_source(args)
    if not (args.text or args.tasks):
        raise AneLlamaError("give --text with a file, or --tasks, or both.")
    if not args.text:
        flags.refuse(args, ("windows", "window_size"), "without --text")
    if not args.tasks:
        flags.refuse(args, ("include_path", "limit"), "without --tasks")
    elif not find_spec("lm_eval"):
        raise AneLlamaError("--tasks needs lm-evaluation-harness. Run `pip install lm-eval`.")
    if args.model and not args.reference:
        flags.refuse(args, ("rope_scale_factor", "adapter"), "on a .pte")
        if args.device not in (None, "auto", "cpu"):
            flags.refuse(args, ("device",), "on a .pte, which runs on its own engine")


def _reference(args: argparse.Namespace, model: "Model") -> "Model":
    from ane_llama.analysis.eager import from_checkpoint
    from ane_llama.model.devices import choose_device
    from ane_llama.quantization.store import open_source

    # These describe -c, or else the reference.
    described = args.model or args.reference == args.checkpoint
    params, factor = (args.params, args.rope_scale_factor) if described else (None, None)
    source = open_source(
        args.reference,
        params,
        rope_scale_factor=factor,
        adapter=args.adapter if args.model else None,
    )
    return from_checkpoint(source, tokenizer=model.tokenizer, device=choose_device(args.device))


def _task_lines(
    ours: dict[str, dict[str, Any]], theirs: dict[str, dict[str, Any]] | None
) -> Iterator[str]:
    for task, scores in ours.items():
        for key, value in scores.items():
            metric, comma, filtered = key.partition(",")
            if comma and isinstance(value, int | float) and not metric.endswith("_stderr"):
                error = scores.get(f"{metric}_stderr,{filtered}")
                spread = f" +/- {error:.4f}" if isinstance(error, float) else ""
                against = f" (reference {theirs[task][key]:.4f})" if theirs else ""
                yield f"{task}: {key.removesuffix(',none')} {value:.4f}{spread}{against}"


def main(args: argparse.Namespace) -> int:
    _check(args)
    from ane_llama.analysis.evaluate import evaluate

    model = flags.open_model(args, eager=not args.model)
    reference = _reference(args, model) if args.reference else None
    if args.tasks:
        os.environ.setdefault(
            "HF_UPDATE_DOWNLOAD_COUNTS", "0"
        )  # or even a local data file is reported to a server
        from ane_llama.analysis.tasks import find_tasks, run_tasks

        tasks = (*find_tasks(args.tasks, args.include_path and Path(args.include_path)), args.limit)
    figures: dict[str, Any] = dict.fromkeys(("perplexity", "kl", "top1", "tokens"))
    lines = []
    if args.text:
        score, engine = evaluate(
            model, reference, args.text, args.windows or _WINDOWS, args.window_size or _WINDOW_SIZE
        )
        figures |= {"perplexity": score.perplexity, "tokens": score.tokens, "engine": engine}
        figures |= {"kl": score.kl, "top1": score.top1} if reference else {}
        against = f", KL {score.kl:.4f}, top-1 agreement {score.top1:.1%}" if reference else ""
        lines.append(
            f"perplexity {score.perplexity:.2f}{against} ({score.tokens} tokens, {engine} engine)"
        )
    if args.tasks:
        figures["tasks"] = run_tasks(model, *tasks)
        figures["engine"] = model.session.engine.name if args.model else "eager"
        if reference:
            figures["reference_tasks"] = run_tasks(reference, *tasks)
        lines += _task_lines(figures["tasks"], figures.get("reference_tasks"))
    show(json.dumps(figures, default=float) if args.json else "\n".join(lines))
    return 0
