"""ane-llama run"""

import argparse
import json
from itertools import chain

from ane_llama.cli import generating
from ane_llama.cli.streams import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--prompt", default="Once upon a time,", help="default: %(default)r")


def main(args: argparse.Namespace) -> int:
    options, model = generating.decoding_options(args), generating.open_model(args)
    fragments = model.stream(args.prompt, **options)
    if args.json:
        list(fragments)
        show(json.dumps(vars(model.last)))
    elif not generating.print_reply(chain([args.prompt], fragments)):
        return 0
    generating.report(model)
    return 0
