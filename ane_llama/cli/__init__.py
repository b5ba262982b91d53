"""The `ane-llama` command. Each subcommand is a module with `add_arguments` and `main`.

Those modules import the heavy parts inside `main`, so that --help is instant.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NoReturn

from ane_llama.errors import AneLlamaError, NumericalError

COMMANDS = {
    "export": "write a .pte from a checkpoint",
    "run": "continue a prompt",
    "chat": "talk to an instruct model",
    "verify": "find the stage at which an export loses its model",
    "eval": "measure perplexity, KL and top-1 agreement on a text",
    "sweep": "compare cache sizes",
    "inspect": "check any Core ML .pte against the Neural Engine's rules",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def respell(self, word: str) -> str:
        """Every long flag takes `_` or `-`."""
        flag, equals, value = word.partition("=")
        flags = {known.replace("_", "-"): known for known in self._option_string_actions}
        return flags.get(flag.replace("_", "-"), flag) + equals + value if flag.startswith("--") else word


@cache
def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="ane-llama", description="Static-shape Llama models for Apple's Neural Engine.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module = import_module(f"{__name__}.{name}")
        module.add_arguments(command)
        if name != "chat":
            command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        command.add_argument("--verbose", action="store_true", help="show the libraries' own output")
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
    return re.sub(pattern, lambda match: " ".join(filter(None, (flags[match[1]], match[2]))), message)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    from ane_llama.cli.terminal import reporting

    try:
        with reporting(args.verbose):
            return args.main(args)
    except BrokenPipeError:  # as with `| head`; stdout's last flush must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (AneLlamaError, OSError) as error:
        print(with_flags(f"error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, NumericalError) else 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
