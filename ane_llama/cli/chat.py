"""ane-llama chat"""

import argparse
import io
import logging
import sys
from collections.abc import Iterator

from ane_llama.cli import generating, with_flags
from ane_llama.cli.streams import note
from ane_llama.errors import AneLlamaError

log = logging.getLogger(__name__)

_HELP = "/reset starts again, /exit or Ctrl-D ends, and /help shows this."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--system", help="a system prompt; it is never evicted")


def _turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            if "\0" in (line := sys.stdin.readline()):
                raise UnicodeError
        except UnicodeError as error:
            raise AneLlamaError("the input is not valid text. Give it as UTF-8.") from error
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.rstrip("\r\n")


def main(args: argparse.Namespace) -> int:
    from ane_llama.runtime.chat import Chat
    from ane_llama.runtime.sampling import DecodingOptions

    options, model = generating.decoding_options(args), generating.open_model(args)
    # A conversation slides on for ever unless the user limits it; each reply has an end.
    options.setdefault("n_steps", model.signature.max_seq_length)
    chat, status = Chat(model, args.system, DecodingOptions(**options)), 0
    if sys.stdin.isatty():
        log.info(_HELP)
    for turn in _turns():
        if turn.strip() == "/help":
            log.info(_HELP)
            continue
        if turn.strip() == "/reset":
            chat.reset()
            log.info("The conversation is forgotten.")
            continue
        try:
            fragments = chat.reply(turn)
        except AneLlamaError as error:  # the turn was refused before it touched the cache
            note(with_flags(f"error: {error} /reset starts again."))
            status = 2
            continue
        if not generating.print_reply(fragments):
            break
        generating.report(model)
    return status
