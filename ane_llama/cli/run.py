"""ane-llama run"""

import argparse
import json
import sys
from itertools import chain
from pathlib import Path

from ane_llama.cli import flags, generating
from ane_llama.cli.streams import show
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes

_PROMPT = "Once upon a time,"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", help=f"default: {_PROMPT!r}")
    prompt.add_argument(
        "--prompt_file",
        type=flags.path,
        metavar="FILE",
        help="a UTF-8 text, taken whole; - is stdin",
    )


def _prompt(args: argparse.Namespace) -> str:
    if args.prompt_file is None:
        return _PROMPT if args.prompt is None else args.prompt
    piped = args.prompt_file == Path("-")
    try:
        if "\0" in (
            text := (sys.stdin.buffer.read() if piped else read_bytes(args.prompt_file)).decode(
                "utf-8-sig"
            )
        ):
            raise UnicodeError
    except UnicodeError as error:
        raise AneLlamaError(
            f"{'stdin' if piped else args.prompt_file} is not UTF-8 text. Save it as UTF-8."
        ) from error
    return text


def main(args: argparse.Namespace) -> int:
    prompt, options, model = (
        _prompt(args),
        generating.decoding_options(args),
        generating.open_model(args),
    )
    fragments = model.stream(prompt, **options)
    if args.json:
        list(fragments)
        show(json.dumps(vars(model.last)))
    elif not generating.print_reply(chain([prompt], fragments)):
        return 0
    generating.report(model)
    return 0
