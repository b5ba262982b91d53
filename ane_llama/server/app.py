"""The routes, and errors in OpenAI's form."""

import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ane_llama.errors import AneLlamaError, NumericalError, TooLong
from ane_llama.runtime.model import Model
from ane_llama.runtime.replying import Request
from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.runtime.tools.finding import UnreadableCall
from ane_llama.server.access import Access
from ane_llama.server.answers import Answer, ChatAnswer, TextAnswer
from ane_llama.server.jobs import Job, JobQueue, Piece
from ane_llama.server.protocol import Body, ChatCompletion, Completion, Json
from ane_llama.server.response_answer import ResponseAnswer
from ane_llama.server.responses import ResponseBody, Stored

log = logging.getLogger(__name__)

MAX_BODY = 2**20
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_FIELD_LENGTH = 100  # a field's name is the client's own text, of any length


@dataclass(frozen=True)
class _Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def error(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def _failure(error: Exception) -> _Failure:
    if isinstance(error, HTTPException):
        return _Failure(error.status_code, error.detail, _CODES.get(error.status_code))
    if isinstance(error, ValidationError):
        return _invalid_body(error)
    if isinstance(error, TooLong):
        return _Failure(400, str(error), "context_length_exceeded")
    if isinstance(error, UnreadableCall):  # the request was sound, and another try may succeed
        return _Failure(500, str(error), "unreadable_tool_call")
    is_the_clients = isinstance(error, AneLlamaError | ClientDisconnect)
    if is_the_clients and not isinstance(error, NumericalError):
        return _Failure(400, str(error))
    log.warning("a request failed. %s: %s", type(error).__name__, error)
    return _Failure(500, "The model failed. The server's log has the cause.")


def _invalid_body(error: ValidationError) -> _Failure:
    first = error.errors()[0]
    path = [str(part)[:_FIELD_LENGTH] for part in first["loc"]]
    why = "this server cannot honour it" if first["type"] == "extra_forbidden" else first["msg"]
    if not path:
        return _Failure(400, f"The body: {why}.")
    return _Failure(400, f"{'.'.join(path)}: {why}.", param=path[0])


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


async def _refuse(_: HttpRequest, error: Exception) -> Response:
    failure = _failure(error)
    return _json({"error": failure.error()}, failure.status, getattr(error, "headers", None))


async def _read(http: HttpRequest) -> bytes:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MAX_BODY:
            raise HTTPException(413, f"The request is over {MAX_BODY:,} bytes. Send a shorter one.")
    return bytes(data)


async def _events(job: Job, answer: Answer) -> AsyncIterator[str]:
    for event in answer.opening():
        yield event
    try:
        while isinstance(item := await job.next(), Piece):
            for event in answer.piece(item):
                yield event
        last_events = answer.closing(item)
    except Exception as error:
        last_events = answer.failure(_failure(error).error())
    for event in last_events:
        yield event


def create_app(
    model: Model, name: str, access: Access, queue_size: int, options: DecodingOptions
) -> Starlette:
    """`options` are those of every generation, which a request's own are added to."""
    queue = JobQueue(model, queue_size)
    stored = Stored()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ane-llama"}

    async def list_models(_: HttpRequest) -> Response:
        return _json({"object": "list", "data": [card]})

    async def describe_model(http: HttpRequest) -> Response:
        if http.path_params["name"] != name:
            raise HTTPException(404, f"There is no such model. This server has {name}.")
        return _json(card)

    async def reply(
        http: HttpRequest,
        body: Body,
        request: Callable[[Model, DecodingOptions], Request],
        answer: Answer,
    ) -> Response:
        job = await queue.submit(lambda: request(model, options), http)
        if body.stream:
            return StreamingResponse(_events(job, answer), media_type="text/event-stream")
        pieces = []
        while isinstance(item := await job.next(), Piece):
            pieces.append(item)
        return _json(answer.whole(pieces, item))

    async def complete(http: HttpRequest) -> Response:
        body = Completion.model_validate_json(await _read(http))
        return await reply(http, body, body.request, TextAnswer(body, name))

    async def chat(http: HttpRequest) -> Response:
        body = ChatCompletion.model_validate_json(await _read(http))
        return await reply(http, body, body.request, ChatAnswer(body, name))

    async def respond(http: HttpRequest) -> Response:
        body = ResponseBody.model_validate_json(await _read(http))
        items = body.items(stored)

        def keep(response_id: str, output: list[Json]) -> None:
            if body.store is not False:
                stored.put(response_id, items + output)

        answer = ResponseAnswer(body, name, keep)
        return await reply(http, body, partial(body.request, items), answer)

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", describe_model),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
    ]
    # Starlette raises an error again after its handler, unless the error's own class is listed.
    handled = (HTTPException, ValidationError, AneLlamaError, ClientDisconnect, Exception)
    return Starlette(
        routes=routes,
        middleware=access.middleware(_refuse),
        exception_handlers=dict.fromkeys(handled, _refuse),
    )
