"""ane-llama run"""

import argparse
import json
import sys

from ane_llama.cli import generating


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--prompt", default="Once upon a time,", help="default: %(default)r")


def main(args: argparse.Namespace) -> int:
    options, model = generating.decoding_options(args), generating.open_model(args)
    fragments = model.stream(args.prompt, **options)
    if args.json:
        list(fragments)
        print(json.dumps(vars(model.last)))
    else:
        sys.stdout.write(args.prompt)
        generating.print_reply(fragments)
    generating.report(model)
    return 0
