"""What ExecuTorch and Core ML write while a model loads: chatter when it works, and the only details when not."""

import ctypes
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import IO

log = logging.getLogger(__name__)

# Waits for a word from us. If our process dies first, it is the only one left to say so.
_WITNESS = """trap '' INT TERM HUP
read -r word || { printf 'error: %s\\n' "$1"; tail -n 20 "$2"; } | tr -d '\\000-\\010\\013-\\037\\177' >&2
rm -f "$2"
"""


@contextmanager
def captured_output(lines: list[str], crash: str) -> Iterator[None]:
    """Collect in `lines` all that is written to stdout and stderr, natively or through Python."""
    handle, name = tempfile.mkstemp(suffix=".log")
    with ExitStack() as undo:
        file = undo.enter_context(open(handle, "r+", buffering=1, errors="replace"))
        command = ["/bin/sh", "-c", _WITNESS, "sh", crash, name]
        witness = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={"LC_ALL": "C", "PATH": os.defpath},
        )
        undo.callback(witness.communicate, b"done\n")
        undo.callback(_collect, file, lines)
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(handle, descriptor)
        undo.callback(
            ctypes.CDLL(None).fflush, None
        )  # C's stdout holds back what is written to a file
        with redirect_stdout(file), redirect_stderr(file):
            yield


def _collect(file: IO[str], lines: list[str]) -> None:
    file.seek(0)
    lines += file.read().splitlines()
    for line in lines:
        log.debug("%s", line)
