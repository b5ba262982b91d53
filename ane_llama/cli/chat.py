"""ane-llama chat"""

import argparse
import io
import logging
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ane_llama.cli import generating, with_flags
from ane_llama.cli.streams import note, show
from ane_llama.errors import AneLlamaError
from ane_llama.files import parse_json

if TYPE_CHECKING:
    from ane_llama.runtime.model import Model
    from ane_llama.runtime.replying import Request
    from ane_llama.runtime.sampling import DecodingOptions

log = logging.getLogger(__name__)

_HELP = (
    "/reset starts again, /exit or Ctrl-D ends, and /help shows this. "
    "Ctrl-C stops a reply, and Alt-Enter adds a line."
)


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
    # A terminal that does not say where its cursor is would delay each turn.
    output.enable_cpr = False  # type: ignore[attr-defined]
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
            yield line.rstrip("\r\n")
    except UnicodeError as error:
        raise AneLlamaError("stdin is not UTF-8 text. Give it as UTF-8.") from error


class _Conversation:
    def __init__(
        self,
        model: "Model",
        options: "DecodingOptions",
        system: str | None,
        variables: dict[str, Any] | None,
        prompt_cache: Path | None,
    ):
        from ane_llama.cli.prompt_cache import PromptCache

        self._model = model
        self._options = options
        self._variables = variables
        self._start = [] if system is None else [{"role": "system", "content": system}]
        self.forget()
        # What no turn could mend is refused before the first.
        self._request("?", replace(options, max_seq_length=None))
        self._saved = PromptCache(model, prompt_cache)

    def forget(self) -> None:
        self._messages = list(self._start)
        self._numbers = random.Random(self._options.seed)  # one run serves every turn

    def ask(self, question: str) -> "Request":
        """A question that is refused leaves no trace."""
        request = self._request(question, self._options)
        self._messages.append({"role": "user", "content": question})
        return request

    def _request(self, question: str, options: "DecodingOptions") -> "Request":
        messages = [*self._messages, {"role": "user", "content": question}]
        return self._model.chat_request(
            messages, options=options, chat_template_kwargs=self._variables
        )

    def answer(self, request: "Request") -> bool:
        """Print the reply, and keep what there is of it. False if the reader left."""
        from ane_llama.runtime.replying import Hooks

        reply = {"role": "assistant", "content": ""}
        self._messages.append(reply)
        stream = self._model.run(request, Hooks(self._numbers, after_prompt=self._saved.update))
        result = stream.result
        try:
            if not generating.print_reply(stream):
                return False
        finally:
            reply["content"] = result.text
        generating.report(result)
        if result.stop_reason == "n_steps" and self._options.n_steps is None:
            log.info(
                "The reply was cut after %d tokens: more would push its question out of the "
                "cache. Export with a larger --cache_size, or let it go on with --n_steps.",
                len(result.token_ids),
            )
        return True


def _template_variables(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.chat_template_kwargs is None:
        return None
    return parse_json(os.fsencode(args.chat_template_kwargs), "--chat_template_kwargs")


def main(args: argparse.Namespace) -> int:
    options = generating.decoding_options(args)
    variables = _template_variables(args)
    model = generating.open_model(args)
    generating.note_unused(options, model)
    conversation = _Conversation(model, options, args.system, variables, args.prompt_cache)

    typed = sys.stdin.isatty()
    status = 0
    for line in _typed_lines() if typed else _piped_lines():
        command = line.strip()
        if command == "/exit":
            break
        if command == "/help":
            log.info(_HELP)
        elif command == "/reset":
            conversation.forget()
            log.info("The conversation is forgotten.")
        elif command:
            try:
                request = _asked(conversation, line)
                if request is None:
                    status = 2
                elif not conversation.answer(request):
                    break
            except KeyboardInterrupt:
                if not typed:
                    raise
                show()
                log.info("The reply is stopped.")
    return status


def _asked(conversation: _Conversation, question: str) -> "Request | None":
    try:
        return conversation.ask(question)
    except AneLlamaError as error:
        note(with_flags(f"error: {error} /reset starts again."))
        return None
