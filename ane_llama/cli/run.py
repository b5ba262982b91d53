"""ane-llama run"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from ane_llama.cli import flags, generating
from ane_llama.cli.streams import show
from ane_llama.errors import AneLlamaError
from ane_llama.files import decode_text, read_bytes

_PROMPT = "Once upon a time,"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--prompt", help=f"default: {_PROMPT!r}")
    parser.add_argument(
        "--prompt_file",
        type=flags.path,
        metavar="FILE",
        help="a UTF-8 text, taken whole; - is stdin",
    )
    parser.add_argument(
        "--logprobs",
        type=int,
        metavar="N",
        help="with --json, each token's log probability, and those of the N likeliest",
    )


def _prompt(args: argparse.Namespace) -> str:
    if args.prompt_file and args.prompt is not None:
        raise AneLlamaError("--prompt is not allowed with --prompt_file. Leave out one.")
    if args.prompt_file == Path("-"):
        return decode_text(sys.stdin.buffer.read(), "stdin")
    if args.prompt_file:
        return decode_text(read_bytes(args.prompt_file), args.prompt_file)
    return _PROMPT if args.prompt is None else args.prompt


def main(args: argparse.Namespace) -> int:
    from ane_llama.cli.prompt_cache import PromptCache
    from ane_llama.runtime.replying import Hooks

    if not args.json:
        flags.refuse(args, ("logprobs",), "without --json")
    prompt = _prompt(args)
    options = generating.decoding_options(args)
    model = generating.open_model(args)
    generating.note_unused(options, model)
    saved = PromptCache(model, args.prompt_cache)
    stream = model.continue_prompt(prompt, options, Hooks(after_prompt=saved.update))
    if args.json:
        list(stream)
        show(json.dumps(asdict(stream.result)))
    elif not (show(prompt, end="", verbatim=True) and generating.print_reply(stream)):
        return 0
    generating.report(stream.result)
    return 0
