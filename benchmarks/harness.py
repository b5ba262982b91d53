"""What the benchmarks share: models by short name, timed commands, and results kept between runs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Exports take minutes. Delete this folder to measure afresh.
CACHE = Path(os.environ.get("ANE_LLAMA_BENCHMARKS", "~/.cache/ane-llama/benchmarks")).expanduser()
CLI = [sys.executable, "-c", "import sys, ane_llama.cli as c; sys.exit(c.main())"]


def hub(model: str) -> str:
    return (
        "ibm-granite/granite-4.0-350m" if model == "granite" else f"HuggingFaceTB/SmolLM2-{model}"
    )


def interleaved(checkpoint: Any, name: str) -> Any:
    """A tensor as both peers want it: RoPE pairs neighbouring rows of Q and K."""
    tensor = checkpoint.read(name)
    if name.endswith((".q", ".k")):
        return (
            tensor.unflatten(0, (-1, 2, checkpoint.config.head_dim // 2))
            .transpose(1, 2)
            .flatten(0, 2)
        )
    return tensor


def scratch(name: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / name


def remembered(name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    path = scratch(f"{name}.json")
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def timed(command: list[Any]) -> dict[str, Any]:
    """Wall and CPU time with imports, and peak resident memory."""
    start = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": time.monotonic() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "peak": peak,
    }


def ane_llama(*arguments: Any) -> dict[str, Any]:
    return json.loads(
        subprocess.run([*CLI, *map(str, arguments), "--json"], stdout=subprocess.PIPE).stdout
    )


def exported(model: str, flags: str) -> tuple[Path, dict[str, Any]]:
    """The .pte for these flags, with the time and memory that it took."""
    name = "-".join([model, *(word.lstrip("-") for word in flags.split())])
    path = scratch(f"{name}.pte")
    return path, remembered(
        name,
        lambda: timed([*CLI, "export", "-c", hub(model), "-n", path, "--no_cache", *flags.split()]),
    )


def shaped(model: str, flags: str) -> Path:
    """A .pte with the model's default c4w weights, which are made once for all shapes."""
    folder, path = (
        scratch(f"{model}-c4w"),
        scratch("-".join([model, "c4w", *flags.replace("--", "").split()]) + ".pte"),
    )
    if not (first := scratch(f"{model}-c4w.pte")).exists():
        timed(
            [
                *CLI,
                "export",
                "-c",
                hub(model),
                "-n",
                first,
                "--coreml-quantize",
                "c4w",
                "--weights_dir",
                folder,
            ]
        )
    if not path.exists():
        timed([*CLI, "export", "-c", folder, "-n", path, *flags.split()])
    return path


def table(header: str, rows: list[list[Any]]) -> None:
    print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
