"""ane-llama sweep"""

import argparse
import json
import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ane_llama.cli import flags, with_flags
from ane_llama.cli.streams import show
from ane_llama.options import CHOICES
from ane_llama.pte.limits import SEQ_LENGTH

if TYPE_CHECKING:
    from ane_llama.analysis.sweep import Sweep
    from ane_llama.analysis.sweep_rows import Row

_STDOUT = (Path("/dev/stdout"), Path("/dev/fd/1"))  # by now these name stderr: see streams.prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def add_numbers(flag: str, default: str) -> None:
        add(flag, type=int, nargs="+", metavar="N", help=f"default: {default}")

    def add_output(flag: str, name: str, purpose: str) -> None:
        add(flag, type=flags.path, nargs="?", const=Path(name), metavar="FILE", help=purpose)

    flags.add_source(parser)
    add("--text", type=flags.path, required=True, metavar="FILE", help="a UTF-8 text")
    add(
        "--tokens",
        type=int,
        default=2048,
        metavar="N",
        help="the second half is scored (default: %(default)s)",
    )
    add_numbers("--cache_size", "up to five aligned sizes, each about half the next")
    add_numbers("--n_sinks", "4, fewer for a tiny cache")
    add("--eviction", choices=CHOICES["eviction"], nargs="+", help="default: sinks")
    add_numbers("--seq_length", f"{SEQ_LENGTH}, or that of the .pte")
    add(
        "--tolerance",
        type=float,
        default=5,
        metavar="PERCENT",
        help="recommend the cheapest row this close to the best (default: %(default)s)",
    )
    add(
        "--recall",
        action="store_true",
        help="also plant facts through the text, and ask for them at its end",
    )
    flags.add_chip(parser)
    add_output("--plot", "sweep.png", "write a .png, .svg or .pdf")
    add_output("--csv", "sweep.csv", "write the rows")


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.sweep import SweepOptions, sweep
    from ane_llama.analysis.sweep_rows import csv_text

    options = {option.name: getattr(args, option.name) for option in fields(SweepOptions)}
    if args.csv in _STDOUT:
        del options["csv"]
    result = sweep(**options)
    if args.json:
        show(json.dumps(_record(result)))
    else:
        _show(result)
    if args.csv in _STDOUT:
        show(csv_text(result.rows), end="", verbatim=True)
    return 0


def _export_command(options: dict[str, Any]) -> str:
    words = ["ane-llama", "export", "-c", options.get("checkpoint", "CHECKPOINT")]
    for name, value in options.items():
        if name != "checkpoint":
            flag = with_flags(f"`{name}`")
            words += [flag] if value is True else [flag, str(value)]
    return shlex.join(words)


def _record(result: "Sweep") -> dict[str, Any]:
    record = {
        "rows": [row.figures() for row in result.rows],
        "baseline": result.baseline.figures(),
        "scored_tokens": result.scored_tokens,
        "recommended": result.recommended.figures(),
        "advice": with_flags(result.advice),
        "export_options": result.export_options,
        "export_command": _export_command(result.export_options),
    }
    return record | {"chip": result.chip} if result.chip else record


def _cells(row: "Row", baseline: "Row") -> dict[str, str]:
    cells = {name: str(getattr(row, name)) for name in ("cache_size", "n_sinks", "seq_length")}
    if row.eviction:
        cells["eviction"] = row.eviction
    cells["perplexity"] = f"{row.perplexity:.2f}"
    cells["vs baseline"] = f"{row.perplexity / baseline.perplexity - 1:+.1%}"
    if row.recall is not None:
        cells["recall"] = f"{row.recall:.2f}"
    cells["cache MB (fp16)"] = f"{row.cache_bytes / 1e6:.2f}"
    cells[f"step ms ({row.engine})"] = f"{row.step_ms:.1f}"
    if row.estimated_tokens_per_s and row.estimated_memory_bytes:
        megabytes = (size / 1e6 for size in row.estimated_memory_bytes)
        cells["estimated tokens/s"] = "{:.0f} to {:.0f}".format(*row.estimated_tokens_per_s)
        cells["estimated MB"] = "{:.0f} to {:.0f}".format(*megabytes)
    return cells


def _show(result: "Sweep") -> None:
    baseline = result.baseline
    show("  ".join(_cells(baseline, baseline)))
    for row in result.rows:
        show("  ".join(cell.rjust(len(title)) for title, cell in _cells(row, baseline).items()))

    first, last = result.scored_tokens
    figures = f"perplexity {baseline.perplexity:.2f}"
    if baseline.recall is not None:
        figures += f" and recall {baseline.recall:.2f}"
    show(f"Baseline on tokens {first} to {last}: {figures} with {baseline.label}.")
    if result.chip:
        weights = result.export_options.get("coreml_quantize", "fp16")
        where = f"the {result.chip}'s Neural Engine"
        show(f"Estimates are for {weights} on {where}. No device was measured.")
    show(f"{with_flags(result.advice)} To export:")
    show(_export_command(result.export_options))
