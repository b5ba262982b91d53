"""ane-llama run"""

import argparse
import json
import sys
from dataclasses import asdict

from ane_llama.cli import generating
from ane_llama.pte.limits import MAX_SEQ_LENGTH


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--prompt", default="Once upon a time,", help="default: %(default)r")


def main(args: argparse.Namespace) -> int:
    from ane_llama.runtime.generation import Limits

    sampling, runner = generating.sampling(args), generating.open_runner(args)
    signature = runner.session.signature
    default_limit = MAX_SEQ_LENGTH if signature.backend == "eager" else signature.max_seq_length
    runner.restart(sampling, not args.no_speculation)
    limits = Limits(args.n_steps, args.max_seq_length or default_limit)
    result, fragments = runner.continue_with(runner.encode(args.prompt), limits)
    if args.json:
        list(fragments)
        print(json.dumps(asdict(result)))
    else:
        sys.stdout.write(args.prompt)
        generating.print_reply(fragments)
    generating.report(result)
    return 0
