"""How a model writes a tool call, learnt from how its chat template writes a stand-in."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ane_llama.tokenizers.call_syntax import (
    Call,
    Cursor,
    JsonSyntax,
    Malformed,
    NamedJsonSyntax,
    PythonSyntax,
    Syntax,
    XmlSyntax,
)
from ane_llama.tokenizers.ids import shared_length

# Templates often leave the reasoning's tags to the model, so these count under every template.
USUAL_THINK_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
)

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_WORD = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_CALL_TAG = re.compile(r"(tool|function).?call", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"/|end", re.IGNORECASE)

_REPLY, _THOUGHT = "StandInReply", "StandInThought"
_CALL = Call("stand_in_tool", {"stand_in_key": "StandInValue"})
_CALL_ID = "standin00"  # Mistral's templates insist on nine letters or digits

# The text that follows a question: with an assistant's message, or else the generation prompt.
Render = Callable[[dict[str, Any] | None], str]


@dataclass(frozen=True)
class CallForm:
    """With no opening, a call is bare, and counts only as the whole answer."""

    opening: str = ""
    closing: str = ""
    syntaxes: tuple[Syntax, ...] = (JsonSyntax(),)  # none for a form that is not built
    think_tags: tuple[tuple[str, str], ...] = USUAL_THINK_TAGS

    @property
    def trigger(self) -> str:
        """The part of the opening that shows that a call was meant."""
        tag = _TAG.match(self.opening)
        return tag[0] if tag else self.opening


def spaced(text: str) -> str:
    """A pattern for a text, with any white space between its words."""
    return r"\s*".join(re.escape(word) for word in _WORD.findall(text) if not word.isspace())


def learn_call_form(render: Render, known_text: str, end_tokens: Collection[str]) -> CallForm:
    """`known_text` is where to look for tags if the template prints no calls."""
    before_reply, _, after_reply = render(_message(_REPLY)).partition(_REPLY)
    think_tags = _think_tags(render, before_reply)
    turn = render(_message("", calling=True))
    if _CALL.name not in turn:
        return replace(_form_from_tags(known_text), think_tags=think_tags)

    header = max(_shared_start(turn, before_reply), _shared_start(turn, render(None)))
    turn = turn[header:]
    for _, closing in think_tags:
        turn = turn.rpartition(closing)[2]
    turn = turn[: len(turn) - _shared_end(turn, after_reply)]
    for name in end_tokens:
        turn = turn.partition(name)[0]
    return replace(_form_of(turn), think_tags=think_tags)


def _message(content: str, calling: bool = False) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if calling:
        function = {"name": _CALL.name, "arguments": _CALL.arguments}
        message["tool_calls"] = [{"id": _CALL_ID, "type": "function", "function": function}]
    return message


def _think_tags(render: Render, before_reply: str) -> tuple[tuple[str, str], ...]:
    thinking = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    before, found, after = render(_message(_REPLY) | thinking).partition(_THOUGHT)
    opening = before[_shared_start(before, before_reply) :].strip()
    closing = _TAG.match(after.lstrip())
    if found and closing and _TAG.match(opening):
        return tuple(dict.fromkeys([*USUAL_THINK_TAGS, (opening, closing[0])]))
    return USUAL_THINK_TAGS


def _form_of(turn: str) -> CallForm:
    """The first syntax that reads the stand-in back, and what stands around that."""
    readable = turn.replace("'", '"')  # some templates print Python's dicts for JSON
    before_name, _, after_name = turn.partition(_CALL.name)
    separator = spaced(after_name.partition("{")[0]).replace(_CALL_ID, r"\w*")
    for syntax in (JsonSyntax(), XmlSyntax(), PythonSyntax(), NamedJsonSyntax(separator)):
        for start in range(len(before_name) + 1):
            cursor = Cursor(readable, start)
            with suppress(Malformed):
                if syntax.read(cursor, {}) == [_CALL]:
                    opening, closing = turn[:start], turn[cursor.position :]
                    return CallForm(opening.strip(), closing.strip(), (syntax,))
    return CallForm(before_name.partition(_CALL_ID)[0].strip(), syntaxes=())


def _form_from_tags(text: str) -> CallForm:
    tags = [tag for tag in _TAG.findall(text) if _CALL_TAG.search(tag)]
    openings = [tag for tag in tags if not _CLOSING_TAG.search(tag)]
    closings = [tag for tag in tags if _CLOSING_TAG.search(tag)]
    if not openings:
        return CallForm()
    syntaxes = (JsonSyntax(), XmlSyntax(), PythonSyntax())
    return CallForm(openings[0], closings[0] if closings else "", syntaxes)


def _shared_start(a: str, b: str) -> int:
    """In characters, of whole words and tags."""
    return _shared_size(_WORD.findall(a), _WORD.findall(b))


def _shared_end(a: str, b: str) -> int:
    return _shared_size(_WORD.findall(a)[::-1], _WORD.findall(b)[::-1])


def _shared_size(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(map(len, a[: shared_length(a, b)]))
