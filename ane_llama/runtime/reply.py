"""The text of a generation as it may be shown: cut at a stop text, and taken apart."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ane_llama.runtime.reasoning import Splitter, ThinkTags
from ane_llama.runtime.spelled_text import SpelledText, Speller, unfinished_start
from ane_llama.runtime.tools.finding import CallFinder, CallRun
from ane_llama.runtime.tools.toolbox import Call
from ane_llama.tokenizers import Tokenizer

_NO_TAGS = ThinkTags()


class Fragment(NamedTuple):
    reasoning: str
    text: str


class Reply:
    """Text is held back for as long as it could still become a stop text, a tag or a call.

    A stop text that holds a special token's name is looked for with those tokens spelled out.
    Any other is looked for in the text as it is shown.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Iterable[int] = (),
        stops: Sequence[str] = (),
        think: ThinkTags = _NO_TAGS,
        calls: CallFinder | None = None,
    ):
        self._speller = Speller(tokenizer, prompt_ids)
        names = tokenizer.special_names.values()
        self._spelled_stops = [stop for stop in stops if any(name in stop for name in names)]
        self._shown_stops = [stop for stop in stops if stop not in self._spelled_stops]
        self._calls = calls
        self._sure = Splitter(think)  # no stop text begins in what it is given
        self._unsure = SpelledText()
        self._reasoning_taken = 0
        self._taken = 0
        self._count = 0
        self.reasoning_tokens = 0  # those before the answer, through the closing tag

    def push(self, token: int) -> bool:
        """True if the token completes a stop text."""
        self._count += 1
        if self._sure.closing and not self._sure.answer:
            self.reasoning_tokens = self._count
        text = self._unsure + self._speller.push(token)
        found = self._first_stop(text)
        if found:
            start, stop = found
            self._sure.push(text[:start])
            if self._calls and self._calls.is_closed_by(stop):
                self._sure.push(SpelledText.special(stop))  # the call is whole, though not shown
            self._unsure = SpelledText()
            self._speller.flush()
            return True
        held = self._first_unfinished_stop(text)
        self._sure.push(text[:held])
        self._unsure = text[held:]
        return False

    def take(self) -> Fragment:
        """What has become safe to show."""
        answer = self._sure.answer
        if not self._calls:
            return self._fragment([], len(answer))
        runs, end = self._calls.so_far(answer)
        return self._fragment(runs, self._before_space(end))

    def finish(self, cut_short: bool = False) -> tuple[Fragment, list[Call]]:
        """The rest, and the calls. A reply is `cut_short` by a limit on its length."""
        self._sure.push(self._unsure + self._speller.flush())
        self._sure.finish()
        answer = self._sure.answer
        runs = self._calls.read(answer, cut_short) if self._calls else []
        end = len(answer)
        if runs and not answer[runs[-1].end :].shown.strip():
            end = runs[-1].end
        return self._fragment(runs, end), [call for run in runs for call in run.calls]

    def _fragment(self, runs: Sequence[CallRun], end: int) -> Fragment:
        """What is new of the reasoning, and of the answer up to `end` without those runs."""
        reasoning = self._sure.reasoning[self._reasoning_taken :]
        self._reasoning_taken += len(reasoning)
        text = ""
        for run in runs:
            text += self._take_until(self._before_space(run.start))
            self._taken = max(self._taken, run.end)
        return Fragment(reasoning, text + self._take_until(end))

    def _take_until(self, end: int) -> str:
        text = self._sure.answer[self._taken : end].shown
        self._taken = max(self._taken, end)
        return text

    def _before_space(self, position: int) -> int:
        """The white space before a call belongs to the call."""
        return len(self._sure.answer.text[:position].rstrip())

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
