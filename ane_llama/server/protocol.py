"""OpenAI's requests as the model's options, and the model's results as OpenAI's responses."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.chat import checked_tools
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import Model, Request

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Zero = Annotated[float, Field(ge=0, le=0)]
_NoEntries = Annotated[dict[str, Any], Field(max_length=0)]


class _Strict(BaseModel):
    """A field that is not listed, or has a value that is not, is one that we cannot honour."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Schema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    definition: dict[str, Any] = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise AneLlamaError(
                'response_format has a "json_schema" exactly when that is its "type".'
            )
        return (
            self.json_schema.definition
            if self.json_schema
            else {"type": "object"}
            if self.type != "text"
            else None
        )


class _Body(_Strict):
    model: str | None = None  # there is only one, under any name
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    response_format: _Format | None = None
    user: str | None = None
    n: Literal[1] | None = None
    frequency_penalty: _Zero | None = None
    presence_penalty: _Zero | None = None
    logit_bias: _NoEntries | None = None

    def _options(self) -> dict[str, Any]:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop")
        schema = self.response_format.as_schema() if self.response_format else None
        return {name: getattr(self, name) for name in names} | {"json_schema": schema}


class Completion(_Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: None = None
    suffix: Literal[""] | None = None

    def request(self, model: Model, settings: Mapping[str, Any]) -> Request:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt[0]
        return model.prompt_request(
            prompt, n_steps=self.max_tokens or 16, **self._options(), **settings
        )


class _Named(_Strict):
    name: str


class _ToolChoice(_Strict):
    type: Literal["function"]
    function: _Named


class ChatCompletion(_Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    store: Literal[False] | None = None
    logprobs: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    def request(self, model: Model, settings: Mapping[str, Any]) -> Request:
        options, tools = (
            self._options(),
            None if self.tool_choice == "none" else checked_tools(self.tools)[0],
        )
        functions = [tool.get("function", tool) for tool in tools or ()]
        if functions and options["json_schema"] is not None:
            raise AneLlamaError(
                'a response_format leaves no way to call a tool. Leave out one, or set tool_choice to "none".'
            )
        if self.tool_choice not in (None, "auto", "none"):
            options["json_schema"] = _call_schema(functions, self.tool_choice)
        elif any(function.get("strict") for function in functions):
            raise AneLlamaError(
                'a tool can be "strict" only when tool_choice is "required" or names a function.'
            )
        return model.chat_request(
            [
                message | {"role": "system"} if message.get("role") == "developer" else message
                for message in self.messages
            ],
            tools=tools,
            chat_template_kwargs=self.chat_template_kwargs,
            n_steps=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            **options,
            **settings,
        )


def _relocated(schema: Any, root: str) -> Any:
    """A schema's references to its own parts, once it lies inside another."""
    if isinstance(schema, list):
        return [_relocated(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = isinstance(schema.get("$ref"), str) and schema["$ref"].startswith("#")
    return {
        key: root + item[1:] if own and key == "$ref" else _relocated(item, root)
        for key, item in schema.items()
    }


def _call_schema(functions: list[dict[str, Any]], choice: Any) -> dict[str, Any]:
    chosen = [
        function
        for function in functions
        if choice == "required" or function["name"] == choice.function.name
    ]
    if not chosen:
        raise AneLlamaError("tool_choice asks for a function that is not among the tools.")
    calls = []
    for index, function in enumerate(chosen):
        parameters = function.get("parameters") or {"properties": {}}
        if not isinstance(parameters, dict):
            raise AneLlamaError(f"the parameters of {function['name']} must be a JSON schema.")
        closed = {"type": "object"} | (
            {"additionalProperties": False} if "properties" in parameters else {}
        )
        arguments = _relocated(closed | parameters, f"#/anyOf/{index}/properties/arguments")
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls}


class Answer:
    """The parts of one response."""

    def __init__(self, body: Completion | ChatCompletion, model: str):
        self._body, self._chat = body, isinstance(body, ChatCompletion)
        self._head = {
            "id": f"{'chat' * self._chat}cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def _message(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = (
            "chat.completion" + ".chunk" * bool(self._body.stream)
            if self._chat
            else "text_completion"
        )
        plain = {"index": 0, "logprobs": None, "finish_reason": None}
        return self._head | {"object": kind, "choices": [plain | choice for choice in choices]}

    def _calls(self, result: Generation) -> list[dict[str, Any]]:
        calls = result.tool_calls[
            : 1 if getattr(self._body, "parallel_tool_calls", None) is False else None
        ]
        return [
            c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
            for c in calls
        ]

    def opening(self) -> list[dict[str, Any]]:
        return [self._message([{"delta": {"role": "assistant", "content": ""}}])] * self._chat

    def fragment(self, text: str) -> dict[str, Any]:
        return self._message([{"delta": {"content": text}} if self._chat else {"text": text}])

    def closing(self, result: Generation) -> Iterator[dict[str, Any]]:
        if calls := self._calls(result):
            yield self._message(
                [{"delta": {"tool_calls": [call | {"index": i} for i, call in enumerate(calls)]}}]
            )
        last: dict[str, Any] = {"delta": {}} if self._chat else {"text": ""}
        yield self._message([last | _finish(result)])
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._message([]) | _usage(result)

    def whole(self, result: Generation) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": result.text}
        if calls := self._calls(result):
            message |= {"content": result.text or None, "tool_calls": calls}
        choice: dict[str, Any] = {"message": message} if self._chat else {"text": result.text}
        return self._message([choice | _finish(result)]) | _usage(result)


def _finish(result: Generation) -> dict[str, Any]:
    stopped = result.stop_reason in ("stop_token", "stop_text")
    return {
        "finish_reason": "length" if not stopped else "tool_calls" if result.tool_calls else "stop"
    }


def _usage(result: Generation) -> dict[str, Any]:
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": result.reused_tokens}}}
