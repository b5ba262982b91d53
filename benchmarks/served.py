"""What the benchmarks of tools and of `serve` share."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from harness import CLI, exported

GRANITE_FLAGS = (
    "--backend xnnpack --coreml-quantize c8w"
    " --seq_length 32 --prefill_length 32 --cache_size 1024 --max_seq_length 2048"
)


def model_path() -> str:
    """The one on the command line, or else Granite."""
    return sys.argv[1] if sys.argv[1:] else str(exported("granite", GRANITE_FLAGS)[0])


@contextmanager
def serving(path: str) -> Iterator[tuple[str, int]]:
    """The server's URL and its process id. Its key is "none"."""
    command = [*CLI, "serve", "-m", path, "--port", "0", "--api_key", "none"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcement = next(line for line in server.stderr if line.startswith("Serving"))
            yield announcement.split()[-1], server.pid
        finally:
            server.terminate()
