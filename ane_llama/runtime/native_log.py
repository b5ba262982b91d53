"""What ExecuTorch and Core ML write while a model loads. If it fails, nothing else says why."""

import ctypes
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import IO, Any

from ane_llama.progress import owns_process

log = logging.getLogger(__name__)

_STDERR_LOCK = threading.Lock()  # or two threads could put the streams back in the wrong order

# Waits for a word from us. If our process dies first, it is the only one left to say so.
_WITNESS = """trap '' INT TERM HUP
read -r word || { printf 'error: %s\\n' "$1"; tail -n 20 "$2"; } |
    tr -d '\\000-\\010\\013-\\037\\177' >&2
rm -f "$2"
"""


@contextmanager
def captured_output(lines: list[str], crash: str) -> Iterator[None]:
    """Collect in `lines` all that is written to stdout and stderr, natively or through Python.

    Only a command does so. In someone else's program it would swallow what other threads print.
    """
    if not owns_process.get():
        yield
        return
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
        # C's stdout holds back what is written to a file.
        undo.callback(ctypes.CDLL(None).fflush, None)
        with redirect_stdout(file), redirect_stderr(file):
            yield


def _collect(file: IO[str], lines: list[str]) -> None:
    file.seek(0)
    lines += file.read().splitlines()
    for line in lines:
        log.debug("%s", line)


class _OtherThreadsOnly:
    """A stream that passes everything on, but holds back what the thread that made it writes."""

    def __init__(self, stream: IO[str]):
        self._stream = stream
        self._thread = threading.get_ident()
        self.held: list[str] = []

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return self._stream.write(text)
        self.held.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def call_quietly(function: Callable[[], object]) -> None:
    """For one short call of ExecuTorch's bindings, which always log to `sys.stderr`."""
    if sys.stderr is None:
        return
    with _STDERR_LOCK:
        stream: Any = _OtherThreadsOnly(sys.stderr)
        with redirect_stderr(stream):
            function()
    for line in "".join(stream.held).splitlines():
        log.debug("%s", line)
