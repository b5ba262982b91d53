"""The `ane-llama` command. Each subcommand is a module with `add_arguments` and `main`.

Those modules import the heavy parts inside `main`, so that --help is instant.
"""

import argparse
import atexit
import gc
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ane_llama.cli import streams
from ane_llama.cli.parsing import parse, with_flags
from ane_llama.errors import AneLlamaError
from ane_llama.options import OPTIONS, checked, optional

_CHECKED_BY_COMMANDS = ("engine", "stop")  # their flags take more than the library's options do
_OUT_OF_MEMORY = re.compile("allocate memory|out of memory")


def _terminate(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)  # unwinding removes the partial files


def _run(args: argparse.Namespace) -> int:
    from ane_llama.cli.terminal import reporting

    for name, value in vars(args).items():
        if name not in OPTIONS or name in _CHECKED_BY_COMMANDS:
            continue
        if isinstance(value, list):
            setattr(args, name, [checked(name, item) for item in value])
        else:
            setattr(args, name, optional(name, value))
    with reporting(args.verbose):
        return args.main(args)


def main(argv: Sequence[str] | None = None) -> int:
    streams.prepare()
    atexit.register(gc.freeze)  # collecting all of torch's objects at exit takes a second or more
    args = parse(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has its reasons
            signal.signal(number, _terminate)
    try:
        return _run(args)
    except (AneLlamaError, OSError) as error:
        streams.note(with_flags(f"error: {error}"))
        return error.exit_status if isinstance(error, AneLlamaError) else 2
    except KeyboardInterrupt:
        streams.note("\nInterrupted.")
        return 130
    except Exception as error:
        if args.verbose:
            raise
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            streams.note(
                "error: there is not enough memory. "
                "Use smaller shapes or fewer tokens, or close other programs."
            )
            return 2
        streams.note(
            f"error: unexpected {type(error).__name__}: {error}. "
            "Please report it, with the output of --verbose."
        )
        return 1
