"""A request of /v1/responses, whose items become a chat's messages."""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import Field

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.model import Model
from ane_llama.runtime.replying import Request
from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.server.protocol import (
    Alternatives,
    Chat,
    Count,
    Effort,
    Json,
    NamedSchema,
    Strict,
    schema_of,
)

MOST_STORED = 64
_LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class Stored:
    """The latest responses, in memory only, each with all the items up to its end."""

    def __init__(self) -> None:
        self._items: dict[str, list[Json]] = {}

    def put(self, response_id: str, items: list[Json]) -> None:
        latest = [*self._items.items(), (response_id, items)]
        self._items = dict(latest[-MOST_STORED:])

    def through(self, response_id: str) -> list[Json]:
        if response_id not in self._items:
            raise _forgotten(response_id)
        return self._items[response_id]

    def item(self, item_id: Any) -> Json:
        for item in (item for items in self._items.values() for item in items):
            if item_id and item.get("id") == item_id:
                return item
        raise _forgotten(item_id)


def _forgotten(name: Any) -> AneLlamaError:
    return AneLlamaError(
        f"{reprlib.repr(name)} is not among the last {MOST_STORED} stored responses. "
        'Send the whole conversation as "input".'
    )


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Strict):
    format: _Format | None = None
    verbosity: str | None = None  # a hint, which no template takes


class _Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None  # the reasoning itself is given


class _Function(Strict):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def in_a_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "parameters", "strict"})
        return {"type": "function", "function": {k: v for k, v in function.items() if v}}


class _Choice(Strict):
    type: Literal["function"]
    name: str


class ResponseBody(Chat):
    input: str | Annotated[list[Json], Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Function] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    truncation: Literal["auto", "disabled"] | None = None

    # This is accepted only at its default.
    background: Literal[False] | None = None

    def items(self, stored: Stored) -> list[Json]:
        """The whole conversation, but for the instructions."""
        own = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        own = [stored.item(i.get("id")) if i.get("type") == "item_reference" else i for i in own]
        earlier = stored.through(self.previous_response_id) if self.previous_response_id else []
        return [*earlier, *own]

    def request(self, items: Sequence[Json], model: Model, servers: DecodingOptions) -> Request:
        wants_logprobs = self.top_logprobs or _LOGPROBS in (self.include or ())
        layout = self.text.format if self.text else None
        options = self._options(
            servers,
            n_steps=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
            json_schema=schema_of(layout.type, layout.definition) if layout else None,
        )
        if self.instructions:
            items = [{"role": "system", "content": self.instructions}, *items]
        choice = self.tool_choice
        return self._chat_request(
            model,
            _with_one_system_prompt(_messages(items)),
            options,
            tools=[tool.in_a_chat() for tool in self.tools or ()],
            tool_choice=choice.model_dump() if isinstance(choice, _Choice) else choice,
            effort=self.reasoning.effort if self.reasoning else None,
        )


def _messages(items: Iterable[Json]) -> list[Json]:
    messages: list[Json] = []
    names: dict[str, Any] = {}  # of the tools, by the ids of their calls

    def assistants() -> Json:
        """The model's reasoning, text and calls are items of their own, and one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        kind, call_id = item.get("type") or "message", str(item.get("call_id"))
        if kind == "message" and item.get("role") == "assistant":
            assistants()["content"] += _text(item.get("content"), index)
        elif kind == "message":
            role = "system" if item.get("role") == "developer" else item.get("role")
            messages.append({"role": role, "content": _text(item.get("content"), index)})
        elif kind == "reasoning":
            if thoughts := _text(item.get("content") or item.get("summary") or "", index):
                assistants()["reasoning_content"] = thoughts
        elif kind == "function_call":
            names[call_id] = item.get("name")
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": call_id, "type": "function", "function": function}
            assistants().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"role": "tool", "tool_call_id": call_id, "name": names.get(call_id)}
            messages.append(result | {"content": _text(item.get("output"), index)})
        else:
            raise AneLlamaError(
                f"item {index} has the type {reprlib.repr(kind)}. This server takes messages, "
                "reasoning, and function calls and their outputs."
            )
    return messages


def _text(content: Any, index: int) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise AneLlamaError(f"item {index} needs a text. The model reads no images, sound or files.")


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
    return is_text and isinstance(part.get("text"), str)


def _with_one_system_prompt(messages: list[Json]) -> list[Json]:
    """Instructions may come beside a system message, and many templates take only one."""
    texts = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return system + messages[len(texts) :]
