"""ane-llama upgrade"""

import argparse
import json

from ane_llama.cli import flags
from ane_llama.cli.streams import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, required=True)
    parser.add_argument("-n", "--output_name", required=True, help="the file to write")


def main(args: argparse.Namespace) -> int:
    from ane_llama.exporting.upgrading import upgrade

    result = upgrade(args.model, args.output_name)
    version = result.signature.format_version
    if args.json:
        figures = {"path": str(result.path), "bytes": result.bytes}
        show(json.dumps(figures | {"from_format": result.from_format, "format_version": version}))
    else:
        show(f"Wrote {result.path}: {result.bytes / 1e6:.1f} MB in format {version}")
    return 0
