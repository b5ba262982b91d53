"""The text of a generation as it may be shown: cut at a stop text, and with tool calls taken out."""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from ane_llama.tokenizers import TextStream

# Around a call, as Hermes, Qwen and Granite write it. Other families' marks are special tokens, which print nothing.
_OPENING = re.compile(
    r"\s*(?:<\|?tool_call\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|```(?:json)?)?\s*(?=[\[{](?!TOOL))"
)
_CLOSING = re.compile(r"\s*(?:<\|?/tool_call\|?>|```|;)?\s*")
_MAY_OPEN = re.compile(r"\s*(?:[<\[{`]|\Z)")


class Reply:
    """Text is held back for as long as it could still become a stop text or a call."""

    def __init__(self, stream: TextStream, stops: Sequence[str], tools: Collection[str]):
        self._stream, self._stops, self._tools = stream, stops, tools
        self._unsure = self._sure = ""

    def push(self, token: int) -> bool:
        """True if the token completes a stop text."""
        text = self._unsure + self._stream.push(token)
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self._sure, self._unsure = self._sure + text[: min(found)], ""
            self._stream.flush()
            return True
        held = next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)),
            len(text),
        )
        self._sure, self._unsure = self._sure + text[:held], text[held:]
        return False

    def take(self) -> str:
        opening = _MAY_OPEN.search(self._sure) if self._tools else None
        end = opening.start() if opening else len(self._sure)
        shown, self._sure = self._sure[:end], self._sure[end:]
        return shown

    def finish(self, turn: int) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls in the form that a chat's messages take. `turn` keeps their ids apart."""
        text, rest, done = self._sure + self._unsure + self._stream.flush(), "", 0
        calls: list[dict[str, Any]] = []
        position = 0
        while self._tools and (opening := _OPENING.search(text, position)):
            try:
                value, position = json.JSONDecoder().raw_decode(text, opening.end())
            except (ValueError, RecursionError):
                position = opening.end() + 1
                continue
            functions = [
                self._function(item) for item in (value if isinstance(value, list) else [value])
            ]
            if functions and all(functions) and (closing := _CLOSING.match(text, position)):
                for function in functions:
                    # Mistral's template insists on nine letters or digits.
                    id_ = f"c{zlib.crc32(json.dumps([turn, len(calls), function]).encode()):08x}"
                    calls.append({"id": id_, "type": "function", "function": function})
                rest += text[done : opening.start()]
                done = position = closing.end()
        return rest + text[done:], calls

    def _function(self, item: Any) -> dict[str, Any] | None:
        if (
            not isinstance(item, dict)
            or not isinstance(name := item.get("name"), str)
            or name not in self._tools
        ):
            return None
        arguments = item.get("arguments", item.get("parameters", {} if len(item) == 1 else None))
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        return {"name": name, "arguments": arguments} if isinstance(arguments, dict) else None
