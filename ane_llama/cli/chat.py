"""ane-llama chat"""

import argparse
import io
import logging
import os
import random
import sys
from collections.abc import Iterator

from ane_llama.cli import generating, with_flags
from ane_llama.cli.streams import note, show
from ane_llama.errors import AneLlamaError
from ane_llama.files import parse_json

log = logging.getLogger(__name__)

_HELP = "/reset starts again, /exit or Ctrl-D ends, and /help shows this. Ctrl-C stops a reply, and Alt-Enter adds a line."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_arguments(parser)
    parser.add_argument("--system", help="a system prompt; it is never evicted")
    parser.add_argument(
        "--chat_template_kwargs",
        metavar="JSON",
        help='for the template: {"enable_thinking": false}',
    )


def _typed_lines() -> Iterator[str]:
    """With editing and history. Pasted text is one turn, however many lines it has."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys, output = KeyBindings(), create_output(sys.stderr)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output.enable_cpr = False  # type: ignore[attr-defined]  # a terminal that does not answer would delay each turn
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    log.info(_HELP)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            log.info("Ctrl-D or /exit ends the chat.")
        except EOFError:
            return


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    try:
        for line in sys.stdin:
            if "\0" in line:
                raise UnicodeError
            yield line.rstrip("\r\n")
    except UnicodeError as error:
        raise AneLlamaError("the input is not valid text. Give it as UTF-8.") from error


def main(args: argparse.Namespace) -> int:
    options, model, typed = (
        generating.decoding_options(args),
        generating.open_model(args),
        sys.stdin.isatty(),
    )
    options.setdefault("n_steps", model.signature.max_seq_length)
    if args.chat_template_kwargs is not None:
        options["chat_template_kwargs"] = parse_json(
            os.fsencode(args.chat_template_kwargs), "--chat_template_kwargs"
        )
    start = [] if args.system is None else [{"role": "system", "content": args.system}]
    # What no turn could mend is refused before the first.
    model.chat_request(
        [*start, {"role": "user", "content": "Hello"}], **options | {"max_seq_length": None}
    )
    model.session.manager.reset()
    # One run of random numbers serves the whole conversation.
    messages, numbers, status = start, random.Random(args.seed), 0
    for turn in _typed_lines() if typed else _piped_lines():
        if (command := turn.strip()) == "/exit":
            break
        if command == "/help":
            log.info(_HELP)
        elif command == "/reset":
            messages, numbers = start, random.Random(args.seed)
            log.info("The conversation is forgotten.")
        elif command:
            asked, earlier = [*messages, {"role": "user", "content": turn}], model.last
            try:
                if not generating.print_reply(
                    model.run(model.chat_request(asked, **options), numbers)
                ):
                    break
                generating.report(model)
            except KeyboardInterrupt:
                if not typed:
                    raise
                show()
                log.info("The reply is stopped.")
            except AneLlamaError as error:
                if model.last is not earlier:
                    raise
                note(with_flags(f"error: {error} /reset starts again."))
                status = 2
            if model.last and model.last is not earlier:
                messages = [*asked, {"role": "assistant", "content": model.last.text}]
    return status
