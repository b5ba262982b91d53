"""A JSON schema as the set of tokens that may come next, through llguidance."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer

# One fixed layout: the model cannot lose itself in white space, and far more tokens are forced.
_LAYOUT: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_MOST_ADDED_IDS = 2  # before a text: a tokenizer's own space, and our line break
_PROBLEM_LENGTH = 300


class _Tokens:
    """A tokenizer as llguidance reads one. Its end of text is our own id, past the model's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], size: int):
        self._tokenizer, self.eos_token_id = tokenizer, size
        printed = [b"" if id_ in stop_ids else tokenizer.token_bytes(id_) for id_ in range(size)]
        printed.append(b"")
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


class Grammars:
    """Compiles schemas for one model."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int], size: int):
        self._stop_ids = [id_ for id_ in stop_ids if id_ < size]
        self._size = size
        wrapper = TokenizerWrapper(_Tokens(tokenizer, stop_ids, size))
        self._tokens = LLTokenizer(wrapper, slices=LLTokenizer.json_slices())

    def compile(self, schema: Any) -> "Grammar":
        if not isinstance(schema, Mapping):
            raise AneLlamaError(
                f"`json_schema` must be a JSON object, not a {type(schema).__name__}."
            )
        # llguidance's own key could switch its checks off.
        standard = {key: value for key, value in schema.items() if key != "x-guidance"}
        try:
            text = json.dumps(standard, allow_nan=False)
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
            matcher = LLMatcher(self._tokens, grammar, log_level=0)
            matcher.compute_bitmask()
            problem = matcher.get_error() or next(iter(matcher.get_grammar_warnings()), "")
        except (ValueError, TypeError, RecursionError) as error:
            problem = str(error)
        if problem:
            raise AneLlamaError(
                f"`json_schema` cannot be enforced: {_first_line(problem)}. Leave that part out."
            )
        return Grammar(matcher, self._stop_ids, self._size)


def _first_line(problem: str) -> str:
    return problem.strip().splitlines()[0][:_PROBLEM_LENGTH]


class Grammar:
    """A place in a text that follows the schema. It does not change: `after` gives the next."""

    def __init__(self, matcher: LLMatcher, stop_ids: list[int], size: int):
        self._matcher, self._stop_ids, self._size = matcher, stop_ids, size

    def after(self, token: int) -> "Grammar":
        if token in self._stop_ids:
            return self
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        return Grammar(matcher, self._stop_ids, self._size)

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def draftable(self) -> np.ndarray:
        """For each id, whether it goes on with the text. All false once the matcher has failed."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def allowed(self) -> np.ndarray:
        mask = self.draftable()
        if self._matcher.is_error():
            problem = _first_line(self._matcher.get_error())
            raise AneLlamaError(f"`json_schema` failed midway: {problem}. Use a simpler one.")
        mask[self._stop_ids] = self._matcher.is_accepting()
        return mask
