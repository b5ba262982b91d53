"""ane-llama verify"""

import argparse
import json
from dataclasses import asdict, replace

from ane_llama.cli import flags, with_flags
from ane_llama.cli.streams import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, required=True)
    flags.add_checkpoint(parser, required=True)


def main(args: argparse.Namespace) -> int:
    from ane_llama.analysis.verify import Verification
    from ane_llama.quantization.store import open_source

    checkpoint = open_source(
        args.checkpoint, args.params, rope_scale_factor=args.rope_scale_factor, adapter=args.adapter
    )
    stages = []
    for stage in Verification(args.model, checkpoint, args.tokenizer).stages():
        stage = replace(stage, detail=with_flags(stage.detail))
        stages.append(stage)
        if not args.json:
            show(f"{'ok' if stage.ok else 'FAILED':<7}{stage.name:<19}{stage.detail}")
    last = stages[-1]
    if args.json:
        show(json.dumps({"ok": last.ok, "stages": [asdict(stage) for stage in stages]}))
    elif not last.ok:
        show(f"The model is lost at the stage {last.name}. Later stages were not run.")
    else:
        show(
            "Every stage passed."
            + ("" if last.name == "device" else " None ran on an Apple device.")
        )
    return 0 if last.ok else 1
