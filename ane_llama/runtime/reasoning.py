"""Dividing a reply, as it comes, into reasoning and the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from ane_llama.runtime.spelled_text import SpelledText, unfinished_start
from ane_llama.tokenizers.reply_form import Tags


@dataclass(frozen=True)
class ThinkTags:
    tags: Sequence[Tags] = ()
    open_closing: str | None = None  # of reasoning that the prompt has opened

    @staticmethod
    def after(prompt_end: str, tags: Sequence[Tags]) -> "ThinkTags":
        closings = (closing for tag, closing in tags if prompt_end.rstrip().endswith(tag))
        return ThinkTags(tags, next(closings, None))


class Splitter:
    """An opening tag counts before the answer, and anywhere if it is a special token.

    `reasoning` and `answer` only grow. They leave out the white space around the reasoning.
    """

    def __init__(self, think: ThinkTags):
        self._tags = think.tags
        self.closing = think.open_closing  # while reasoning is open
        self.answer = SpelledText()
        self.held = SpelledText()  # which may yet be a tag
        self._thoughts = ""
        self._has_reasoned = self.closing is not None

    @property
    def reasoning(self) -> str:
        return self._thoughts.strip()

    def push(self, text: SpelledText) -> None:
        self.held += text
        while self._close(self.closing) if self.closing else self._open():
            pass

    def finish(self) -> None:
        if self.closing:
            self._thoughts += self.held.shown
            self.held = SpelledText()
        self._release(len(self.held))

    def _close(self, closing: str) -> bool:
        found = self.held.text.find(closing)
        end = found if found >= 0 else unfinished_start(self.held.text, closing)
        self._thoughts += self.held[:end].shown
        self.held = self.held[end:]
        if found >= 0:
            self.held = self.held[len(closing) :]
            self._thoughts += "\n"
            self.closing = None
        return found >= 0

    def _open(self) -> bool:
        text = self.held.text
        first_word = None if self.answer else len(text) - len(text.lstrip())
        if self._tags and first_word == len(text):
            return False
        for start in range(len(text)):
            if start != first_word and self.held.printed[start]:
                continue
            for opening, closing in self._tags:
                if text.startswith(opening, start):
                    self._has_reasoned, self.closing = True, closing
                    self._release(start)
                    self.held = self.held[len(opening) :]
                    return True
            if any(opening.startswith(text[start:]) for opening, _ in self._tags):
                self._release(0 if start == first_word else start)
                return False
        self._release(len(text))
        return False

    def _release(self, count: int) -> None:
        text, self.held = self.held[:count], self.held[count:]
        if self._has_reasoned and not self.answer:
            text = text[len(text) - len(text.text.lstrip()) :]
        self.answer += text
