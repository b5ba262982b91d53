"""Show what a Core ML .pte holds, and what would keep it off the Neural Engine."""

import argparse
import dataclasses
import json
import logging
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ane_llama.cli import flags, with_flags
from ane_llama.cli.streams import show
from ane_llama.errors import AneLlamaError

if TYPE_CHECKING:
    from ane_llama.analysis.device_cost import Estimate
    from ane_llama.analysis.inspection import Inspection
    from ane_llama.pte.signature import Signature

log = logging.getLogger(__name__)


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


def _estimate(signature: "Signature | None", chip: str) -> "Estimate":
    from ane_llama.analysis.device_cost import estimate, find_chip

    if signature is None:
        raise AneLlamaError(
            "--chip needs the model's sizes, which another exporter's file does not give. Leave it out."
        )
    if (signature.backend, signature.dtype) != ("coreml", "fp16"):
        raise AneLlamaError(
            f"--chip estimates the Neural Engine, and a file for {signature.summary()['target']} does not run there. "
            "Leave it out, or export for Core ML in fp16."
        )
    if signature.compute_units not in ("cpu_and_ne", "all"):
        log.warning(
            "the estimate is for the Neural Engine, which this file's %s leaves out.",
            signature.compute_units,
        )
    return estimate(signature, find_chip(chip))


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.inspection import extract, inspect
    from ane_llama.pte.container import find_contents

    signature = contents.signature if (contents := find_contents(args.model)) else None
    estimated = None if args.chip is None else _estimate(signature, args.chip)
    report = inspect(args.model, signature)
    report.findings[:] = [
        dataclasses.replace(found, fix=with_flags(found.fix)) for found in report.findings
    ]
    extracted = [str(path) for path in extract(args.model, args.extract)] if args.extract else []
    if args.json:
        rest: dict[str, Any] = {
            "signature": signature and dataclasses.asdict(signature),
            "extracted": extracted,
        }
        rest |= {"estimate": dataclasses.asdict(estimated)} if estimated else {}
        show(json.dumps({"ok": report.ok} | dataclasses.asdict(report) | rest))
    else:
        _section(
            str(args.model),
            signature.summary() if signature else {"signature": "none (another exporter)"},
        )
        if estimated:
            _section(
                f"Estimate for the {estimated.chip}, by a roofline; no device was measured",
                estimated.summary(),
            )
        _show(report)
        for path in extracted:
            show(f"Wrote {path}")
    return 0 if report.ok else 1


def _show(report: "Inspection") -> None:
    for piece in report.pieces:
        rows = {
            "weights": _listing(piece.weights, _size),
            "per step": f"{_size(piece.bytes_per_step)} of weights, inputs and outputs",
            "ops": _listing(piece.ops),
            "placement": _listing(piece.placement or {}),
        }
        _section(
            f"{piece.method}, piece {piece.index}: {_size(piece.bytes)}, {piece.compute_units}",
            rows,
        )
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
            show(
                textwrap.fill(
                    text, 100, initial_indent=f"  {label:<11}", subsequent_indent=" " * 13
                )
            )
    show()


def _listing(amounts: dict[str, int], spell: Callable[[int], str] = str) -> str:
    return ", ".join(f"{name}: {spell(amount)}" for name, amount in amounts.items())


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
