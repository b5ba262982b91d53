"""The command line's parser, and the library's option names spelled as its flags."""

import argparse
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import ane_llama
from ane_llama.cli import streams

COMMANDS = {
    "export": "write a .pte from a checkpoint",
    "upgrade": "rewrite a .pte of an earlier release in the current format",
    "run": "continue a prompt",
    "chat": "talk to an instruct model",
    "serve": "answer OpenAI's clients over HTTP",
    "verify": "find the stage at which an export departs from its model",
    "eval": "measure perplexity, KL and top-1 agreement on a text, or task scores",
    "sweep": "compare cache sizes",
    "inspect": "check any Core ML .pte against the Neural Engine's rules",
}
_WITHOUT_JSON = ("chat", "serve")
_OPTION = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[\w,]+))?`")


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any):
        self.flags: dict[str, str] = {}  # by the option's name
        super().__init__(*args, **kwargs)

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*args, **kwargs)
        self.flags[action.dest] = action.option_strings[-1]
        return action

    def error(self, message: str) -> NoReturn:
        streams.note(f"error: {message}. See `{self.prog} --help`.")
        self.exit(2)

    def respell(self, word: str) -> str:
        """Every long flag takes `_` or `-`."""
        if not word.startswith("--"):
            return word
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        return self.flags.get(name, flag) + equals + value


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
        module = import_module(f"ane_llama.cli.{name}")
        module.add_arguments(command)
        add = command.add_argument
        if name not in _WITHOUT_JSON:
            add("--json", action="store_true", help="print the result as one JSON object")
        add("--verbose", action="store_true", help="show the libraries' own output")
        add("--version", action="version", version=version)
        command.set_defaults(main=module.main)
    return parser, commands.choices


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        return parser.parse_args(argv)
    command = commands[argv[0]]
    return command.parse_args([command.respell(word) for word in argv[1:]])


def with_flags(message: str) -> str:
    """A message of the library, with its options spelled as flags."""
    flags = {name: flag for each in _parsers()[1].values() for name, flag in each.flags.items()}

    def spelled(option: re.Match[str]) -> str:
        if option["name"] not in flags:
            return option[0]
        flag = flags[option["name"]]
        return f"{flag} {option['value']}" if option["value"] else flag

    return _OPTION.sub(spelled, message)
