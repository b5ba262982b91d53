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
from functools import cache
from importlib import import_module
from typing import NoReturn

import ane_llama
from ane_llama.cli import streams
from ane_llama.errors import AneLlamaError, NumericalError
from ane_llama.options import OPTIONS, checked, optional

COMMANDS = {
    "export": "write a .pte from a checkpoint",
    "run": "continue a prompt",
    "chat": "talk to an instruct model",
    "serve": "answer OpenAI's clients over HTTP",
    "verify": "find the stage at which an export loses its model",
    "eval": "measure perplexity, KL and top-1 agreement on a text, or task scores",
    "sweep": "compare cache sizes",
    "inspect": "check any Core ML .pte against the Neural Engine's rules",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        streams.note(f"error: {message}. See `{self.prog} --help`.")
        self.exit(2)

    def respell(self, word: str) -> str:
        """Every long flag takes `_` or `-`."""
        flag, equals, value = word.partition("=")
        flags = {known.replace("_", "-"): known for known in self._option_string_actions}
        return (
            flags.get(flag.replace("_", "-"), flag) + equals + value
            if flag.startswith("--")
            else word
        )


@cache
def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    version = f"ane-llama {ane_llama.__version__}"
    parser = _Parser(
        prog="ane-llama", description="Static-shape Llama models for Apple's Neural Engine."
    )
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module = import_module(f"{__name__}.{name}")
        module.add_arguments(command)
        if name not in ("chat", "serve"):
            command.add_argument(
                "--json", action="store_true", help="print the result as one JSON object"
            )
        command.add_argument(
            "--verbose", action="store_true", help="show the libraries' own output"
        )
        command.add_argument("--version", action="version", version=version)
        command.set_defaults(main=module.main)
    return parser, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if command := commands.get(argv[0] if argv else ""):
        return command.parse_args([command.respell(word) for word in argv[1:]])
    return parser.parse_args(argv)


def with_flags(message: str) -> str:
    """A message of the library, with its options spelled as flags."""
    actions = (action for command in _parsers()[1].values() for action in command._actions)
    flags = {action.dest: action.option_strings[-1] for action in actions}
    pattern = rf"`({'|'.join(flags)})(?:=([\w,]+))?`"
    return re.sub(
        pattern, lambda match: " ".join(filter(None, (flags[match[1]], match[2]))), message
    )


def _terminate(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)  # unwinding removes the partial files


def _run(args: argparse.Namespace) -> int:
    from ane_llama.cli.terminal import reporting

    for name, value in vars(args).items():
        if name in OPTIONS and name not in ("engine", "stop"):
            setattr(
                args,
                name,
                [checked(name, v) for v in value]
                if isinstance(value, list)
                else optional(name, value),
            )
    with reporting(args.verbose):
        return args.main(args)


def main(argv: Sequence[str] | None = None) -> int:
    streams.prepare()
    atexit.register(gc.freeze)  # collecting all of torch's objects at exit takes a second or more
    args = _parse(sys.argv[1:] if argv is None else argv)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has its reasons
            signal.signal(number, _terminate)
    try:
        return _run(args)
    except (AneLlamaError, OSError) as error:
        streams.note(with_flags(f"error: {error}"))
        return 1 if isinstance(error, NumericalError) else 2
    except KeyboardInterrupt:
        streams.note("\nInterrupted.")
        return 130
    except Exception as error:
        if args.verbose:
            raise
        if isinstance(error, MemoryError) or re.search("allocate memory|out of memory", str(error)):
            streams.note(
                "error: there is not enough memory. Use smaller shapes or fewer tokens, or close other programs."
            )
            return 2
        streams.note(
            f"error: unexpected {type(error).__name__}: {error}. Please report it, with the output of --verbose."
        )
        return 1
