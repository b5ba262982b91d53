"""The model's results as OpenAI's completions, whole or in chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ane_llama.runtime.generation import Generation
from ane_llama.server.jobs import Outcome, Piece
from ane_llama.server.protocol import Chat, ChatCompletion, Completion, Json


class Answer(ABC):
    """One response: either `whole`, or the events of `opening`, each `piece` and `closing`."""

    @abstractmethod
    def whole(self, pieces: list[Piece], outcome: Outcome) -> Json: ...

    def opening(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, outcome: Outcome) -> Iterator[str]: ...

    @abstractmethod
    def failure(self, error: Json) -> Iterator[str]:
        """In place of `closing`."""


class _CompletionAnswer(Answer):
    def __init__(self, id_prefix: str, kind: str, model_name: str, wants_usage: bool):
        self._wants_usage = wants_usage
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, pieces: list[Piece], outcome: Outcome) -> Json:
        result = outcome.result
        content = self._content(result)
        if result.logprobs is not None:
            content["logprobs"] = self._logprobs([each for p in pieces for each in p.logprobs])
        return self._message(content, _finish_reason(result)) | _usage(outcome)

    def piece(self, piece: Piece) -> Iterator[str]:
        logprobs = self._logprobs(piece.logprobs) if piece.logprobs else None
        yield _event(self._message(self._delta(piece) | {"logprobs": logprobs}))

    def closing(self, outcome: Outcome) -> Iterator[str]:
        yield from map(_event, self._last_chunks(outcome.result))
        if self._wants_usage:
            yield _event(self._head | {"choices": []} | _usage(outcome))
        yield "data: [DONE]\n\n"

    def failure(self, error: Json) -> Iterator[str]:
        yield _event({"error": error})

    @abstractmethod
    def _content(self, result: Generation) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[Json]) -> Json:
        """For the tokens that follow those of the last call."""

    @abstractmethod
    def _last_chunks(self, result: Generation) -> Iterator[Json]: ...

    def _message(self, content: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "logprobs": None, "finish_reason": finish_reason, **content}
        return self._head | {"choices": [choice]}


class TextAnswer(_CompletionAnswer):
    def __init__(self, body: Completion, model_name: str):
        super().__init__("cmpl", "text_completion", model_name, body.wants_usage)
        self._offset = len(body.text)

    def _content(self, result: Generation) -> Json:
        return {"text": result.text}

    def _delta(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, tokens: list[Json]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(map(_begins_a_character, token["bytes"]))
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*token["top_logprobs"], token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _last_chunks(self, result: Generation) -> Iterator[Json]:
        yield self._message({"text": ""}, _finish_reason(result))


class ChatAnswer(_CompletionAnswer):
    def __init__(self, body: ChatCompletion, model_name: str):
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model_name, body.wants_usage)
        self._body = body

    def opening(self) -> Iterator[str]:
        yield _event(self._message({"delta": {"role": "assistant", "content": ""}}))

    def _content(self, result: Generation) -> Json:
        message: Json = {"role": "assistant", "content": result.text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": calls_of(result, self._body)}
        return {"message": message}

    def _delta(self, piece: Piece) -> Json:
        parts = {"reasoning_content": piece.reasoning, "content": piece.text}
        return {"delta": {name: text for name, text in parts.items() if text}}

    def _logprobs(self, tokens: list[Json]) -> Json:
        return {"content": tokens, "refusal": None}

    def _last_chunks(self, result: Generation) -> Iterator[Json]:
        if calls := calls_of(result, self._body):
            numbered = [call | {"index": index} for index, call in enumerate(calls)]
            yield self._message({"delta": {"tool_calls": numbered}})
        yield self._message({"delta": {}}, _finish_reason(result))


def calls_of(result: Generation, body: Chat) -> list[Json]:
    """With their arguments as text."""
    calls = result.tool_calls[:1] if body.parallel_tool_calls is False else result.tool_calls
    functions = [call["function"] for call in calls]
    as_text = [f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)} for f in functions]
    return [call | {"function": function} for call, function in zip(calls, as_text, strict=True)]


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _begins_a_character(byte: int) -> bool:
    return byte >> 6 != 0b10


def _finish_reason(result: Generation) -> str:
    if not result.is_complete():
        return "length"
    return "tool_calls" if result.tool_calls else "stop"


def _usage(outcome: Outcome) -> Json:
    result = outcome.result
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    return {
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": result.reused_tokens},
            "completion_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "evicted_tokens": result.evicted_tokens,
        }
    }
