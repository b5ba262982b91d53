"""Where a chat template puts tools, calls and results, for runners that have no Jinja.

Like the other stored texts, they are found by rendering stand-ins. docs/runner-contract.md
specifies them.
"""

import itertools
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.reply_form import ID_MARK, NAME_MARK, CallForm

TOOLS_MARK = "\ufdd3"  # stands for the list of tools
_MARK = "\ufdd5"  # around a stand-in
_NAME, _ID = "standin_tool", "standin01"
_ARGUMENTS = {"city": "Troms\u00f8", "days": [1, 2], "metric": True}
# A conversation is written as its parts: a user's text, an assistant's, calls, the text before
# calls, and a result. C is two calls.
_CONVERSATIONS = ("ucrcr", "uCrr", "uxcrxcr", "ucraucrcrau", "uCrrau", "uxcrxcrau")

Message = dict[str, Any]
Render = Callable[[Sequence[Message], Sequence[Any]], str]  # messages and tools


def _tool(name: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Sa\u00df <it> 'so'.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = (
    _tool(_NAME, city={"type": "string", "description": "Where.", "maxLength": 9}),
    _tool("other", n={"type": "array", "items": {"enum": [1, 2]}}),
    _tool("third"),
)
_SPELLINGS = [
    {"function_only": function_only, "indent": indent, "margin": margin, "compact": compact}
    for function_only in (False, True)
    for indent, margin, compact in (
        (0, 0, 0),
        (0, 0, 1),
        (2, 0, 0),
        (2, 2, 0),
        (4, 0, 0),
        (4, 4, 0),
    )
]


def _spelled(tool: Mapping[str, Any], spelling: Mapping[str, Any]) -> str:
    text = json.dumps(
        tool["function"] if spelling["function_only"] else tool,
        ensure_ascii=False,
        indent=spelling["indent"] or None,
        separators=(",", ":") if spelling["compact"] else None,
    )
    return textwrap.indent(text, " " * spelling["margin"])


class ToolProbe:
    """Raises AneLlamaError where the template does more than list the tools as JSON."""

    def __init__(self, render: Render, form: CallForm):
        self._render, self._form = render, form
        self._as_python: tuple[type, ...] = ()  # the values that a call spells as Python does
        question = [{"role": "user", "content": "Hi"}]
        text = render(question, TOOLS)
        for spelling in _SPELLINGS:
            first, second = (_spelled(tool, spelling) for tool in TOOLS[:2])
            between, found, _ = text.partition(first)[2].partition(second)
            if found:
                self._listing: dict[str, Any] = {**spelling, "between": between}
                if self.marked(question, TOOLS[1:2]) == self.marked(question):
                    return
        raise AneLlamaError("It does not list tools as JSON.")

    def marked(self, messages: Sequence[Message], tools: Sequence[Any] = TOOLS) -> str:
        """The template's text, with a mark for the tools."""
        listed = self._listing["between"].join(_spelled(tool, self._listing) for tool in tools)
        before, found, after = self._render(messages, tools).partition(listed)
        if not found:
            raise AneLlamaError("It does not list tools as JSON.")
        return before + TOOLS_MARK + after

    def run(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """`texts` are those around messages with no calls."""
        for as_python in ((), (bool,), (bool, str)):
            self._as_python = as_python
            joints = self._joints(texts)
            if {"uc", "cr", "r."} <= joints["current"].keys():
                return {
                    **self._listing,
                    **joints,
                    "python_constants": bool in as_python,
                    "python_strings": str in as_python,
                    "escapes_results": '\\"' in self._parts("ucr")[1][-1],
                    "drops_text": self._drops_text(),
                }
        raise AneLlamaError("It does more than put calls and results between fixed texts.")

    def _drops_text(self) -> bool:
        with suppress(AneLlamaError):
            return self.marked(self._messages("uxcr")) == self.marked(self._messages("ucr"))
        return False

    def _joints(self, texts: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """The text between two kinds of part, before the last user message and from it on."""
        seen: dict[tuple[str, str], set[str]] = {}
        for shape in _CONVERSATIONS:
            with suppress(AneLlamaError):
                (start, *joints), _ = self._parts(shape)
                pairs = itertools.pairwise(shape.lower() + ".")
                for place, (pair, joint) in enumerate(zip(pairs, joints, strict=True)):
                    tense = "current" if place >= shape.rindex("u") else "earlier"
                    if start == texts["start"]:
                        seen.setdefault((tense, "".join(pair)), set()).add(joint)
        found: dict[str, dict[str, str]] = {"current": {}, "earlier": {}}
        for (tense, kinds), joints_seen in seen.items():
            if len(joints_seen) == 1:
                found[tense][kinds] = joints_seen.pop()
        return found

    def _parts(self, shape: str) -> tuple[list[str], list[str]]:
        """The texts around the parts, and the parts."""
        before, _, text = self.marked(self._messages(shape)).partition(_MARK)
        for count in (2, 1):
            text = text.replace(self._written(count), _MARK * 2)
        pieces = [before, *text.replace(_ID, ID_MARK).replace(_NAME, NAME_MARK).split(_MARK)]
        if len(pieces) != 2 * len(shape) + 1:
            raise AneLlamaError("It drops or changes a call or a result.")
        return pieces[::2], pieces[1::2]

    def _written(self, count: int) -> str:
        form = self._form

        def spelled(value: Any) -> str:
            if isinstance(value, str) and form.values == "text":
                return value
            is_pythons = isinstance(value, self._as_python)
            return repr(value) if is_pythons else json.dumps(value, ensure_ascii=False)

        pairs = (k + form.after_key + spelled(v) + form.after_value for k, v in _ARGUMENTS.items())
        call = _NAME + form.before_key + form.between_arguments.join(pairs) + form.after_arguments
        calls = (form.between_calls or _MARK).join([call] * count)
        return (form.opening + calls + form.closing).replace(ID_MARK, _ID)

    @staticmethod
    def _messages(shape: str) -> list[Message]:
        messages: list[Message] = []
        for before, kind in itertools.pairwise(" " + shape):
            text = f'{_MARK}Te "xt{_MARK}'
            if kind in "cC":
                function = {"name": _NAME, "arguments": _ARGUMENTS}
                calls = [{"id": _ID, "type": "function", "function": function}] * (
                    1 + (kind == "C")
                )
                content = text if before == "x" else ""
                messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            elif kind == "r":
                result = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": text}
                messages.append(result)
            elif kind != "x":
                messages.append({"role": "user" if kind == "u" else "assistant", "content": text})
        return messages
