"""Check the whole path on this machine, and write a report to paste into a bug report. `make device-check`

Without Core ML the emulator stands in, and the report says that it holds no device figure.
"""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from harness import CLI, hub

import ane_llama
from ane_llama.analysis.device_cost import estimate, find_chip
from ane_llama.files import replacing
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import coreml_problem


def command(*arguments: object) -> tuple[bool, str]:
    """Run in a process of its own, so that the report survives a crash inside Core ML."""
    words = list(map(str, arguments))
    print("ane-llama", *words, file=sys.stderr)
    done = subprocess.run(
        [*CLI, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return (
        done.returncode == 0,
        f"## {words[0]} (exit status {done.returncode})\n\n```\n{done.stdout}```\n",
    )


def estimated(signature: Signature, chip: str) -> list[str]:
    try:
        found = estimate(signature, find_chip(chip))
    except ane_llama.AneLlamaError:
        return ["no figures for this chip"] * 2
    return [
        "{:.1f} to {:.1f}".format(*found.call_ms),
        "{:.0f} to {:.0f}".format(*found.tokens_per_s),
    ]


def speed(path: Path, chip: str) -> str:
    start = time.perf_counter()
    model = ane_llama.load(path)
    session = model.session
    loaded, signature, times = time.perf_counter() - start, session.signature, []
    for _ in range(10):
        start = time.perf_counter()
        session.step([0])
        times.append(time.perf_counter() - start)
    call = statistics.median(times)
    model.generate("Once upon a time,", n_steps=32, seed=0)
    decode = (
        (len(model.last.token_ids) - 1) / model.last.decode_seconds
        if model.last.decode_calls
        else 0
    )
    call_range, decode_range = estimated(signature, chip)
    cells = [
        signature.seq_length,
        signature.cache_size,
        signature.quantization.linears,
        session.engine.name,
    ]
    cells += [
        f"{loaded:.1f}",
        f"{1000 * call:.1f}",
        call_range,
        f"{signature.seq_length / call:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} | {decode:.1f} | {decode_range} |"


def sections(args: argparse.Namespace, folder: Path) -> Iterator[tuple[bool, str]]:
    chip = platform.processor() or platform.machine()
    if sys.platform == "darwin":
        chip = subprocess.check_output(
            ["sysctl", "-n", "machdep.cpu.brand_string"], text=True
        ).strip()
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("ane-llama", "executorch", "coremltools", "torch")
    )
    problem = coreml_problem()
    where = (
        f"**Not a device run.** {problem}: the emulator stood in."
        if problem
        else "Core ML ran the model."
    )
    yield (
        True,
        f"# ane-llama device check\n\n{where}\n\n{chip}, {platform.platform()}, {packages}\n",
    )

    rows = []
    # The forms are compared in the first shape.
    for form, shape in [
        *((args.forms[0], s) for s in args.shapes),
        *((f, args.shapes[0]) for f in args.forms[1:]),
    ]:
        seq_length, cache_size = shape.split(",")
        path = folder / f"{form}-{seq_length}-{cache_size}.pte"
        flags = [
            "--seq_length",
            seq_length,
            "--cache_size",
            cache_size,
            "--compute_units",
            args.compute_units,
        ]
        flags += ["--coreml-quantize", form, "--calibration_tokens", args.calibration_tokens]
        ok, text = command("export", "-c", args.checkpoint, "-n", path, *flags)
        yield ok, text
        if not ok:
            return
        try:
            rows.append(
                speed(path, args.chip or chip)
            )  # before any other load, which would fill the compile cache
        except ane_llama.AneLlamaError as error:
            yield False, f"## speed of {form} at {shape}\n\n{error}\n"
            continue
        yield command("inspect", "-m", path)
        yield command("verify", "-m", path, "-c", args.checkpoint)
        yield command("run", "-m", path, "--n_steps", 32, "--temperature", 0)
    header = "| seq_length | cache_size | Weights | Engine | First load, s | Call, ms | Estimated "
    header += "| Prefill tokens/s | Decode tokens/s | Estimated |"
    yield True, "\n".join(["## speed\n", header, "|---" * 10 + "|", *rows, ""])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=hub("135M-Instruct"))
    parser.add_argument("--compute_units", default="cpu_and_ne")
    parser.add_argument("--calibration_tokens", default=4096)
    parser.add_argument(
        "--shapes",
        nargs="+",
        default=["32,992", "16,496", "64,960", "32,2016"],
        metavar="SEQ,CACHE",
    )
    parser.add_argument("--forms", nargs="+", default=["c4w", "lut4"])
    parser.add_argument("--chip", help="for the estimates (default: this machine's)")
    parser.add_argument("--report", type=Path, default=Path("device-report.md"))
    args, passed = parser.parse_args(argv), True
    report = ""
    with tempfile.TemporaryDirectory() as folder:
        for ok, text in sections(args, Path(folder)):
            report += text + "\n"
            with replacing(
                args.report
            ) as partial_file:  # after every section, in case the next one crashes
                partial_file.write_text(report)
            passed &= ok
    print(f"{'Passed' if passed else 'FAILED'}. The report is in {args.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
