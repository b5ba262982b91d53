"""Check the whole path on this machine, and write a report to paste into a bug report.

Run it with `make device-check`. Without Core ML the emulator stands in, and the report says that
it holds no device figure.
"""

import argparse
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from harness import CLI, hub

import ane_llama
from ane_llama.analysis.device_cost import estimate, find_chip
from ane_llama.files import replacing
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import coreml_problem

Section = tuple[bool, str]  # whether it passed, and its text

REPEATS, STEPS = 10, 32
PACKAGES = ("ane-llama", "executorch", "coremltools", "torch")
SHAPES = ["32,992", "16,496", "64,960", "32,2016", "32,992,128"]
COLUMNS = (
    *("seq_length, prefill_length", "cache_size", "Weights", "Engine", "First load, s"),
    *("Call, ms", "Estimated"),
    *("Prefill tokens/s", "Estimated"),
    *("Decode tokens/s", "Estimated"),
)


def command(*arguments: object) -> Section:
    """Run in a process of its own, so that the report survives a crash inside Core ML."""
    words = list(map(str, arguments))
    print("ane-llama", *words, file=sys.stderr)
    done = subprocess.run(
        [*CLI, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    title = f"## {words[0]} (exit status {done.returncode})"
    return done.returncode == 0, f"{title}\n\n```\n{done.stdout}```\n"


def table_line(cells: tuple[object, ...]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def estimated(signature: Signature, chip: str) -> tuple[str, str, str]:
    """A call, prefill and decoding."""
    try:
        found = estimate(signature, find_chip(chip))
    except ane_llama.AneLlamaError:
        return "no estimate", "no estimate", "no estimate"
    return (
        "{:.1f} to {:.1f}".format(*found.call_ms),
        "{:.0f} to {:.0f}".format(*found.prefill_tokens_per_s),
        "{:.0f} to {:.0f}".format(*found.tokens_per_s),
    )


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def speed(path: Path, chip: str) -> str:
    start = time.perf_counter()
    model = ane_llama.load(path)
    load_seconds = time.perf_counter() - start
    session, signature = model.session, model.signature

    # A prompt's chunk runs the body alone. Asking for logits runs the head too, as decoding does.
    chunk_seconds = median_seconds(lambda: session.step([0] * signature.most_rows))
    call_seconds = median_seconds(lambda: session.step([0]).logits())
    model.generate("Once upon a time,", n_steps=STEPS, seed=0)
    result = model.last
    decoding = (len(result.token_ids) - 1) / result.decode_seconds if result.decode_calls else 0

    call_range, prefill_range, decoding_range = estimated(signature, chip)
    rows = ", ".join(map(str, filter(None, (signature.seq_length, signature.prefill_length))))
    file = (rows, signature.cache_size, signature.quantization.linears)
    return table_line(
        (
            *(*file, session.engine.name, f"{load_seconds:.1f}"),
            *(f"{1000 * call_seconds:.1f}", call_range),
            *(f"{signature.most_rows / chunk_seconds:.0f}", prefill_range),
            *(f"{decoding:.1f}", decoding_range),
        )
    )


def this_chip() -> str:
    if sys.platform != "darwin":
        return platform.processor() or platform.machine()
    return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()


def heading(chip: str) -> str:
    problem = coreml_problem()
    where = "Core ML ran the model."
    if problem:
        where = f"**Not a device run.** {problem}: the emulator stood in."
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"# ane-llama device check\n\n{where}\n\n{chip}, {platform.platform()}, {packages}\n"


def export(args: argparse.Namespace, form: str, shape: str, path: Path) -> Section:
    named = zip(("seq_length", "cache_size", "prefill_length"), shape.split(","), strict=False)
    shapes = [f"--{name}={size}" for name, size in named]
    weights = ["--coreml-quantize", form, "--calibration_tokens", args.calibration_tokens]
    target = ["-n", path, "--compute_units", args.compute_units]
    return command("export", "-c", args.checkpoint, *target, *shapes, *weights)


def sections(args: argparse.Namespace, folder: Path) -> Iterator[Section]:
    chip = this_chip()
    yield True, heading(chip)

    # The shapes are compared in the first form, and the forms in the first shape.
    cases = [(args.forms[0], shape) for shape in args.shapes]
    cases += [(form, args.shapes[0]) for form in args.forms[1:]]
    lines = [table_line(COLUMNS), "|" + "---|" * len(COLUMNS)]
    for form, shape in cases:
        path = folder / f"{form}-{shape.replace(',', '-')}.pte"
        ok, text = export(args, form, shape, path)
        yield ok, text
        if not ok:
            break
        try:
            # Before any other load, which would fill Core ML's compile cache.
            lines.append(speed(path, args.chip or chip))
        except ane_llama.AneLlamaError as error:
            yield False, f"## speed of {form} at {shape}\n\n{error}\n"
            continue
        yield command("inspect", "-m", path)
        yield command("verify", "-m", path, "-c", args.checkpoint)
        yield command("run", "-m", path, "--n_steps", STEPS, "--temperature", 0)
    yield True, "\n".join(["## speed\n", *lines, ""])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default=hub("135M-Instruct"))
    parser.add_argument("--compute_units", default="cpu_and_ne")
    parser.add_argument("--calibration_tokens", default=4096)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="SEQ,CACHE[,PREFILL]")
    parser.add_argument("--forms", nargs="+", default=["c4w", "lut4"])
    parser.add_argument("--chip", help="for the estimates (default: this machine's)")
    parser.add_argument("--report", type=Path, default=Path("device-report.md"))
    args = parser.parse_args(argv)

    report, passed = "", True
    with tempfile.TemporaryDirectory() as folder:
        for ok, text in sections(args, Path(folder)):
            report += text + "\n"
            passed &= ok
            # After every section, in case the next one crashes.
            with replacing(args.report) as partial_file:
                partial_file.write_text(report)
    outcome = "Passed" if passed else "FAILED"
    if coreml_problem():
        outcome += " on the emulator, which says nothing about a device"
    print(f"{outcome}. The report is in {args.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
