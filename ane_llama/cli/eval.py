"""ane-llama eval"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from ane_llama.cli import flags
from ane_llama.config import MAX_AXIS
from ane_llama.errors import AneLlamaError
from ane_llama.pte.limits import check_positive

if TYPE_CHECKING:
    from ane_llama.checkpoints import Checkpoint
    from ane_llama.runtime.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="a UTF-8 text")
    add("--reference", metavar="CHECKPOINT", help="the float model, for KL and top-1 agreement")
    add("--windows", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--window_size", type=int, default=512, help="tokens; the second half is scored (default: %(default)s)")


def _float_session(checkpoint: "Checkpoint", window_size: int) -> "Session":
    from ane_llama.runtime.loading import eager_session

    cache_size = min(window_size, checkpoint.config.sliding_window or window_size) - 1
    return eager_session(checkpoint, min(128, window_size), cache_size, n_sinks=0)


def main(args: argparse.Namespace) -> int:
    flags.check_source(args)
    check_positive(windows=args.windows)
    if not 4 <= args.window_size <= MAX_AXIS:
        raise AneLlamaError(f"--window_size must be 4 to {MAX_AXIS}, not {args.window_size}.")
    from ane_llama.analysis.evaluate import evaluate
    from ane_llama.checkpoints import check_params, open_checkpoint
    from ane_llama.pte.container import read_contents
    from ane_llama.runtime.engines import open_engine
    from ane_llama.runtime.session import Session
    from ane_llama.runtime.tokenizer_choice import checkpoint_tokenizer, pte_tokenizer
    from ane_llama.tokenizers.text import windows

    # -p describes -c, or else the reference.
    params, factor = args.params, args.rope_scale_factor
    if args.model:
        contents = read_contents(args.model)
        if params:
            check_params(params, contents.signature.config)
        if not args.reference:
            flags.refuse(args, ("rope_scale_factor",), "on a .pte")
        tokenizer = pte_tokenizer(args.model, contents, args.tokenizer)
    else:
        checkpoint = open_checkpoint(args.checkpoint, params, rope_scale_factor=factor)
        tokenizer = checkpoint_tokenizer(checkpoint, args.tokenizer)
        if args.reference != args.checkpoint:
            params = factor = None
    next(windows(args.text, tokenizer, args.window_size))  # refuse a bad text before loading weights
    reference = None
    if args.reference:
        reference = _float_session(open_checkpoint(args.reference, params, rope_scale_factor=factor), args.window_size)
    if args.model:
        session = Session(open_engine(args.model, contents.signature, args.engine))
    else:
        session = _float_session(checkpoint, args.window_size)

    score = evaluate(session, reference, tokenizer, args.text, args.windows, args.window_size)
    kl, top1 = (score.kl, score.top1) if reference else (None, None)
    if args.json:
        figures = {"perplexity": score.perplexity, "kl": kl, "top1": top1, "tokens": score.tokens}
        print(json.dumps(figures | {"engine": session.engine.name}))
    else:
        against = f", KL {kl:.4f}, top-1 agreement {top1:.1%}" if reference else ""
        print(f"perplexity {score.perplexity:.2f}{against} ({score.tokens} tokens, {session.engine.name} engine)")
    return 0
