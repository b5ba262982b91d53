"""A run of calls as a grammar, in llguidance's dialect of Lark.

llguidance knows JSON's spelling of a schema. For the other spellings, the common keywords are
written out here. What neither can enforce is left to the check of the finished call.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ane_llama.runtime.lark_text import Rules, json_rule, literal, regex_escaped
from ane_llama.runtime.tools.schemas import (
    Schema,
    alternatives,
    properties_of,
    required_of,
    standing_alone,
)
from ane_llama.runtime.tools.syntax import padding
from ane_llama.runtime.tools.toolbox import Tools
from ane_llama.tokenizers.reply_form import CallForm

_MOST_KEYS = 63  # llguidance tracks the keys so far in 64 bits
_FREE_KEY = r"/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"
_FREE_MEMBER = r"""/[^\x00-\x20:,{}"'<][^\x00-\x1f:,{}"'<]{0,63}/"""
_ANY_TEXT = "/(?s:.*)/"
_NOT_PADDED = r" & ~/\n(?s:.*)|(?s:.*)\n/"
_PYTHON_STRING = r"""/'([^'\\\x00-\x1f]|\\[\\'"nrt])*'/"""
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,6})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
# With any other keyword, an object or an array is left to llguidance, in JSON's spelling.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}


def calls_grammar(
    form: CallForm, tools: Tools, special_ids: Mapping[str, int], *, loose: bool, several: bool
) -> Rules:
    """`loose` lets white space differ a little from the template's."""
    rules = Rules(special_ids, loose)
    calls = [_ToolWriter(rules, form, schema).call(name) for name, schema in tools.items()]
    call = rules.choice(calls)
    more = ""
    if several and form.between_calls is not None:
        more = f"({rules.text(form.between_calls)} {call})*"
    opening = rules.text(form.opening, spaced_after=form.trigger)
    rules.start = f"{opening} {call} {more} {rules.text(form.closing)}"
    return rules


