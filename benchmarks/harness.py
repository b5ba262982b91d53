"""What the benchmarks share: models by short name, timed commands, and results kept between runs.

Exports take minutes, so they and their results are kept. They lie in a folder for the commit that
made them, under a name that covers their inputs, so that a figure never outlives either.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("ANE_LLAMA_BENCHMARKS", "~/.cache/ane-llama/benchmarks")).expanduser()
CLI = [sys.executable, "-c", "import sys, ane_llama.cli as c; sys.exit(c.main())"]
MEASURED_PATHS = ("ane_llama", "benchmarks", "native", "pyproject.toml")
KEY_DIGITS = 10
OTHER_FAMILIES = {
    "granite": "ibm-granite/granite-4.0-350m",
    "olmo": "allenai/OLMo-2-0425-1B-Instruct",
}


def hub(model: str) -> str:
    return OTHER_FAMILIES.get(model, f"HuggingFaceTB/SmolLM2-{model}")


@cache
def revision(model: str) -> str:
    """The commit of the model's repository, which names its folder in the download cache."""
    return Path(hf_hub_download(hub(model), "config.json")).parent.name


def interleaved(checkpoint: Any, name: str) -> Any:
    """A tensor as both peers want it: RoPE pairs neighbouring rows of Q and K."""
    tensor = checkpoint.read(name)
    if not name.endswith((".q", ".k")):
        return tensor
    halves = tensor.unflatten(0, (-1, 2, len(checkpoint.config.rope.frequencies)))
    return halves.transpose(1, 2).flatten(0, 2)


def key(*inputs: object) -> str:
    """A file counts by its content, and anything else by its repr."""
    digest = hashlib.sha256()
    for value in inputs:
        is_file = isinstance(value, Path) and value.is_file()
        digest.update(value.read_bytes() if is_file else repr(value).encode())
    return digest.hexdigest()[:KEY_DIGITS]


def _git(*arguments: str) -> str:
    command = ["git", "-C", str(ROOT), *arguments, "--", *MEASURED_PATHS]
    return subprocess.check_output(command, text=True).strip()


def code_version() -> str:
    """The last commit that changed the code, and a key for any edits since."""
    commit = _git("log", "-1", "--format=%H")[:KEY_DIGITS]
    edits = _git("diff", "HEAD")
    new_files = _git("ls-files", "--others", "--exclude-standard").splitlines()
    if not edits and not new_files:
        return commit
    return f"{commit}-{key(edits, *(ROOT / name for name in new_files))}"


@cache
def _folder() -> Path:
    folder = CACHE / code_version()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def scratch(name: str) -> Path:
    return _folder() / name


def lasting(name: str) -> Path:
    """For what our code does not decide, such as a peer's files. All commits share it."""
    folder = CACHE / "lasting"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def remembered(
    name: str, measure: Callable[[], dict[str, Any]], *inputs: object, of_our_code: bool = True
) -> dict[str, Any]:
    """The result of `measure`, for these inputs and the arguments that a `partial` has bound."""
    bound = measure.args if isinstance(measure, partial) else ()
    threads = os.environ.get("OMP_NUM_THREADS")
    place = scratch if of_our_code else lasting
    path = place(f"{name}-{key(threads, *bound, *inputs)}.json")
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
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "seconds": time.monotonic() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "peak": usage.ru_maxrss * bytes_per_unit,
    }


def ane_llama(*arguments: Any) -> dict[str, Any]:
    return json.loads(subprocess.check_output([*CLI, *map(str, arguments), "--json"]))


def _stem(model: str, flags: str) -> str:
    words = (word.lstrip("-") for word in flags.split())
    return "-".join([model, revision(model)[:KEY_DIGITS], *words])


def exported(model: str, flags: str) -> tuple[Path, dict[str, Any]]:
    """The .pte for these flags, with the time and memory that it took."""
    stem = _stem(model, flags)
    path = scratch(f"{stem}.pte")
    command = [*CLI, "export", "-c", hub(model), "-n", path, "--no_cache", *flags.split()]
    return path, remembered(stem, lambda: timed(command))


def with_weights(model: str, flags: str) -> tuple[Path, Path]:
    """The .pte for these flags, and its weights folder."""
    stem = _stem(model, flags)
    weights, path = scratch(stem), scratch(f"{stem}-kept.pte")
    if not path.exists():
        files = ["-c", hub(model), "-n", path, "--weights_dir", weights]
        timed([*CLI, "export", *files, *flags.split()])
    return path, weights


def shaped(model: str, flags: str) -> Path:
    """A .pte with the model's default c4w weights, which are made once for all shapes."""
    _, weights = with_weights(model, "--coreml-quantize c4w")
    path = scratch(_stem(model, f"c4w {flags}") + ".pte")
    if not path.exists():
        timed([*CLI, "export", "-c", weights, "-n", path, *flags.split()])
    return path


def table(header: str, rows: list[list[Any]]) -> None:
    columns = header.count("|") + 1
    print(f"| {header} |")
    print("|" + "---|" * columns)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
