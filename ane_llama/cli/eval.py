"""ane-llama eval"""

import argparse
import json

from ane_llama.cli import flags
from ane_llama.cli.streams import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_device(parser, "-c and --reference")
    add = parser.add_argument
    add("--text", type=flags.path, required=True, metavar="FILE", help="a UTF-8 text")
    add("--reference", metavar="CHECKPOINT", help="the float model, for KL and top-1 agreement")
    add("--windows", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--window_size", type=int, default=512, help="tokens; the second half is scored (default: %(default)s)")


def main(args: argparse.Namespace) -> int:
    flags.check_source(args)
    from ane_llama.analysis.evaluate import evaluate
    from ane_llama.model.devices import choose_device
    from ane_llama.quantization.store import open_source
    from ane_llama.runtime.model import from_checkpoint

    if args.model and not args.reference:
        flags.refuse(args, ("rope_scale_factor", "adapter"), "on a .pte")
        if args.device not in (None, "auto", "cpu"):
            flags.refuse(args, ("device",), "on a .pte, which runs on its own engine")
    device = choose_device(args.device)
    model, reference = flags.open_model(args, eager=not args.model), None
    if args.reference:
        # These describe -c, or else the reference.
        described = args.model or args.reference == args.checkpoint
        params, factor = (args.params, args.rope_scale_factor) if described else (None, None)
        reference = from_checkpoint(
            open_source(args.reference, params, rope_scale_factor=factor, adapter=args.adapter if args.model else None),
            tokenizer=model.tokenizer,
            device=device,
        )
    score, engine = evaluate(model, reference, args.text, args.windows, args.window_size)
    kl, top1 = (score.kl, score.top1) if reference else (None, None)
    if args.json:
        figures = {"perplexity": score.perplexity, "kl": kl, "top1": top1, "tokens": score.tokens}
        show(json.dumps(figures | {"engine": engine}))
    else:
        against = f", KL {kl:.4f}, top-1 agreement {top1:.1%}" if reference else ""
        show(f"perplexity {score.perplexity:.2f}{against} ({score.tokens} tokens, {engine} engine)")
    return 0
