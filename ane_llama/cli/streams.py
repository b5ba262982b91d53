"""The standard streams: results alone on stdout, and nothing raw from a file on a terminal."""

import os
import re
import sys
from contextlib import suppress

from ane_llama.errors import AneLlamaError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def prepare() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed: the next file to be opened would take its number
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, open(number, "w" if number else "r"))  # noqa: SIM115
    if sys.stdout is sys.__stdout__ or getattr(sys.stdout, "name", None) == 1:
        # Core ML is reported to write to descriptor 1, even at exit. From here on, that is stderr.
        sys.stdout.flush()
        sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
        os.dup2(2, 1)


def show(text: str = "", end: str = "\n", *, verbatim: bool = False) -> bool:
    """Print a result, and say whether anyone still reads. The exit status does not depend on it.

    A `verbatim` text, the model's or the user's, is escaped only for a terminal.
    """
    try:
        print(
            text if verbatim and not sys.stdout.isatty() else printable(text), end=end, flush=True
        )
    except OSError as error:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # the last flush must not fail again
        if not isinstance(error, BrokenPipeError):
            raise AneLlamaError(f"cannot write the result to stdout: {error.strerror}.") from error
        return False
    return True


def note(text: str, end: str = "\n") -> None:
    with suppress(OSError):
        print(printable(text), end=end, file=sys.stderr, flush=True)
