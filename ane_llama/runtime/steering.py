"""Which tokens may come next, as a reply goes through reasoning, text and calls."""

from collections.abc import Callable, Iterable

import numpy as np

from ane_llama.runtime.grammar import Grammar
from ane_llama.runtime.reasoning import Splitter
from ane_llama.runtime.reply_rules import ReplyRules
from ane_llama.runtime.spelled_text import SpelledText, Speller, unfinished_start
from ane_llama.runtime.tools.finding import TaggedFinder
from ane_llama.tokenizers import Tokenizer


class Steering:
    """Reasoning is always free. `grammar` is the one that holds the next token, if any does."""

    def __init__(self, rules: ReplyRules, tokenizer: Tokenizer, prompt_ids: Iterable[int]):
        self._rules = rules
        self._speller = Speller(tokenizer, prompt_ids)
        self._splitter = Splitter(rules.think)
        self._calls_end = 0  # in the answer
        self._call_starts_line = False
        self._is_held_to_end = rules.binds_answer
        self.grammar: Grammar | None = None
        if rules.binds_answer and not self._splitter.closing:
            self.grammar = rules.first

    def allowed(self, top: int) -> np.ndarray | None:
        """None for any token. `top` is the one that the model would choose if it were free."""
        if self.grammar:
            return self._held(self.grammar, top)
        banned = list(self._banned())
        if not banned:
            return None
        mask = np.ones(self._rules.vocabulary().size, bool)
        mask[banned] = False
        return mask

    def push(self, token: int) -> None:
        if self.grammar and token in self.grammar.vocabulary.stop_ids:
            return
        splitter = self._splitter
        splitter.push(self._speller.push(token))
        if splitter.closing:
            self.grammar = None
        elif self.grammar:
            self.grammar = self.grammar.after(token)
            if self.grammar.may_end and not self._is_held_to_end:
                self.grammar, self._calls_end = None, len(splitter.answer)
        elif self._rules.binds_answer:
            written = (splitter.answer + splitter.held).text.lstrip()
            self.grammar = self._rules.after_reasoning.after_text(written)
        elif (start := self._call_start(splitter.answer)) is not None:
            text = splitter.answer.text
            self.grammar = self._rules.calls.after_text(text[start:])
            self._call_starts_line = not text[:start].rpartition("\n")[2].strip()

    def _held(self, grammar: Grammar, top: int) -> np.ndarray:
        mask = grammar.allowed(top)
        if self._call_starts_line and not mask[top] and not grammar.after(top).branches:
            # Such a call quotes nothing, and a model that had to be corrected adds only noise.
            self._is_held_to_end = True
            if grammar.may_end and grammar.vocabulary.stop_ids:  # it is not led into one more call
                mask[:] = False
                mask[grammar.vocabulary.stop_ids] = True
        return mask

    def _call_start(self, answer: SpelledText) -> int | None:
        finder = self._rules.finder
        return finder.begun(answer, self._calls_end) if finder and finder.forms else None

    def _banned(self) -> Iterable[int]:
        """Outside a grammar: the tokens that would keep it from taking over."""
        rules, splitter = self._rules, self._splitter
        if splitter.closing and rules.binds_answer:
            yield from rules.vocabulary().stop_ids  # the answer is still to come
            yield from self._overrunning(
                splitter.held.text,
                splitter.closing,
                lambda rest: rules.after_reasoning.after_text(rest.lstrip()),
            )
        elif not splitter.closing and isinstance(rules.finder, TaggedFinder) and rules.finder.forms:
            answer, trigger = splitter.answer + splitter.held, rules.finder.trigger
            start = unfinished_start(answer.text, trigger)
            completed = answer[:start] + SpelledText.plain(trigger)
            if start < len(answer) and self._call_start(completed) is not None:
                yield from self._overrunning(
                    answer.text, trigger, lambda rest: rules.calls.after_text(trigger + rest)
                )

    def _overrunning(self, text: str, tag: str, fits: Callable[[str], object]) -> Iterable[int]:
        """The tokens that end a tag which the text has begun, and go on with what does not fit."""
        written = len(text) - unfinished_start(text, tag)
        if written:
            tokens = self._rules.vocabulary().running_past(tag[written:])
            yield from (token for token, rest in tokens if not fits(rest))
