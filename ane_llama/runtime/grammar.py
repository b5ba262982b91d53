"""A grammar as the set of tokens that may come next, through llguidance."""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.lark_text import json_rule
from ane_llama.runtime.run_on import RunOnGuard
from ane_llama.tokenizers import Tokenizer

_MOST_ADDED_IDS = 2  # before a text: a tokenizer's own space, and our line break
_PROBLEM_LENGTH = 300


class _Tokens:
    """A tokenizer as llguidance reads one. Its end of text is our own id, past the model's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, printed: Sequence[bytes]):
        self._tokenizer, self.eos_token_id = tokenizer, len(printed)
        printed = [*printed, b""]
        self.special_token_ids = [id_ for id_, data in enumerate(printed) if not data]
        self.tokens = [data or b"\xff<%d>" % id_ for id_, data in enumerate(printed)]
        self._bytes = {data[0]: id_ for id_, data in enumerate(printed) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Ids that spell exactly these bytes. A tokenizer may add a space, or normalize."""
        for before in ("", "\n"):
            with suppress(UnicodeError, AneLlamaError):
                text = before + data.decode()
                ids = self._tokenizer.encode_escaped(text, continuing=True, special=False)
                for start in range(_MOST_ADDED_IDS + 1):
                    if b"".join(self.tokens[id_] for id_ in ids[start:]) == data:
                        return ids[start:]
        return [self._bytes[byte] for byte in data if byte in self._bytes]


class Vocabulary:
    """One model's tokens, as grammars see them."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], size: int):
        self.size = size
        self.stop_ids = [id_ for id_ in stop_ids if id_ < size]
        self.printed = [b"" if i in stop_ids else tokenizer.token_bytes(i) for i in range(size)]
        self.special_ids = {name: i for i, name in tokenizer.special_names.items() if i < size}
        self.guard = RunOnGuard(self.printed)
        self._encode = _Tokens(tokenizer, self.printed)
        self._trie = LLTokenizer(TokenizerWrapper(self._encode), slices=LLTokenizer.json_slices())

    def spelling(self, text: str) -> Iterator[int]:
        """Ids for a text in which special tokens stand by their names."""
        names = [re.escape(name) for name in self.special_ids if name in text]
        for part in re.split(f"({'|'.join(names)})", text) if names else [text]:
            yield from (
                [self.special_ids[part]]
                if part in self.special_ids
                else self._encode(part.encode())
            )

    def running_past(self, start: str) -> Iterator[tuple[int, str]]:
        """The tokens that begin with a text and go on, each with the rest of it."""
        data = start.encode()
        first = bisect.bisect_right(self._by_bytes, data, key=self.printed.__getitem__)
        for id_ in self._by_bytes[first:]:
            if not self.printed[id_].startswith(data):
                return
            yield id_, self.printed[id_].removeprefix(data).decode(errors="replace")

    @cached_property
    def _by_bytes(self) -> list[int]:
        return sorted(range(self.size), key=self.printed.__getitem__)

    def matcher(self, source: str, what: str) -> LLMatcher:
        """`what` names the option that a refusal blames."""
        matcher = LLMatcher(self._trie, LLMatcher.grammar_from_lark(source), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _unenforceable(what, matcher.get_error())
        return matcher


def checked_json_rule(schema: Any, what: str) -> str:
    """The rule for a schema that llguidance can enforce in full."""
    if not isinstance(schema, Mapping):
        raise AneLlamaError(f"{what} must be a JSON object, not a {type(schema).__name__}.")
    try:
        rule = json_rule(schema)
        grammar = LLMatcher.grammar_from_json_schema(rule.removeprefix("%json "))
        problems = LLMatcher.validate_grammar_with_warnings(grammar)[1]
    except (ValueError, TypeError, RecursionError) as error:
        problems = [str(error)]
    if problems:
        raise _unenforceable(what, problems[0])
    return rule


def _unenforceable(what: str, problem: str) -> AneLlamaError:
    return AneLlamaError(f"{what} cannot be enforced: {_first_line(problem)}. Leave that part out.")


def _first_line(problem: str) -> str:
    return problem.strip().splitlines()[0][:_PROBLEM_LENGTH]


@dataclass(frozen=True)
class Branch:
    """One of the things that the text may be. Each has its own matcher, and so its own lexer."""

    matcher: LLMatcher
    guide: LLMatcher | None = None  # the template's very layout, while the text keeps to it
    by_choice: bool = False  # beside other branches, only if the model's top token takes it

    def after(self, token: int) -> "Branch | None":
        matcher = _after(self.matcher, token)
        return replace(self, matcher=matcher, guide=_after(self.guide, token)) if matcher else None


def _after(matcher: LLMatcher | None, token: int) -> LLMatcher | None:
    if matcher is None or matcher.is_stopped():
        return None
    matcher = matcher.deep_copy()
    return matcher if matcher.try_consume_tokens([token]) else None


@dataclass(frozen=True)
class Grammar:
    """A place in a text that follows some branch. It does not change: `after` gives the next."""

    vocabulary: Vocabulary
    branches: Sequence[Branch]
    tail: bytes = b""  # of the text

    def after(self, token: int) -> "Grammar":
        branches = list(filter(None, (branch.after(token) for branch in self.branches)))
        tail = RunOnGuard.tail(self.tail + self.vocabulary.printed[token])
        return Grammar(self.vocabulary, branches, tail)

    def after_text(self, text: str) -> "Grammar | None":
        """None if no branch begins so."""
        grammar = self
        for token in self.vocabulary.spelling(text):
            grammar = grammar.after(token)
        return grammar if grammar.branches else None

    @property
    def finished(self) -> bool:
        """Whether nothing more can follow."""
        return all(b.matcher.is_stopped() and not b.matcher.is_error() for b in self.branches)

    @property
    def may_end(self) -> bool:
        return any(branch.matcher.is_accepting() for branch in self.branches)

    def forced(self) -> list[int]:
        """The tokens that come next, unless the model leaves the template's layout."""
        if len(self.branches) != 1:
            return []
        return (self.branches[0].guide or self.branches[0].matcher).compute_ff_tokens()

    def draftable(self) -> np.ndarray:
        """For each id, whether it goes on with the text. All false once it has failed."""
        return np.logical_or.reduce([self._mask(b.guide or b.matcher) for b in self.branches])

    def allowed(self, top: int) -> np.ndarray:
        """`top` is the token that the model would choose if it were free."""
        masks = [(branch, self._mask(branch.matcher)) for branch in self.branches]
        for matcher in (b.matcher for b in self.branches if b.matcher.is_error()):
            problem = _first_line(matcher.get_error())
            raise AneLlamaError(f"the schema failed midway: {problem}. Use a simpler one.")
        offered = [mask for branch, mask in masks if mask[top] or not branch.by_choice]
        mask = np.logical_or.reduce(offered or [mask for _, mask in masks])
        mask[self.vocabulary.stop_ids] = self.may_end
        return self.vocabulary.guard.limited(mask, self.tail)

    def _mask(self, matcher: LLMatcher) -> np.ndarray:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self.vocabulary.size, bitorder="little").view(bool)
