"""The text of a generation as it may be shown: cut at a stop text, and without its tool calls."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from ane_llama.runtime.spelled_text import SpelledText, unfinished_start
from ane_llama.runtime.tool_calls import CallReader
from ane_llama.tokenizers import TextStream, Tokenizer
from ane_llama.tokenizers.call_syntax import Call


class Reply:
    """Text is held back for as long as it could still become a stop text or a call.

    A stop text that holds a special token's name is looked for with those tokens spelled out.
    Any other is looked for in the text as it is shown.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Iterable[int] = (),
        stops: Sequence[str] = (),
        calls: CallReader | None = None,
    ):
        self._stream = TextStream(tokenizer, prompt_ids)
        self._names = tokenizer.special_names
        self._spelled_stops = [
            stop for stop in stops if any(name in stop for name in self._names.values())
        ]
        self._shown_stops = [stop for stop in stops if stop not in self._spelled_stops]
        self._calls = calls
        self._sure = SpelledText()  # no stop text begins in it
        self._unsure = SpelledText()
        self._taken = 0

    def push(self, token: int) -> bool:
        """True if the token completes a stop text."""
        if token in self._names:
            text = self._unsure + SpelledText.special(self._names[token])
        else:
            text = self._unsure + SpelledText.plain(self._stream.push(token))
        found = self._first_stop(text)
        if found:
            start, stop = found
            self._sure += text[:start]
            if self._calls and self._calls.is_closed_by(stop):
                self._sure += SpelledText.special(stop)  # the call is whole, though it is not shown
            self._unsure = SpelledText()
            self._stream.flush()
            return True
        held = self._first_unfinished_stop(text)
        self._sure += text[:held]
        self._unsure = text[held:]
        return False

    def take(self) -> str:
        """The text that has become safe to show."""
        end = len(self._sure)
        if self._calls:
            end = self._before_space(self._calls.plain_length(self._sure))
        return self._take_until(end)

    def finish(self, cut_short: bool = False) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. A reply is `cut_short` by a limit on its length."""
        self._sure += self._unsure + SpelledText.plain(self._stream.flush())
        runs = self._calls.read(self._sure, cut_short) if self._calls else []
        text = ""
        for run in runs:
            text += self._take_until(self._before_space(run.start))
            self._taken = run.end
        rest = self._take_until(len(self._sure))
        if rest.strip() or not runs:
            text += rest
        return text, [call for run in runs for call in run.calls]

    def _take_until(self, end: int) -> str:
        text = self._sure[self._taken : end].shown
        self._taken = max(self._taken, end)
        return text

    def _before_space(self, position: int) -> int:
        """The white space before a call belongs to the call."""
        return len(self._sure.text[:position].rstrip())

    def _first_stop(self, text: SpelledText) -> tuple[int, str] | None:
        found = [(text.text.index(stop), stop) for stop in self._spelled_stops if stop in text.text]
        shown = text.shown
        for stop in self._shown_stops:
            if stop in shown:
                found.append((text.place_of(shown.index(stop)), stop))
        return min(found, default=None)

    def _first_unfinished_stop(self, text: SpelledText) -> int:
        shown = text.shown
        starts = [unfinished_start(text.text, stop) for stop in self._spelled_stops]
        for stop in self._shown_stops:
            start = unfinished_start(shown, stop)
            if start < len(shown):
                starts.append(text.place_of(start))
        return min(starts, default=len(text))


def as_messages_hold_them(calls: Sequence[Call], turn: int) -> list[dict[str, Any]]:
    """`turn` keeps the ids of one conversation's calls apart."""
    described = []
    for index, call in enumerate(calls):
        function = {"name": call.name, "arguments": call.arguments}
        checksum = zlib.crc32(json.dumps([turn, index, function]).encode())
        # Mistral's templates insist on nine letters or digits.
        described.append({"id": f"c{checksum:08x}", "type": "function", "function": function})
    return described
