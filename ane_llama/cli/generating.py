"""What `run` and `chat` share: their flags, the model that those name, and the printing of a reply."""

import argparse
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ane_llama.cli import flags
from ane_llama.errors import AneLlamaError
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH, check_positive, settle_cache_size

if TYPE_CHECKING:
    from ane_llama.runtime.generation import Generation
    from ane_llama.runtime.runner import Runner
    from ane_llama.runtime.sampling import Sampling

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    add = parser.add_argument
    add("--use_eager", action="store_true", help="run -c in PyTorch, with no export; the same as --engine eager")
    add("--dtype", choices=("fp16", "fp32"), help="for --use_eager (default: fp32)")
    add("--n_steps", type=int, help="new tokens at most (default: up to max_seq_length)")
    add("--temperature", type=float, help="0 is greedy (default: 0.6)")
    add("--top_p", type=float, help="default: 0.9")
    add("--top_k", type=int, help="default: 0, no limit")
    add("--seed", type=int, help="default: random")
    add("--seq_length", type=int, help="checked against a .pte; sets it for --use_eager")
    add("--cache_size", type=int, help="checked against a .pte; sets it for --use_eager")
    add("--max_seq_length", type=int, help="limit on prompt plus output; may exceed the cache")
    add("--n_sinks", type=int, help="first tokens that are never evicted (default: 4)")
    add("--no_speculation", action="store_true", help="one token per model call; the text is the same")


def sampling(args: argparse.Namespace) -> "Sampling":
    from ane_llama.runtime.sampling import Sampling

    names = ("temperature", "top_p", "top_k", "seed")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.temperature == 0 and len(given) > 1:
        log.warning("temperature 0 is greedy, so --%s has no effect.", " or --".join(list(given)[1:]))
    return Sampling(**given)


def open_runner(args: argparse.Namespace) -> "Runner":
    from ane_llama.checkpoints import check_params, open_checkpoint
    from ane_llama.pte.container import read_contents
    from ane_llama.runtime import loading
    from ane_llama.runtime.runner import Runner
    from ane_llama.runtime.tokenizer_choice import checkpoint_tokenizer

    check_positive(n_steps=args.n_steps, max_seq_length=args.max_seq_length)
    if args.use_eager or args.engine == "eager":
        if args.engine not in (None, "eager"):
            raise AneLlamaError(f"--use_eager contradicts --engine {args.engine}. Leave out one.")
        if args.checkpoint is None:
            raise AneLlamaError("the eager engine runs a checkpoint. Name it with -c.")
        if args.model:
            log.warning("the eager engine runs -c, so -m %s is not used.", args.model)
        seq_length = SEQ_LENGTH if args.seq_length is None else args.seq_length
        cache_size = settle_cache_size(seq_length, args.max_seq_length or MAX_SEQ_LENGTH, args.cache_size)
        checkpoint = open_checkpoint(args.checkpoint, args.params, rope_scale_factor=args.rope_scale_factor)
        tokenizer = checkpoint_tokenizer(checkpoint, args.tokenizer)
        return Runner(
            loading.eager_session(checkpoint, seq_length, cache_size, args.n_sinks, args.dtype or "fp32"), tokenizer
        )

    if args.model is None:
        raise AneLlamaError("name a .pte with -m, or a checkpoint with -c and --use_eager.")
    flags.refuse(args, ("checkpoint", "rope_scale_factor"), "without --use_eager")
    contents = read_contents(args.model)
    for name in ("seq_length", "cache_size", "dtype"):
        given, exported = getattr(args, name), getattr(contents.signature, name)
        if given not in (None, exported):
            raise AneLlamaError(
                f"--{name} is {given}, and {args.model} was exported with {exported}. "
                "Leave the flag out, or export again."
            )
    if args.params:
        check_params(args.params, contents.signature.config)
    return loading.open_runner(args.model, contents, args.tokenizer, args.engine, args.n_sinks)


def print_reply(fragments: Iterable[str]) -> None:
    for fragment in fragments:
        print(fragment, end="", flush=True)
    print(flush=True)


def report(result: "Generation") -> None:
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    line = f"[{result.engine}] prefill: {prompt} tokens, {prompt / result.prefill_seconds:.1f} tokens/s"
    if result.decode_calls:
        decoded = new - (result.stop_reason != "stop_token")  # the prefill gave the first draw
        line += (
            f"; decode: {new} tokens, {decoded / result.decode_seconds:.1f} tokens/s, "
            f"{decoded / result.decode_calls:.2f} per call"
        )
    log.info("%s; stopped by %s", line, result.stop_reason)
