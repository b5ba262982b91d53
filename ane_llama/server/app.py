"""The routes, and the queue in front of the model. One thread runs it, a request at a time."""

import asyncio
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import Model, Request
from ane_llama.server.protocol import Answer, ChatCompletion, Completion

log = logging.getLogger(__name__)

MAX_BODY = 2**20


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status, and OpenAI's form of an error."""
    status, message, param, code = 400, str(error), None, None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    elif isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        why = "this server cannot honour it" if first["type"] == "extra_forbidden" else first["msg"]
        message = f"{'.'.join(map(str, first['loc']))[:200] or 'The body'}: {why}."
    elif isinstance(error, TooLong):
        code = "context_length_exceeded"
    elif not isinstance(error, AneLlamaError | ClientDisconnect) or isinstance(
        error, NumericalError
    ):
        log.warning("a request failed. %s: %s", type(error).__name__, error)
        status, message = 500, "The model failed. The server's log has the cause."
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def _refuse(_: HttpRequest, error: Exception) -> Response:
    status, body = _describe(error)
    return _json(body, status, getattr(error, "headers", None))


async def _read(http: HttpRequest) -> bytes:
    data = bytearray()
    async for chunk in http.stream():
        if len(data := data + chunk) > MAX_BODY:
            raise HTTPException(413, f"The request is over {MAX_BODY:,} bytes. Send a shorter one.")
    return bytes(data)


class _Job:
    """A generation, from its place in the queue to its end, or to its client's leaving."""

    def __init__(self, model: Model, request: Request, http: HttpRequest):
        self._model, self._request, self._loop = model, request, asyncio.get_running_loop()
        self._left = threading.Event()
        self.items: asyncio.Queue[str | Generation | Exception] = asyncio.Queue()
        self._watch = asyncio.ensure_future(
            http.receive()
        )  # after the body, only a disconnect can come

    def start(self, worker: ThreadPoolExecutor) -> asyncio.Future[None]:
        done = asyncio.wrap_future(worker.submit(self._run))

        def leave(_: object) -> None:
            self._left.set()
            self.items.put_nowait(ClientDisconnect())
            done.cancel()

        self._watch.add_done_callback(leave)
        return done

    def _run(self) -> None:
        def put(item: str | Generation | Exception) -> None:
            self._loop.call_soon_threadsafe(self.items.put_nowait, item)

        try:
            # A reused cache rounds a little differently, and one client's answer must not depend on another's.
            earlier = self._model.last.prompt_token_ids if self._model.last else []
            if self._request.ids[:-1][: len(earlier)] != earlier:
                self._model.session.manager.reset()
            for fragment in self._model.run(self._request, cancelled=self._left.is_set):
                put(fragment)
            assert self._model.last
            put(self._model.last)
        except Exception as error:
            if not self._left.is_set():
                put(error)

    async def next(self) -> str | Generation:
        if isinstance(item := await self.items.get(), Exception):
            raise item
        return item


async def _events(job: _Job, answer: Answer) -> AsyncIterator[str]:
    def event(value: Any) -> str:
        return f"data: {json.dumps(value)}\n\n"

    for chunk in answer.opening():
        yield event(chunk)
    try:
        while isinstance(item := await job.next(), str):
            yield event(answer.fragment(item))
    except Exception as error:
        yield event(_describe(error)[1])
        return
    for chunk in answer.closing(item):
        yield event(chunk)
    yield "data: [DONE]\n\n"


def create_app(
    model: Model, name: str, api_key: str | None, queue: int, settings: Mapping[str, Any]
) -> Starlette:
    """`settings` are options of every generation. `queue` requests may wait behind the one that runs."""
    # Checking has a thread of its own, so that a bad request is answered without waiting for its turn.
    worker, checker, places = (
        ThreadPoolExecutor(1),
        ThreadPoolExecutor(1),
        asyncio.Semaphore(queue + 1),
    )
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ane-llama"}

    def authorize(http: HttpRequest) -> None:
        scheme, _, token = http.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(token, os.fsencode(api_key))
        ):
            raise HTTPException(
                401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"}
            )

    async def models(http: HttpRequest) -> Response:
        authorize(http)
        if (asked := http.path_params.get("name")) not in (None, name):
            raise HTTPException(404, f"There is no such model. This server has {name}.")
        return _json(card if asked else {"object": "list", "data": [card]})

    async def complete(kind: type[Completion | ChatCompletion], http: HttpRequest) -> Response:
        authorize(http)
        body = kind.model_validate_json(await _read(http))
        if places.locked():
            raise HTTPException(
                429, f"{queue} requests are waiting already. Try again soon.", {"Retry-After": "1"}
            )
        await places.acquire()
        try:
            job = _Job(
                model,
                await asyncio.wrap_future(checker.submit(body.request, model, settings)),
                http,
            )
        except BaseException:
            places.release()
            raise
        job.start(worker).add_done_callback(lambda _: places.release())
        answer = Answer(body, name)
        if body.stream:
            return StreamingResponse(_events(job, answer), media_type="text/event-stream")
        while isinstance(item := await job.next(), str):
            pass
        return _json(answer.whole(item))

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/completions", partial(complete, Completion), methods=["POST"]),
        Route("/v1/chat/completions", partial(complete, ChatCompletion), methods=["POST"]),
    ]
    expected = (HTTPException, ValidationError, AneLlamaError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, _refuse))
