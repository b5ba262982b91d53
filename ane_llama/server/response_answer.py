"""The model's result as a response of /v1/responses, whole or as events."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from ane_llama.server.answers import Answer, calls_of
from ane_llama.server.jobs import Outcome, Piece
from ane_llama.server.protocol import Json
from ane_llama.server.responses import ResponseBody

# Of the request, what a response repeats.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"}
_ECHOED |= {"temperature", "text", "tool_choice", "tools", "top_p", "parallel_tool_calls"}
_DEFAULTS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


class ResponseAnswer(Answer):
    """`keep` is given the finished response's id and output."""

    def __init__(
        self, body: ResponseBody, model_name: str, keep: Callable[[str, list[Json]], None]
    ):
        self._body = body
        self._keep = keep
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_DEFAULTS,
            **body.model_dump(include=_ECHOED, exclude_none=True, by_alias=True),
        }

    def whole(self, pieces: list[Piece], outcome: Outcome) -> Json:
        for _ in itertools.chain(*map(self.piece, pieces), self.closing(outcome)):
            pass
        return self._response

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def piece(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            yield from self._add_text("reasoning", piece.reasoning)
        if piece.text or (piece.logprobs and self._open_type == "message"):
            yield from self._add_text("message", piece.text, logprobs=piece.logprobs)

    def closing(self, outcome: Outcome) -> Iterator[str]:
        result, response = outcome.result, self._response
        calls = calls_of(result, self._body)
        if not calls and not result.text and result.is_complete():
            yield from self._open_text("message")
        response["status"] = "completed" if result.is_complete() else "incomplete"
        yield from self._close_text("completed" if calls else response["status"])
        for call in calls:
            yield from self._add_call(call)
        if not result.is_complete():
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = _usage(outcome)
        self._keep(response["id"], self._output)
        yield self._event(response["status"], response=response)

    def failure(self, error: Json) -> Iterator[str]:
        described = {"code": "server_error", "message": error["message"]}
        yield self._event(
            "failed", response=self._response | {"status": "failed", "error": described}
        )

    @property
    def _open_type(self) -> str | None:
        is_open = self._output and self._output[-1]["status"] == "in_progress"
        return self._output[-1]["type"] if is_open else None

    def _open_text(self, kind: str) -> Iterator[str]:
        yield from self._close_text("completed")
        part: Json
        if kind == "message":
            item: Json = {"id": _new_id("msg"), "role": "assistant"}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"id": _new_id("rs"), "summary": []}
            part = {"type": "reasoning_text", "text": ""}
        yield self._add_item(item | {"type": kind, "content": []})
        self._output[-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _add_text(self, kind: str, text: str, **more: list[Json]) -> Iterator[str]:
        if self._open_type != kind:
            yield from self._open_text(kind)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        for name, values in more.items():
            part[name] += values
        yield self._part_event(f"{part['type']}.delta", delta=text, **more)

    def _close_text(self, status: str) -> Iterator[str]:
        if self._open_type:
            (part,) = self._output[-1]["content"]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._part_event(f"{part['type']}.done", **fields)
            yield self._part_event("content_part.done", part=part)
            yield self._close_item(status)

    def _add_call(self, call: Json) -> Iterator[str]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name}
        yield self._add_item(item | {"arguments": ""})
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._close_item("completed")

    def _add_item(self, item: Json) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._item_event("output_item.added", item=self._output[-1])

    def _close_item(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _part_event(self, event: str, **fields: Any) -> str:
        return self._item_event(event, content_index=0, **fields)

    def _item_event(self, event: str, **fields: Any) -> str:
        if "item" not in fields:
            fields["item_id"] = self._output[-1]["id"]
        return self._event(event, output_index=len(self._output) - 1, **fields)

    def _event(self, event: str, **fields: Any) -> str:
        data = {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(outcome: Outcome) -> Json:
    result = outcome.result
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": result.reused_tokens,
            "cache_write_tokens": prompt - result.reused_tokens,
        },
        "output_tokens": new,
        "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        "total_tokens": prompt + new,
        "evicted_tokens": result.evicted_tokens,
    }
