"""ane-llama verify"""

import argparse
import json
from dataclasses import asdict, fields, replace

from ane_llama.cli import flags, with_flags
from ane_llama.cli.streams import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, required=True)
    flags.add_checkpoint(parser, required=True)


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.source import Inputs
    from ane_llama.analysis.verify import Verification, run_stages

    inputs = Inputs(**{option.name: getattr(args, option.name) for option in fields(Inputs)})
    stages = []
    for stage in run_stages(inputs):
        stage = replace(stage, detail=with_flags(stage.detail))
        stages.append(stage)
        if not args.json:
            status = stage.status if stage.ok else stage.status.upper()
            show(f"{status:<9}{stage.name:<19}{stage.detail}")
    result = Verification.of(stages)
    show(json.dumps(asdict(result)) if args.json else result.verdict)
    return 0 if result.ok else 1
