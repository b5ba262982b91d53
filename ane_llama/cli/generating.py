"""What `run` and `chat` share: their flags, the model that those name, and printing a reply."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ane_llama.cli import flags
from ane_llama.cli.streams import note, show
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json
from ane_llama.options import CHOICES
from ane_llama.pte.limits import resolve_lengths

if TYPE_CHECKING:
    from ane_llama.runtime.generation import Generation
    from ane_llama.runtime.model import Model
    from ane_llama.runtime.sampling import DecodingOptions
    from ane_llama.runtime.stream import Stream

log = logging.getLogger(__name__)

_ONLY_FOR_SAMPLING = ("top_p", "top_k", "min_p", "seed")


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
        "--draft_model",
        type=flags.path,
        metavar="FILE",
        help="a much smaller .pte of the same family, for more tokens per call",
    )
    add("--no_speculation", action="store_true", help="one token per model call")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--n_steps", type=int, help="new tokens at most (default: as many as there is room for)")
    add("--temperature", type=float, help="0 is greedy (default: the model's, or 0.6)")
    add("--top_p", type=float, help="default: the model's, or 0.9")
    add("--top_k", type=int, help="0 is no limit (default: the model's, or 0)")
    add(
        "--min_p",
        type=float,
        help="leave out tokens under this share of the likeliest (default: the model's, or 0)",
    )
    add(
        "--repetition_penalty",
        type=float,
        help="over 1 weighs against tokens that were seen (default: the model's, or 1)",
    )
    add("--seed", type=int, help="default: random")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add(
        "--json_schema",
        type=flags.path,
        metavar="FILE",
        help="write only JSON that this schema accepts",
    )
    add(
        "--prompt_cache",
        type=flags.path,
        metavar="FILE",
        help="a saved prompt: made if absent, and else reused as far as it matches",
    )


def decoding_options(args: argparse.Namespace) -> "DecodingOptions":
    from ane_llama.runtime.sampling import DecodingOptions

    return DecodingOptions(
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        n_steps=args.n_steps,
        max_seq_length=args.max_seq_length,
        speculation=not args.no_speculation,
        stop=args.stop,
        logprobs=getattr(args, "logprobs", None),
        json_schema=read_json(args.json_schema) if args.json_schema else None,
    )


def note_unused(options: "DecodingOptions", model: "Model") -> None:
    unused = [f"--{name}" for name in _ONLY_FOR_SAMPLING if getattr(options, name) is not None]
    names = " or ".join(unused)
    if unused and options.temperature == 0:
        log.warning("temperature 0 is greedy, so %s has no effect.", names)
    elif unused and options.temperature is None and model.signature.generation.temperature == 0:
        log.warning("this model is greedy unless --temperature is given: %s has no effect.", names)


def open_model(args: argparse.Namespace) -> "Model":
    is_eager = args.use_eager or args.engine == "eager"
    if args.no_speculation:
        flags.refuse(args, ("draft_model",), "with --no_speculation")
    model = _open_checkpoint(args) if is_eager else _open_file(args)
    if args.draft_model:
        model.draft_with(Path(args.draft_model), None if is_eager else args.engine)
    return model


def _open_checkpoint(args: argparse.Namespace) -> "Model":
    if args.engine not in (None, "eager"):
        raise AneLlamaError(f"--use_eager contradicts --engine {args.engine}. Leave out one.")
    if args.checkpoint is None:
        raise AneLlamaError("the eager engine runs a checkpoint. Name it with -c.")
    if args.model:
        log.warning("the eager engine runs -c, so -m %s is not used.", args.model)
    model = flags.open_model(args, eager=True, dtype=args.dtype)
    given = (args.seq_length, args.cache_size, args.max_seq_length)
    lengths = resolve_lengths(*given, model.signature.config.reach, model.signature.rope_limit)
    return model.resized(lengths.seq_length, lengths.cache_size, args.n_sinks, args.eviction)


def _open_file(args: argparse.Namespace) -> "Model":
    if args.model is None:
        raise AneLlamaError("name a .pte with -m, or a checkpoint with -c and --use_eager.")
    flags.refuse(args, ("checkpoint", "rope_scale_factor", "adapter"), "without --use_eager")
    model = flags.open_model(args, eager=False, n_sinks=args.n_sinks, eviction=args.eviction)
    for name in ("seq_length", "cache_size", "dtype"):
        given, exported = getattr(args, name), getattr(model.signature, name)
        if given not in (None, exported):
            raise AneLlamaError(
                f"--{name} is {given}, and {args.model} was exported with {exported}. "
                "Leave the flag out, or export again."
            )
    return model


def print_reply(stream: "Stream") -> bool:
    """Reasoning goes to stderr. False if the reader left, as with `| head`, which ends it all."""
    is_reasoning = False
    for reasoning, text in stream.fragments:
        if reasoning:
            note(reasoning, end="")
            is_reasoning = True
        if text and is_reasoning:
            note("")
            is_reasoning = False
        if text and not show(text, end="", verbatim=True):
            return False
    if is_reasoning:
        note("")
    return show()


def report(result: "Generation") -> None:
    fed = len(result.prompt_token_ids) - result.reused_tokens
    parts = [f"prefill: {fed} tokens, {fed / result.prefill_seconds:.1f} tokens/s"]
    if result.decode_calls:
        new = len(result.token_ids)
        # The prefill gave the first token. A stop token was decoded too, and is not among the new.
        decoded = new if result.stop_reason == "stop_token" else new - 1
        parts.append(
            f"decode: {new} tokens, {decoded / result.decode_seconds:.1f} tokens/s, "
            f"{decoded / result.decode_calls:.2f} per call"
        )
    if result.evicted_tokens:
        parts.append(f"evicted: {result.evicted_tokens} tokens")
    log.info("[%s] %s; stopped by %s", result.engine, "; ".join(parts), result.stop_reason)
