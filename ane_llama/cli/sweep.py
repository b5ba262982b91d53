"""ane-llama sweep"""

import argparse
import csv
import io
import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ane_llama.cli import flags
from ane_llama.cli.streams import printable, show
from ane_llama.errors import AneLlamaError
from ane_llama.files import check_outputs, replacing
from ane_llama.options import CHOICES
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH

if TYPE_CHECKING:
    from ane_llama.analysis.sweep import Case, Row
    from ane_llama.pte.signature import Signature

log = logging.getLogger(__name__)

_STDOUT = (Path("/dev/stdout"), Path("/dev/fd/1"))  # by now these name stderr: see streams.prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    add = parser.add_argument
    add("--text", type=flags.path, required=True, metavar="FILE", help="a UTF-8 text")
    add(
        "--tokens",
        type=int,
        default=2048,
        metavar="N",
        help="the second half is scored (default: %(default)s)",
    )
    add(
        "--cache_size",
        type=int,
        nargs="+",
        metavar="N",
        help="default: up to five aligned sizes, each about half the next",
    )
    add("--n_sinks", type=int, nargs="+", metavar="N", help="default: 4, fewer for a tiny cache")
    add("--eviction", choices=CHOICES["eviction"], nargs="+", help="default: sinks")
    add(
        "--seq_length",
        type=int,
        nargs="+",
        metavar="N",
        help=f"default: {SEQ_LENGTH}, or that of the .pte",
    )
    add(
        "--tolerance",
        type=float,
        default=5,
        metavar="PERCENT",
        help="recommend the cheapest row this close to the best (default: 5)",
    )
    add(
        "--recall",
        action="store_true",
        help="also plant facts through the text, and ask for them at its end",
    )
    flags.add_chip(parser)
    add(
        "--plot",
        type=flags.path,
        nargs="?",
        const=Path("sweep.png"),
        metavar="FILE",
        help="write a .png, .svg or .pdf",
    )
    add(
        "--csv",
        type=flags.path,
        nargs="?",
        const=Path("sweep.csv"),
        metavar="FILE",
        help="write the rows",
    )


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
        largest = (
            min(
                args.tokens,
                config.trained_length or args.tokens,
                config.sliding_window or args.tokens,
            )
            - 1
        )
    lengths = args.seq_length or [signature.seq_length]
    cases = [
        Case(size, n_sinks, rows, eviction=eviction)
        for size in args.cache_size or default_sizes(min(largest, args.tokens // 2), lengths[0])
        for n_sinks in args.n_sinks or [default_sinks(size)]
        for rows in lengths
        for eviction in args.eviction or [None]
    ]
    for case in cases:
        check_sinks(case.n_sinks, case.cache_size)
        if args.model and (case.cache_size > largest or case.seq_length != signature.seq_length):
            raise AneLlamaError(
                f"{args.model} has cache_size {largest} and seq_length {signature.seq_length}, so it "
                f"cannot run {case.cache_size} and {case.seq_length}. Sweep the checkpoint with -c."
            )
    return [
        *cases,
        Case(
            largest, default_sinks(largest), cases[0].seq_length, eviction=args.eviction and "sinks"
        ),
    ]


def _exported(args: argparse.Namespace, signature: "Signature") -> "Signature":
    """With the weights that the recommended export would have: a float checkpoint goes to c4w."""
    from ane_llama.pte.signature import Quantization
    from ane_llama.quantization.folder import is_weights_folder

    if args.model or is_weights_folder(Path(args.checkpoint)):
        return signature
    return replace(signature, quantization=Quantization("c4w", embedding="8,0"))


def _export_command(args: argparse.Namespace, signature: "Signature", row: "Row") -> str:
    """A .pte does not say where its checkpoint is."""
    made = signature.quantization
    given = {
        name: getattr(args, name)
        for name in ("params", "tokenizer", "rope_scale_factor", "adapter")
    }
    given |= {
        "coreml-quantize": made.linears,
        "seq_length": row.seq_length,
        "cache_size": row.cache_size,
    }
    if (made.group_size and made.linears == "c4w") or signature.backend == "xnnpack":
        given |= {"backend": "xnnpack", "group_size": made.group_size}
    if (length := row.cache_size + row.seq_length) > MAX_SEQ_LENGTH:
        given["max_seq_length"] = min(length, signature.config.rope_limit or length)
    words = [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
    return shlex.join(["ane-llama", "export", "-c", args.checkpoint or "CHECKPOINT", *words])


def _cells(row: "Row", baseline: "Row") -> dict[str, str]:
    cells = {name: str(getattr(row, name)) for name in ("cache_size", "n_sinks", "seq_length")}
    cells |= {"eviction": row.eviction} if row.eviction else {}
    cells |= {
        "perplexity": f"{row.perplexity:.2f}",
        "vs baseline": f"{row.perplexity / baseline.perplexity - 1:+.1%}",
    }
    if row.recall is not None:
        cells["recall"] = f"{row.recall:.2f}"
    cells |= {
        "cache MB (fp16)": f"{row.cache_bytes / 1e6:.2f}",
        f"step ms ({row.engine})": f"{row.step_ms:.1f}",
    }
    if row.estimated_tokens_per_s and row.estimated_memory_bytes:
        cells["estimated tokens/s"] = "{:.0f} to {:.0f}".format(*row.estimated_tokens_per_s)
        cells["estimated MB"] = "{:.0f} to {:.0f}".format(
            *(size / 1e6 for size in row.estimated_memory_bytes)
        )
    return cells


def _print_table(rows: Sequence["Row"], baseline: "Row") -> None:
    show("  ".join(_cells(baseline, baseline)))
    for row in rows:
        show("  ".join(cell.rjust(len(title)) for title, cell in _cells(row, baseline).items()))


def _record(row: "Row") -> dict[str, Any]:
    return {key: value for key, value in asdict(row).items() if value is not None}


def _flat(row: "Row") -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in _record(row).items():
        cells |= (
            {f"{key}_low": value[0], f"{key}_high": value[1]}
            if isinstance(value, tuple)
            else {key: value}
        )
    return cells


def main(args: argparse.Namespace) -> int:
    _check(args)
    from ane_llama.analysis.device_cost import estimate, find_chip
    from ane_llama.analysis.sweep import recalls_at_all, recommend, sweep, with_estimate

    chip, model = (
        None if args.chip is None else find_chip(args.chip),
        flags.open_model(args, eager=not args.model),
    )
    check_outputs(
        [path for path in (args.csv, args.plot) if path and path not in _STDOUT],
        [args.text, *model.files],
    )
    exported = _exported(args, model.signature)
    if chip:
        estimate(exported, chip)  # any refusal comes before the wait
    measured = sweep(model, _cases(args, model.signature), args.text, args.tokens, args.recall)
    *rows, baseline = (with_estimate(row, exported, chip) if chip else row for row in measured)
    if args.model:
        log.info(
            "Smaller caches are masked down, so each step time is that of the exported size, %d.",
            baseline.cache_size,
        )
    full = baseline.cache_size >= args.tokens - 2
    label = "full context" if full else f"the model's largest cache, {baseline.cache_size}"
    scored = f"tokens {args.tokens - args.tokens // 2} to {args.tokens - 1}"
    by_recall = args.recall and (recalls_at_all(measured) or not full)
    if args.recall and not recalls_at_all(measured):
        log.warning(
            "the model recalls only %.0f%% of the facts even with %s, so recall says little about the cache. "
            "Try fewer --tokens.",
            100 * (baseline.recall or 0),
            label,
        )
    pick = recommend(rows, args.tolerance / 100, by_recall)
    command = _export_command(args, exported, pick)
    if args.json:
        extras = {
            "baseline": _record(baseline) | {"full_context": full},
            "recommended": _record(pick),
        }
        named = {"chip": chip.name} if chip else {}
        show(
            json.dumps(
                {"rows": list(map(_record, rows)), **extras, "export_command": command, **named}
            )
        )
    else:
        _print_table(rows, baseline)
        recalled = "" if baseline.recall is None else f" and recall {baseline.recall:.2f}"
        show(f"Baseline on {scored}: perplexity {baseline.perplexity:.2f}{recalled} with {label}.")
        if chip:
            weights = exported.quantization.linears or "fp16"
            show(
                f"Estimates are for {weights} on the {chip.name}'s Neural Engine. No device was measured."
            )
        show(
            f"Recommended: cache_size {pick.cache_size}, n_sinks {pick.n_sinks}, seq_length {pick.seq_length}, the "
            f"{'quickest' if chip else 'smallest'} within {args.tolerance:g}% of the best "
            f"{'recall and ' * by_recall}perplexity. Run it with --n_sinks {pick.n_sinks}"
            f"{f' --eviction {pick.eviction}' if pick.eviction else ''}. To export:"
        )
        show(command)
    if args.csv:
        writer = csv.DictWriter(text := io.StringIO(), list(_flat(baseline)))
        writer.writeheader()
        writer.writerows(map(_flat, rows))
        if args.csv in _STDOUT:
            show(text.getvalue(), end="", verbatim=True)
        else:
            with replacing(args.csv) as partial_file:
                partial_file.write_text(text.getvalue(), newline="")
    if args.plot:
        from ane_llama.analysis.plot import plot

        plot(
            rows,
            baseline,
            label,
            printable(f"{Path(args.model or args.checkpoint).name}, {scored}"),
            args.plot,
        )
    return 0
