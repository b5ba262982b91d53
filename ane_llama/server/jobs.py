"""The queue in front of the model. One thread runs it, a request at a time."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import Model
from ane_llama.runtime.replying import Hooks, Request
from ane_llama.runtime.stream import Stream
from ane_llama.server.shelf import Shelf


class Piece(NamedTuple):
    """What is new of a reply."""

    reasoning: str
    text: str
    logprobs: list[dict[str, Any]]  # of the tokens after the reasoning


class Outcome(NamedTuple):
    result: Generation
    reasoning_tokens: int


def _pieces(stream: Stream) -> Iterator[Piece]:
    given = 0

    def new_logprobs() -> list[dict[str, Any]]:
        nonlocal given
        start, given = max(given, stream.reasoning_tokens), len(stream.result.token_ids)
        return (stream.result.logprobs or [])[start:]

    for reasoning, text in stream.fragments:
        yield Piece(reasoning, text, new_logprobs() if text else [])
    if rest := new_logprobs():
        yield Piece("", "", rest)


class Job:
    """A generation, from its place in the queue to its end, or to its client's leaving."""

    def __init__(self, model: Model, shelf: Shelf, request: Request, http: HttpRequest):
        self._model = model
        self._shelf = shelf
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[Piece | Outcome | Exception] = asyncio.Queue()
        self._left = threading.Event()
        # After the body, only a disconnect can come.
        self._disconnect = asyncio.ensure_future(http.receive())

    def start(self, worker: ThreadPoolExecutor) -> asyncio.Future[None]:
        done = asyncio.wrap_future(worker.submit(self._run))

        def leave(_: object) -> None:
            self._left.set()
            self._items.put_nowait(ClientDisconnect())
            done.cancel()

        self._disconnect.add_done_callback(leave)
        return done

    async def next(self) -> Piece | Outcome:
        """Each piece, and then the outcome."""
        item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        return item

    def _run(self) -> None:
        try:
            self._shelf.bring(self._model.session.manager, self._request.ids)
            # Not even the rounding of one client's answer may hang on another's request.
            hooks = Hooks(cancelled=self._left.is_set, whole_steps=True)
            stream = self._model.run(self._request, hooks)
            for piece in _pieces(stream):
                self._put(piece)
            self._put(Outcome(stream.result, stream.reasoning_tokens))
        except Exception as error:
            if not self._left.is_set():
                self._put(error)

    def _put(self, item: Piece | Outcome | Exception) -> None:
        self._loop.call_soon_threadsafe(self._items.put_nowait, item)


class JobQueue:
    """`size` requests may wait behind the one that runs."""

    def __init__(self, model: Model, size: int):
        self._model = model
        self._shelf = Shelf()
        model.session.manager.expect_other_questions()
        self._size = size
        self._places = asyncio.Semaphore(size + 1)
        self._worker = ThreadPoolExecutor(1)
        self._checker = ThreadPoolExecutor(1)  # a bad request is answered without waiting its turn

    async def submit(self, make_request: Callable[[], Request], http: HttpRequest) -> Job:
        if self._places.locked():
            message = f"{self._size} requests are waiting already. Try again soon."
            raise HTTPException(429, message, {"Retry-After": "1"})
        await self._places.acquire()
        try:
            request = await asyncio.wrap_future(self._checker.submit(make_request))
            job = Job(self._model, self._shelf, request, http)
        except BaseException:
            self._places.release()
            raise
        job.start(self._worker).add_done_callback(lambda _: self._places.release())
        return job
