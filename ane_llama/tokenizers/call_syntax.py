"""The syntaxes in which models write a tool call, without the tags around it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

Tools = Mapping[str, Any]  # by a tool's name, the JSON schema of its parameters

_NAME = r"[\w.:-]+"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_ARGUMENT_KEYS = ("arguments", "parameters")


class Malformed(ValueError):
    """The text is not a call in this syntax."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class Cursor:
    """A place in a text, which moves on as the text is read. White space is passed over."""

    _SPACE = re.compile(r"\s*")

    def __init__(self, text: str, position: int):
        self.text, self.position = text, position

    def accept(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern, re.DOTALL).match(self.text, self._next_word())
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        match = self.accept(pattern)
        if not match:
            raise Malformed(f"it lacks {what}")
        return match

    def json_value(self) -> Any:
        decoder = json.JSONDecoder(strict=False)  # models write line breaks inside strings
        try:
            value, self.position = decoder.raw_decode(self.text, self._next_word())
        except (ValueError, RecursionError) as error:
            raise Malformed("its JSON is not valid") from error
        return value

    def python_value(self) -> Any:
        """The shortest literal that a comma or a closing parenthesis follows."""
        for end in re.compile(r"[,)]").finditer(self.text, self.position):
            with suppress(Malformed):
                value = _python_literal(self.text[self.position : end.start()])
                self.position = end.start()
                return value
        raise Malformed("an argument is not a literal")

    def _next_word(self) -> int:
        space = self._SPACE.match(self.text, self.position)
        assert space
        return space.end()


class Syntax(Protocol):
    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        """The calls at the cursor, which moves past them. Raises Malformed."""

    def beginning(self, names: str) -> str:
        """A pattern for how a call begins, and prose does not. `names` matches the tools' names."""


class JsonSyntax:
    """{"name": "get_time", "arguments": {"city": "Oslo"}}, or a list of such."""

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        items = [cursor.json_value()]
        while cursor.accept(r";(?=\s*\{)"):
            items.append(cursor.json_value())
        if len(items) == 1 and isinstance(items[0], list) and items[0]:
            items = items[0]
        return [self._call(item) for item in items]

    def beginning(self, names: str) -> str:
        head = r'\[?\s*\{\s*(?:"(?:type|id)"\s*:\s*"[^"]*"\s*,\s*)*(?:"function"\s*:\s*\{\s*)?'
        arguments = '(?:arguments|parameters)"'
        # An answer in JSON may have a "name" too. What follows the name tells the two apart.
        answer = rf'\s*(?!"(?:{names})"\s*\}})"[^"]*"\s*(?:\}}|,\s*"(?!{arguments})[^"]*")'
        name_first = rf'"name"\s*:(?!{answer})'
        arguments_first = rf'"{arguments}\s*:.*"name"\s*:\s*"(?:{names})"'
        return f"{head}(?:{name_first}|{arguments_first})"

    @staticmethod
    def _call(item: Any) -> Call:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise Malformed('it lacks a "name"')
        for key in _ARGUMENT_KEYS:
            if key in item:
                return _checked_call(item["name"], item[key])
        if item.keys() - {"name", "type", "id"}:
            raise Malformed('it lacks its "arguments"')
        return Call(item["name"], {})


@dataclass(frozen=True)
class NamedJsonSyntax:
    """get_time[ARGS]{"city": "Oslo"}, with any separator."""

    separator: str  # a pattern

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        name = cursor.expect(rf"({_NAME}?)\s*{self.separator}\s*(?=\{{)", "a name and arguments")[1]
        return [_checked_call(name, cursor.json_value())]

    def beginning(self, names: str) -> str:
        return rf"(?:{names})\s*{self.separator}\s*(?:\{{|\Z)"


class PythonSyntax:
    """[get_time(city="Oslo"), ...], or one call without the brackets."""

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        if not cursor.accept(r"\["):
            return [self._call(cursor)]
        calls = [self._call(cursor)]
        while not cursor.accept(r",?\s*\]"):
            cursor.expect(",", "a closing bracket")
            calls.append(self._call(cursor))
        return calls

    def beginning(self, names: str) -> str:
        return rf"(?:\[\s*{_NAME}|{names})\("

    @staticmethod
    def _call(cursor: Cursor) -> Call:
        name = cursor.expect(rf"({_NAME})\(", "a name")[1]
        arguments = {}
        while not cursor.accept(r"\)"):
            key = cursor.expect(rf"({_NAME})\s*=", "an argument's name")[1]
            arguments[key] = cursor.python_value()
            cursor.accept(",")
        return _checked_call(name, arguments)


class XmlSyntax:
    """<function=get_time><parameter=city>Oslo</parameter></function>"""

    # One line break on each side belongs to the layout.
    _PARAMETER = r"<parameter=([^<>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>"

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        name = cursor.expect(r"<function=([^<>\n]+)>", "a name")[1]
        arguments = {}
        while not cursor.accept("</function>"):
            key, text = cursor.expect(self._PARAMETER, "a closing tag").groups()
            arguments[key] = _typed_value(text, _types_of(key, tools.get(name)))
        return [_checked_call(name, arguments)]

    def beginning(self, names: str) -> str:
        return "<function="


def _checked_call(name: str, arguments: Any) -> Call:
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        arguments = json.loads(json.dumps(arguments, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed("its arguments are not JSON values") from error
    if not isinstance(arguments, dict):
        raise Malformed("its arguments are not an object")
    return Call(name, arguments)


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _python_literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)  # Python would misread JSON's \/ and surrogate pairs
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            tree = ast.parse(text.strip(), mode="eval")
        return ast.literal_eval(_WithJsonConstants().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise Malformed("an argument is not a literal") from error


def _typed_value(text: str, types: set[str]) -> Any:
    """XML has no quotes, so only the tool's schema tells the number 7 from the text "7"."""
    if "null" in types and text in ("null", "None"):
        return None
    if "string" not in types:
        with suppress(Malformed):
            return _python_literal(text)
    return text


def _types_of(key: str, parameters: Any) -> set[str]:
    """The JSON types that the schema of a tool's parameters states for one of them."""
    types: set[str] = set()
    for schema in _alternatives(_part(parameters, ["properties", key]), parameters):
        types.update(map(str, _listed(schema.get("type"))))
        values = [*_listed(schema.get("enum")), schema.get("const")]
        if any(isinstance(value, str) for value in values):
            types.add("string")
    return types


def _alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema, and those that it refers to or offers a choice of."""
    waiting, seen = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(key))
        if "$ref" in schema:
            waiting.append(_part(root, str(schema["$ref"]).split("/")[1:]))


def _part(schema: Any, path: list[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
