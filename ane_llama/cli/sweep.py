"""ane-llama sweep"""

import argparse
import csv
import io
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ane_llama.cli import flags
from ane_llama.cli.streams import printable, show
from ane_llama.errors import AneLlamaError
from ane_llama.files import check_outputs, replacing
from ane_llama.pte.limits import SEQ_LENGTH

if TYPE_CHECKING:
    from ane_llama.analysis.sweep import Case, Row
    from ane_llama.pte.signature import Signature

log = logging.getLogger(__name__)

_STDOUT = (Path("/dev/stdout"), Path("/dev/fd/1"))  # by now these name stderr: see streams.prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    add = parser.add_argument
    add("--text", type=flags.path, required=True, metavar="FILE", help="a UTF-8 text")
    add("--tokens", type=int, default=2048, metavar="N", help="the second half is scored (default: %(default)s)")
    add(
        "--cache_size",
        type=int,
        nargs="+",
        metavar="N",
        help="default: up to five aligned sizes, each about half the next",
    )
    add("--n_sinks", type=int, nargs="+", metavar="N", help="default: 4, fewer for a tiny cache")
    add("--seq_length", type=int, nargs="+", metavar="N", help=f"default: {SEQ_LENGTH}, or that of the .pte")
    add(
        "--tolerance",
        type=float,
        default=5,
        metavar="PERCENT",
        help="name the smallest cache this close to the best (default: 5)",
    )
    add(
        "--plot", type=flags.path, nargs="?", const=Path("sweep.png"), metavar="FILE", help="write a .png, .svg or .pdf"
    )
    add("--csv", type=flags.path, nargs="?", const=Path("sweep.csv"), metavar="FILE", help="write the rows")


def _check(args: argparse.Namespace) -> None:
    flags.check_source(args)
    if args.model:
        flags.refuse(args, ("rope_scale_factor", "adapter"), "on a .pte")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise AneLlamaError(f"--plot writes a .png, .svg or .pdf, not {args.plot.name}.")
    if args.plot and not find_spec("matplotlib"):
        raise AneLlamaError("--plot needs matplotlib. Run `pip install matplotlib`.")


def _cases(args: argparse.Namespace, signature: "Signature") -> list["Case"]:
    """What the flags ask for, and last the baseline: the largest cache."""
    from ane_llama.analysis.sweep import Case, default_sizes
    from ane_llama.runtime.input_manager import check_sinks, default_sinks

    config, largest = signature.config, signature.cache_size
    if not args.model:
        largest = min(args.tokens, config.trained_length or args.tokens, config.sliding_window or args.tokens) - 1
    lengths = args.seq_length or [signature.seq_length]
    cases = [
        Case(size, n_sinks, rows)
        for size in args.cache_size or default_sizes(min(largest, args.tokens // 2), lengths[0])
        for n_sinks in args.n_sinks or [default_sinks(size)]
        for rows in lengths
    ]
    for case in cases:
        check_sinks(case.n_sinks, case.cache_size)
        if args.model and (case.cache_size > largest or case.seq_length != signature.seq_length):
            raise AneLlamaError(
                f"{args.model} has cache_size {largest} and seq_length {signature.seq_length}, so it "
                f"cannot run {case.cache_size} and {case.seq_length}. Sweep the checkpoint with -c."
            )
    return [*cases, Case(largest, default_sinks(largest), cases[0].seq_length)]


def _print_table(rows: Sequence["Row"], baseline: "Row") -> None:
    show(f"cache_size  n_sinks  seq_length  perplexity  vs baseline  cache MB (fp16)  step ms ({baseline.engine})")
    for row in rows:
        show(
            f"{row.cache_size:>10}{row.n_sinks:>9}{row.seq_length:>12}{row.perplexity:>12.2f}"
            f"{row.perplexity / baseline.perplexity - 1:>+13.1%}{row.cache_bytes / 1e6:>17.2f}{row.step_ms:>9.1f}"
        )


def main(args: argparse.Namespace) -> int:
    _check(args)
    from ane_llama.analysis.sweep import smallest_within, sweep

    model = flags.open_model(args, eager=not args.model)
    check_outputs([path for path in (args.csv, args.plot) if path and path not in _STDOUT], [args.text, *model.files])
    *rows, baseline = sweep(model, _cases(args, model.signature), args.text, args.tokens)
    if args.model:
        log.info(
            "Smaller caches are masked down, so each step time is that of the exported size, %d.", baseline.cache_size
        )
    full = baseline.cache_size >= args.tokens - 2
    label = "full context" if full else f"the model's largest cache, {baseline.cache_size}"
    scored = f"tokens {args.tokens - args.tokens // 2} to {args.tokens - 1}"
    pick = smallest_within(rows, args.tolerance / 100)
    if args.json:
        extras = {"baseline": asdict(baseline) | {"full_context": full}, "recommended": asdict(pick)}
        show(json.dumps({"rows": [asdict(row) for row in rows], **extras}))
    else:
        _print_table(rows, baseline)
        show(f"Baseline on {scored}: perplexity {baseline.perplexity:.2f} with {label}.")
        show(f"Smallest within {args.tolerance:g}% of the best: cache_size {pick.cache_size}, n_sinks {pick.n_sinks}.")
    if args.csv:
        writer = csv.DictWriter(text := io.StringIO(), list(asdict(baseline)))
        writer.writeheader()
        writer.writerows(map(asdict, rows))
        if args.csv in _STDOUT:
            show(text.getvalue(), end="", verbatim=True)
        else:
            with replacing(args.csv) as partial_file:
                partial_file.write_text(text.getvalue(), newline="")
    if args.plot:
        from ane_llama.analysis.plot import plot

        plot(rows, baseline, label, printable(f"{Path(args.model or args.checkpoint).name}, {scored}"), args.plot)
    return 0
