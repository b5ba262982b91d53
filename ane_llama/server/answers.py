"""The model's results as OpenAI's responses, whole or in chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from ane_llama.runtime.generation import Generation
from ane_llama.server.protocol import ChatCompletion, Completion

Json = dict[str, Any]


class Answer(ABC):
    """One response: either `whole`, or `opening`, each `fragment` and `closing`."""

    def __init__(self, id_prefix: str, kind: str, model_name: str, wants_usage: bool):
        self._wants_usage = wants_usage
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, result: Generation) -> Json:
        return self._message(self._content(result), _finish_reason(result)) | _usage(result)

    def opening(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def fragment(self, text: str) -> Json: ...

    def closing(self, result: Generation) -> Iterator[Json]:
        yield from self._last_chunks(result)
        if self._wants_usage:
            yield self._head | {"choices": []} | _usage(result)

    @abstractmethod
    def _content(self, result: Generation) -> Json: ...

    @abstractmethod
    def _last_chunks(self, result: Generation) -> Iterator[Json]: ...

    def _message(self, content: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "logprobs": None, "finish_reason": finish_reason, **content}
        return self._head | {"choices": [choice]}


class TextAnswer(Answer):
    def __init__(self, body: Completion, model_name: str):
        super().__init__("cmpl", "text_completion", model_name, body.wants_usage)

    def fragment(self, text: str) -> Json:
        return self._message({"text": text})

    def _content(self, result: Generation) -> Json:
        return {"text": result.text}

    def _last_chunks(self, result: Generation) -> Iterator[Json]:
        yield self._message({"text": ""}, _finish_reason(result))


class ChatAnswer(Answer):
    def __init__(self, body: ChatCompletion, model_name: str):
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model_name, body.wants_usage)
        self._most_calls = 1 if body.parallel_tool_calls is False else None

    def opening(self) -> Iterator[Json]:
        yield self._message({"delta": {"role": "assistant", "content": ""}})

    def fragment(self, text: str) -> Json:
        return self._message({"delta": {"content": text}})

    def _content(self, result: Generation) -> Json:
        message: Json = {"role": "assistant", "content": result.text}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": self._calls(result)}
        return {"message": message}

    def _last_chunks(self, result: Generation) -> Iterator[Json]:
        if result.tool_calls:
            calls = [call | {"index": index} for index, call in enumerate(self._calls(result))]
            yield self._message({"delta": {"tool_calls": calls}})
        yield self._message({"delta": {}}, _finish_reason(result))

    def _calls(self, result: Generation) -> list[Json]:
        return [_with_arguments_as_text(call) for call in result.tool_calls[: self._most_calls]]


def answer_to(body: Completion | ChatCompletion, model_name: str) -> Answer:
    if isinstance(body, ChatCompletion):
        return ChatAnswer(body, model_name)
    return TextAnswer(body, model_name)


def _with_arguments_as_text(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}


def _finish_reason(result: Generation) -> str:
    if not result.is_complete():
        return "length"
    return "tool_calls" if result.tool_calls else "stop"


def _usage(result: Generation) -> Json:
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": result.reused_tokens},
            "evicted_tokens": result.evicted_tokens,
        }
    }
