"""The tools of one request, checked, and which of them the model may or must call."""

import json
import reprlib
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.chat import plain
from ane_llama.runtime.tools.schemas import Schema, misfit

Tools = Mapping[str, Schema]  # by a tool's name, the schema of its arguments

_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]

    def problem(self, tools: Tools) -> str | None:
        if self.name not in tools:
            return f'"{self.name}" is not among the tools'
        why = misfit(self.arguments, tools[self.name], tools[self.name])
        return why and f"its arguments do not fit the tool's schema ({why})"


@dataclass(frozen=True)
class Toolbox:
    shown: list[dict[str, Any]]  # as the template gets them
    callable: Tools
    strict: Tools  # those whose whole schema the grammar must enforce
    required: bool


def checked_toolbox(tools: Any, choice: Any) -> Toolbox | None:
    """None where no tool may be called."""
    shown = plain("tools", [] if tools is None else tools)
    if not isinstance(shown, list) or not all(map(_is_tool, shown)):
        raise AneLlamaError(
            "`tools` must be a list of ones like "
            '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
        )
    functions = [_function_of(tool) for tool in shown]
    for name, count in Counter(function["name"] for function in functions).items():
        if count > 1:
            raise AneLlamaError(f'`tools` has two named "{name}". Give each a name of its own.')

    choice = "auto" if choice is None else choice
    if choice == "none" or (choice == "auto" and not shown):
        return None
    if choice not in _CHOICES:
        functions = [function for function in functions if function["name"] == _named(choice)]
    if not functions:
        raise AneLlamaError("`tool_choice` asks for a function that is not among the tools.")
    schemas = {function["name"]: _schema_of(function) for function in functions}
    strict = {f["name"]: schemas[f["name"]] for f in functions if f.get("strict")}
    return Toolbox(shown, schemas, strict, required=choice != "auto")


def _function_of(tool: dict[str, Any]) -> Any:
    """A tool may also be given as its function alone."""
    return tool.get("function", tool)


def _is_tool(tool: Any) -> bool:
    function = _function_of(tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return isinstance(name, str) and bool(name.strip())


def _named(choice: Any) -> str:
    if isinstance(choice, str):
        return choice
    if not _is_tool(choice):
        raise AneLlamaError(
            '`tool_choice` must be "auto", "none", "required", a tool\'s name, or like '
            f'{{"type": "function", "function": {{"name": ...}}}}, not {reprlib.repr(choice)}.'
        )
    return _function_of(choice)["name"]


def _schema_of(function: dict[str, Any]) -> Schema:
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict):
        raise AneLlamaError(f'the "parameters" of {function["name"]} must be a JSON schema.')
    return parameters | {"type": "object"}


def as_messages_hold_them(calls: Sequence[Call], turn: int) -> list[dict[str, Any]]:
    """`turn` keeps the ids of one conversation's calls apart."""
    described = []
    for index, call in enumerate(calls):
        function = {"name": call.name, "arguments": call.arguments}
        checksum = zlib.crc32(json.dumps([turn, index, function]).encode())
        # Mistral's templates insist on nine letters or digits.
        described.append({"id": f"c{checksum:08x}", "type": "function", "function": function})
    return described
