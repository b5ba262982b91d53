"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from ane_llama.tokenizers.reply_form import ID_MARK

_SPARE_SPACE = 2  # characters more than the template writes. Bounded, so that it cannot run on.
_CALL_ID = "[a-zA-Z0-9]{9}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex_escaped(text: str) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def space(most: int = _SPARE_SPACE) -> str:
    return rf"[ \n]{{0,{most}}}"


def json_rule(schema: Mapping[str, Any] | None, loose: bool = False, lenient: bool = False) -> str:
    """On one line, so that the model cannot lose itself in white space.

    `lenient` passes over the keywords that llguidance cannot enforce.
    """
    gap = " ?" if loose else " "
    options = {
        "item_separator": "," + gap,
        "key_separator": ":" + gap,
        "whitespace_flexible": False,
        "lenient": lenient,
        "coerce_one_of": lenient,
    }
    # Ours replace a caller's, which could switch the checks off.
    return "%json " + json.dumps({**(schema or {}), "x-guidance": options}, allow_nan=False)


class Rules:
    """A grammar as it is being written. Methods give expressions, and add the rules for them.

    llguidance's lexer is greedy and never goes back, so a fixed text is one terminal.
    """

    def __init__(self, special_ids: Mapping[str, int], loose: bool = False):
        self.start = ""
        self.loose = loose
        self._special_ids = special_ids
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by definition
        self._count = 0

    def source(self, before: str = "") -> str:
        return "\n".join([f"start: {before} {self.start}", *self._lines])

    @staticmethod
    @lru_cache(maxsize=1024)
    def is_sound(expression: str) -> bool:
        grammar = LLMatcher.grammar_from_lark(f"start: {expression}")
        return not LLMatcher.validate_grammar_with_warnings(grammar)[0]

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, ways: Sequence[str]) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(dict.fromkeys(ways)))

    def choice(self, ways: Sequence[str]) -> str:
        key = "\n".join(ways)
        if key not in self._names:
            self._names[key] = self.new_name()
            self.define(self._names[key], ways)
        return self._names[key]

    def terminal(self, expression: str) -> str:
        name = self.new_name().upper()
        self.define(name, [expression])
        return name

    def any_order(self, items: Sequence[str], required: int, separator: str) -> str:
        """One or more of the items, each once at most, and among them the first `required`."""
        some, rest = self.new_name(), self.new_name()
        ways = [
            f"{self.choice([item])} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, item in enumerate(items)
        ]
        self.define(f"{some}::_", ways)
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        self.define(
            f"{rest}::_", [end, f"{separator} {some}::_ %if not(is_ones([0:{len(items)}]))"]
        )
        return f"{some}::0x0"

    def text(self, text: str, name: str = "", spaced_after: str = "") -> str:
        """A template's text, after a caller's `name`. A loose grammar may space `spaced_after`."""
        specials = [special for special in self._special_ids if special in text]
        splitter = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        expressions, pattern = [], regex_escaped(name)
        for part in re.split(f"({splitter})", text) if specials else [text]:
            if part in specials:
                expressions += [_regex(pattern), f"<[{self._special_ids[part]}]>"]
                pattern = space() if self.loose and part == spaced_after else ""
            elif self.loose and spaced_after and part.startswith(spaced_after):
                rest = part.removeprefix(spaced_after)
                gap = space() if spaced_after.endswith((">", "]")) and rest == rest.lstrip() else ""
                pattern += self._pattern(spaced_after) + gap + self._pattern(rest)
            else:
                pattern += self._pattern(part)
        return " ".join(filter(None, [*expressions, _regex(pattern)]))

    def padding(self, text: str, is_optional: bool = False) -> str:
        """White space that a loose grammar may leave out."""
        return literal(text) + "?" * (self.loose or is_optional) if text else ""

    def ending_in(self, terminal: str, tag: str) -> str:
        if tag not in self._special_ids:
            return self.terminal(f"{terminal} {literal(tag)}")
        return f"{self.terminal(terminal)} {self.text(tag)}"

    def _pattern(self, text: str) -> str:
        def part_of(found: re.Match[str]) -> str:
            if found[0] == ID_MARK:
                return _CALL_ID
            if found[0].isspace() and self.loose:
                return space(len(found[0]) + _SPARE_SPACE)
            return regex_escaped(found[0])

        return re.sub(r"\s+|.", part_of, text)


def _regex(pattern: str) -> str:
    return f"/{pattern}/" if pattern else ""
