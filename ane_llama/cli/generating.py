"""What `run` and `chat` share: their flags, the model that those name, and the printing of a reply."""

import argparse
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ane_llama.cli import flags
from ane_llama.cli.streams import show
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json
from ane_llama.options import CHOICES
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH, settle_cache_size

if TYPE_CHECKING:
    from ane_llama.runtime.model import Model

log = logging.getLogger(__name__)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    add = parser.add_argument
    add(
        "--use_eager",
        action="store_true",
        help="run -c in PyTorch, with no export; the same as --engine eager",
    )
    add("--dtype", choices=("fp16", "fp32"), help="for --use_eager (default: fp32)")
    add("--seq_length", type=int, help="checked against a .pte; sets it for --use_eager")
    add("--cache_size", type=int, help="checked against a .pte; sets it for --use_eager")
    add("--max_seq_length", type=int, help="limit on prompt plus output; may exceed the cache")
    add("--n_sinks", type=int, help="first tokens that are never evicted (default: 4)")
    add(
        "--eviction",
        choices=CHOICES["eviction"],
        help="what a full cache drops (default: sinks, the oldest)",
    )
    add(
        "--no_speculation",
        action="store_true",
        help="one token per model call; the text is the same",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--n_steps", type=int, help="new tokens at most (default: up to max_seq_length)")
    add("--temperature", type=float, help="0 is greedy (default: 0.6)")
    add("--top_p", type=float, help="default: 0.9")
    add("--top_k", type=int, help="default: 0, no limit")
    add(
        "--min_p",
        type=float,
        help="leave out tokens under this share of the likeliest (default: 0)",
    )
    add(
        "--repetition_penalty",
        type=float,
        help="over 1 weighs against tokens that were seen (default: 1)",
    )
    add("--seed", type=int, help="default: random")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add(
        "--json_schema",
        type=flags.path,
        metavar="FILE",
        help="write only JSON that this schema accepts",
    )


def decoding_options(args: argparse.Namespace) -> dict[str, Any]:
    from ane_llama.runtime.sampling import DecodingOptions

    names = (
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "seed",
        "n_steps",
        "max_seq_length",
        "stop",
        "repetition_penalty",
    )
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.temperature == 0 and (unused := [name for name in names[1:5] if name in given]):
        log.warning("temperature 0 is greedy, so --%s has no effect.", " or --".join(unused))
    DecodingOptions(**given)  # refuse bad flags before the load
    if args.json_schema:
        given["json_schema"] = read_json(args.json_schema)
    return given | {"speculation": not args.no_speculation}


def open_model(args: argparse.Namespace) -> "Model":
    if args.use_eager or args.engine == "eager":
        if args.engine not in (None, "eager"):
            raise AneLlamaError(f"--use_eager contradicts --engine {args.engine}. Leave out one.")
        if args.checkpoint is None:
            raise AneLlamaError("the eager engine runs a checkpoint. Name it with -c.")
        if args.model:
            log.warning("the eager engine runs -c, so -m %s is not used.", args.model)
        seq_length = SEQ_LENGTH if args.seq_length is None else args.seq_length
        cache_size = settle_cache_size(
            seq_length, args.max_seq_length or MAX_SEQ_LENGTH, args.cache_size
        )
        return flags.open_model(args, True, args.dtype).resized(
            seq_length, cache_size, args.n_sinks, args.eviction
        )

    if args.model is None:
        raise AneLlamaError("name a .pte with -m, or a checkpoint with -c and --use_eager.")
    flags.refuse(args, ("checkpoint", "rope_scale_factor", "adapter"), "without --use_eager")
    model = flags.open_model(args, False, n_sinks=args.n_sinks, eviction=args.eviction)
    for name in ("seq_length", "cache_size", "dtype"):
        given, exported = getattr(args, name), getattr(model.signature, name)
        if given not in (None, exported):
            raise AneLlamaError(
                f"--{name} is {given}, and {args.model} was exported with {exported}. "
                "Leave the flag out, or export again."
            )
    return model


def print_reply(fragments: Iterable[str]) -> bool:
    """False if the reader left, as with `| head`, which ends the generation."""
    return all(show(fragment, end="", verbatim=True) for fragment in fragments) and show()


def report(model: "Model") -> None:
    result = model.last
    assert result
    prompt, new = len(result.prompt_token_ids) - result.reused_tokens, len(result.token_ids)
    line = f"[{result.engine}] prefill: {prompt} tokens, {prompt / result.prefill_seconds:.1f} tokens/s"
    if result.decode_calls:
        decoded = new - (result.stop_reason != "stop_token")  # the prefill gave the first draw
        line += (
            f"; decode: {new} tokens, {decoded / result.decode_seconds:.1f} tokens/s, "
            f"{decoded / result.decode_calls:.2f} per call"
        )
    log.info("%s; stopped by %s", line, result.stop_reason)