class _ToolWriter:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, rules: Rules, form: CallForm, root: Schema):
        self._rules, self._form, self._root = rules, form, root
        self._gap = " " if form.values == "python" else ""  # after a comma or a colon
        self._values: dict[str, str] = {}  # by schema, which may refer to itself

    def call(self, name: str) -> str:
        rules, form = self._rules, self._form
        cases = [case for case in alternatives(self._root, self._root) if "type" in case]
        around = form.around_json()
        if around and not (len(cases) == 1 and _is_closed(cases[0])):
            arguments = self._json(self._root, otherwise={"type": "object"})
            return f"{rules.text(around[0], name)} {arguments} {rules.text(around[1])}"
        ways = []
        for case in (case for case in cases if case["type"] == "object"):
            if not required_of(case):
                ways.append(rules.text(form.no_arguments, name))
            if pairs := self._pairs(case, form.between_arguments, self._argument):
                ending = rules.text(form.after_arguments)
                ways.append(f"{rules.text(form.before_key, name)} {pairs} {ending}")
        return rules.choice(ways or [rules.text(form.no_arguments, name)])

    def _pairs(
        self, schema: Schema, between: str, pair: Callable[[str | None, Any], str]
    ) -> str | None:
        """One or more, in any order: a model that skips a key can still come back to it."""
        separator = self._rules.text(between)
        properties = list(properties_of(schema).items())[:_MOST_KEYS]
        if properties:
            pairs = [pair(key, value) for key, value in properties]
            required = sum(key in required_of(schema) for key, _ in properties)
            return self._rules.any_order(pairs, required, separator)
        others = schema.get("additionalProperties", "properties" not in schema)
        if others is False:
            return None
        free = self._rules.choice([pair(None, others)])
        return f"{free} ({separator} {free})*"

    def _argument(self, key: str | None, schema: Any) -> str:
        form = self._form
        if form.values == "text":
            return f"{self._key(key, form.after_key.rstrip())} {self._text_value(schema)}"
        if key is not None and form.values == "json":
            key = json.dumps(key, ensure_ascii=False)[1:-1]
        value = self._json(schema) if form.values == "json" else self._value(schema)
        return f"{self._key(key, form.after_key)} {value}"

    def _member(self, key: str | None, schema: Any) -> str:
        """Of an object inside an argument."""
        if self._form.values == "python":
            spelled = self._value({"type": "string"} if key is None else {"const": key})
        elif key is None:
            spelled = _FREE_MEMBER
        else:
            is_bare = re.fullmatch(_FREE_MEMBER.strip("/"), key)
            spelled = literal(key if is_bare else json.dumps(key, ensure_ascii=False))
        return f"{spelled} {self._rules.text(':' + self._gap)} {self._value(schema)}"

    def _key(self, key: str | None, after: str) -> str:
        if key is None:
            return f"{_FREE_KEY} {self._rules.text(after)}"
        return self._rules.text(after, key)

    def _text_value(self, schema: Any) -> str:
        """With its padding and its closing tag."""
        rules, tag = self._rules, self._form.after_value.lstrip()
        before, after = padding(self._form)
        ways = []
        for case in self._cases(schema):
            body = self._string_body(case)
            if body is None:
                value = self._constants(case, with_pythons=True) or self._json(case)
                ways.append(f"{rules.padding(before)} {value} {rules.text(self._form.after_value)}")
                continue
            if body != _ANY_TEXT and (before or after):
                body += _NOT_PADDED  # or the layout would count toward its length
            # A model that leaves out the padding must still be able to end a free text.
            padded = f"{rules.padding(before)} ({body} & {_without(tag)}) "
            padded += rules.padding(after, is_optional="const" not in case)
            ways.append(rules.ending_in(padded, tag))
        return rules.choice(ways)

    def _value(self, schema: Any) -> str:
        """In Python's spelling, or the "tagged" one."""
        key = json.dumps(schema)
        if key not in self._values:
            name = self._values[key] = self._rules.new_name()
            self._rules.define(name, [self._case(case) for case in self._cases(schema)])
        return self._values[key]

    def _case(self, case: Schema) -> str:
        is_python = self._form.values == "python"
        if body := self._string_body(case):
            return self._python_string(case, body) if is_python else self._tagged_string(body)
        if case.get("type") == "array" and case.keys() <= _ARRAY_KEYWORDS:
            return self._array(case)
        if case.get("type") == "object" and case.keys() <= _OBJECT_KEYWORDS:
            members = self._pairs(case, "," + self._gap, self._member)
            if members is None:
                return '"{" "}"'
            return f'"{{" ({members}){"" if required_of(case) else "?"} "}}"'
        return self._constants(case, with_pythons=is_python) or self._json(case)

    def _array(self, case: Schema) -> str:
        least, most = _bounds(case, "minItems", "maxItems")
        if most == 0 or case.get("items") is False:
            return '"[" "]"'
        item = self._value(case.get("items"))
        counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({self._rules.text(',' + self._gap)} {item}){{{counts}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _python_string(self, case: Schema, body: str) -> str:
        single = _PYTHON_STRING
        if body != _ANY_TEXT:  # with no escapes, the text is its own spelling
            single = self._rules.terminal(rf""""'" ({body} & /[^'\\\x00-\x1f]*/) "'" """)
        return f"({self._json(case)} | {single})"

    def _tagged_string(self, body: str) -> str:
        quote = self._form.quote
        rest = self._rules.ending_in(f"({body} & {_without(quote)})", quote)
        return f"{self._rules.text(quote)} {rest}"

    def _string_body(self, case: Schema) -> str | None:
        """A terminal for the string itself, with no quotes or escapes."""
        if isinstance(case.get("const"), str):
            return literal(case["const"])
        if case.get("type") != "string":
            return None
        parts = []
        least, most = _bounds(case, "minLength", "maxLength")
        if least or most is not None:
            parts.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if str(case.get("format")) in _FORMATS:
            parts.append(f"/{_FORMATS[case['format']]}/")
        if isinstance(case.get("pattern"), str):
            parts.append(_searching(case["pattern"]))
        return " & ".join(filter(Rules.is_sound, parts)) or _ANY_TEXT

    def _constants(self, case: Schema, with_pythons: bool) -> str | None:
        values = _CONSTANTS.get(case.get("type", ""))
        if "const" in case and any(case["const"] is value for value in (True, False, None)):
            values = [case["const"]]
        if not values:
            return None
        spellings = [json.dumps, repr] if with_pythons else [json.dumps]
        words = [literal(spell(value)) for value in values for spell in spellings]
        return f"({' | '.join(words)})"

    def _cases(self, schema: Any) -> list[Schema]:
        return alternatives(schema, self._root) or alternatives({}, self._root)

    def _json(self, schema: Any, otherwise: Schema | None = None) -> str:
        whole = standing_alone(schema, self._root)
        rules = (json_rule(each, self._rules.loose, lenient=True) for each in (whole, otherwise))
        sound = next(filter(Rules.is_sound, rules))
        return self._rules.choice([sound])


def _is_closed(schema: Schema) -> bool:
    """Whether it is an object whose properties are all named. By default a tool has no others."""
    return (
        schema.keys() <= _OBJECT_KEYWORDS
        and "properties" in schema
        and not schema.get("additionalProperties")
        and schema.get("additionalProperties") != {}
        and len(properties_of(schema)) <= _MOST_KEYS
    )


def _bounds(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    low, high = (value if type(value) is int else None for value in map(schema.get, (least, most)))
    return max(low or 0, 0), high


def _without(text: str) -> str:
    return f"~/(?s:.*){regex_escaped(text)}(?s:.*)/"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal must match the whole."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    inner = re.sub(r"(?<![\\\[])\^|(?<![\\\[])\$(?=[|)]|\Z)", "", pattern)
    inner = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], inner)
    return f"/{before}(?:{inner}){after}/"
