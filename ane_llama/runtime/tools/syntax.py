"""Reading a run of calls in a `CallForm`."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ane_llama.runtime.tools.schemas import (
    Schema,
    alternatives,
    misfit,
    properties_of,
    without_notes,
)
from ane_llama.runtime.tools.toolbox import Call, Tools
from ane_llama.tokenizers.reply_form import ID_MARK, WORD, CallForm

NAME = r"[\w.:-]+"
_BARE_KEY = r"[^:,{}]+"
_SINGLE_QUOTED = r"'(?:[^'\\]|\\.)*'"
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class Malformed(ValueError):
    """The text is not a call in this form."""


def spaced(text: str) -> str:
    """A pattern for a form's text, with any white space between its words."""
    words = [word for word in WORD.findall(text) if not word.isspace()]
    return r"\s*".join(r"\w*" if word == ID_MARK else re.escape(word) for word in words)


def any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


class Cursor:
    """A place in a text, which moves on as the text is read. White space is passed over."""

    _SPACE = re.compile(r"\s*")

    def __init__(self, text: str, position: int = 0):
        self.text, self.position = text, position

    def accept(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern, re.DOTALL).match(self.text, self._next_word())
        if match and match[0]:
            self.position = match.end()
        return match

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        match = self.accept(pattern)
        if not match:
            raise Malformed(f"it lacks {what}")
        return match

    def expect_text(self, text: str) -> None:
        self.expect(spaced(text), text.strip())

    def until(self, end: str) -> str:
        """The text as it is, up to `end`, which is passed too."""
        found = self.text.find(end, self.position)
        if found < 0:
            raise Malformed(f"it lacks {end}")
        text = self.text[self.position : found]
        self.position = found + len(end)
        return text

    def value(self, quote: str = "") -> Any:
        """JSON, where a part may also be Python's literal, a bare key, or a text within `quote`."""
        if quote and self.accept(re.escape(quote)):
            return self.until(quote)
        if self.accept(r"\["):
            return [self.value(quote) for _ in self._items(r"\]")]
        if self.accept(r"\{"):
            return {self._key(quote): self.value(quote) for _ in self._items(r"\}")}
        if constant := self.accept(any_of(_PYTHON_CONSTANTS)):
            return _PYTHON_CONSTANTS[constant[0]]
        try:
            if string := self.accept(_SINGLE_QUOTED):
                with warnings.catch_warnings(action="ignore"):  # about unknown escapes
                    return ast.literal_eval(string[0])
            decoder = json.JSONDecoder(strict=False)  # models write line breaks inside strings
            value, self.position = decoder.raw_decode(self.text, self._next_word())
        except (ValueError, SyntaxError) as error:
            raise Malformed("an argument is not valid JSON") from error
        return value

    def _items(self, closing: str) -> Iterable[None]:
        while not self.accept(closing):
            yield
            self.expect(f",|(?={closing})", "a closing bracket")

    def _key(self, quote: str) -> str:
        is_quoted = self.accept(f"(?=[\"']|{any_of(filter(None, [quote]))})")
        key = self.value(quote) if is_quoted else self.expect(_BARE_KEY, "a key")[0]
        self.expect_text(":")
        return key

    def _next_word(self) -> int:
        space = self._SPACE.match(self.text, self.position)
        assert space
        return space.end()


def read_calls(cursor: Cursor, form: CallForm, tools: Tools) -> list[Call]:
    """The run at the cursor, which moves past it. Raises Malformed."""
    try:
        cursor.expect_text(form.opening)
        calls = [_call(cursor, form, tools)]
        while form.between_calls is not None:
            if not cursor.accept(rf"{spaced(form.between_calls)}(?=\s*{_name(form, tools)})"):
                break
            calls.append(_call(cursor, form, tools))
        cursor.expect_text(form.closing)
    except RecursionError as error:
        raise Malformed("its arguments are nested too deeply") from error
    return calls


def _name(form: CallForm, tools: Tools) -> str:
    after = f"{spaced(form.no_arguments)}|{spaced(form.before_key)}"
    return rf"(?:{any_of(tools)}|{NAME}?)(?=\s*(?:{after}))"


def _call(cursor: Cursor, form: CallForm, tools: Tools) -> Call:
    name = cursor.expect(_name(form, tools), "a name and arguments")[0]
    if cursor.accept(spaced(form.no_arguments)):
        return Call(name, {})
    if around := form.around_json():
        cursor.expect_text(around[0])
        arguments = cursor.value()
        cursor.expect_text(around[1])
    else:
        arguments = _pairs(cursor, form, tools.get(name, {}))
    try:
        json.dumps(arguments, allow_nan=False)
    except ValueError as error:
        raise Malformed("its arguments are not JSON values") from error
    return Call(name, arguments)


def _pairs(cursor: Cursor, form: CallForm, schema: Schema) -> dict[str, Any]:
    properties: Schema = {}
    for case in alternatives(schema, schema):
        properties |= properties_of(case)
    key_pattern = rf"({any_of(properties)}|{NAME}?)\s*{spaced(form.after_key)}"

    cursor.expect_text(form.before_key)
    arguments = {}
    while True:
        key = cursor.expect(key_pattern, "an argument's name")[1]
        if form.values == "text":
            arguments[key] = _text_value(cursor, form, properties.get(key, {}), schema)
        else:
            arguments[key] = cursor.value(form.quote)
        if cursor.accept(spaced(form.after_arguments)):
            return arguments
        cursor.expect(spaced(form.between_arguments), form.after_arguments.strip())


def padding(form: CallForm) -> tuple[str, str]:
    """The white space on each side of a "text" value, which belongs to the layout."""
    before = form.after_key.removeprefix(form.after_key.rstrip())
    return before, form.after_value.removesuffix(form.after_value.lstrip())


def _text_value(cursor: Cursor, form: CallForm, schema: Any, root: Schema) -> Any:
    """With no quotes, only the tool's schema tells the number 7 from the text "7"."""
    before, after = padding(form)
    as_json = Cursor(cursor.text, cursor.position)
    text = cursor.until(form.after_value.lstrip()).removeprefix(before).removesuffix(after)
    with suppress(Malformed):
        value = as_json.value()
        as_json.expect_text(form.after_value)
        if isinstance(value, str) or misfit(value, schema, root):
            return text
        # Where both fit, a number or a truth value is text, unless the schema says nothing.
        may_be_text = isinstance(value, int | float) and without_notes(schema)
        if not may_be_text or misfit(text, schema, root):
            cursor.position = as_json.position
            return value
    return text
