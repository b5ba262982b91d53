"""Show what a Core ML .pte holds, and what would keep it off the Neural Engine."""

import argparse
import json
import textwrap
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from ane_llama.cli import flags, with_flags
from ane_llama.cli.streams import show

if TYPE_CHECKING:
    from ane_llama.analysis.inspection import Inspection

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        type=flags.path,
        required=True,
        help="any Core ML .pte, or one of ours for XNNPACK",
    )
    parser.add_argument(
        "--extract", type=flags.path, metavar="DIR", help="write the .mlpackages here, for Xcode"
    )
    flags.add_chip(parser)


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.inspection import estimate_file, extract, inspect
    from ane_llama.pte.container import find_contents

    contents = find_contents(args.model)
    signature = contents.signature if contents else None
    estimate = None if args.chip is None else estimate_file(signature, args.chip)
    report = inspect(args.model, signature)
    findings = [replace(finding, fix=with_flags(finding.fix)) for finding in report.findings]
    report = replace(report, findings=findings)
    extracted = [str(path) for path in extract(args.model, args.extract)] if args.extract else []

    if args.json:
        record = {"ok": report.ok, **asdict(report), "extracted": extracted}
        record["signature"] = json.loads(signature.to_json()) if signature else None
        if estimate:
            record["estimate"] = asdict(estimate)
        show(json.dumps(record))
    else:
        summary = signature.summary() if signature else {"signature": "none (another exporter)"}
        _section(str(args.model), summary)
        if estimate:
            title = f"Estimate for the {estimate.chip}, by a roofline; no device was measured"
            _section(title, estimate.summary())
        _show(report)
        for path in extracted:
            show(f"Wrote {path}")
    return 0 if report.ok else 1


def _show(report: "Inspection") -> None:
    for piece in report.pieces:
        title = f"{piece.method}, piece {piece.index}: {_size(piece.bytes)}, {piece.compute_units}"
        rows = {
            "weights": _listing(piece.weights, _size),
            "per step": f"{_size(piece.bytes_per_step)} of weights, inputs and outputs",
            "ops": _listing(piece.ops),
            "placement": _listing(piece.placement or {}),
        }
        _section(title, rows)
    for finding in report.findings:
        rows = {"found": finding.message, "fix": finding.fix, "basis": finding.basis}
        _section(f"{finding.severity}: {finding.rule} ({finding.count})", rows)
    show("No errors." if report.ok else "Errors found.")
    if not report.pieces:
        show("The file is for the CPU, so the Neural Engine's rules do not apply.")
    elif all(piece.placement is None for piece in report.pieces):
        show("These are static checks. On a Mac, inspect also shows where Core ML places the ops.")


def _section(title: str, rows: dict[str, str]) -> None:
    show(title)
    for label, text in rows.items():
        if text:
            start = f"  {label:<11}"
            indent = " " * len(start)
            show(textwrap.fill(text, _WIDTH, initial_indent=start, subsequent_indent=indent))
    show()


def _listing(amounts: dict[str, int], spell: Callable[[int], str] = str) -> str:
    return ", ".join(f"{name}: {spell(amount)}" for name, amount in amounts.items())


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
