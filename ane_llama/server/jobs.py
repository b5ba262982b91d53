"""The queue in front of the model. One thread runs it, a request at a time."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from ane_llama.runtime.generation import Generation
from ane_llama.runtime.model import Model, Request


class Job:
    """A generation, from its place in the queue to its end, or to its client's leaving."""

    def __init__(self, model: Model, request: Request, http: HttpRequest):
        self._model = model
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[str | Generation | Exception] = asyncio.Queue()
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

    async def next(self) -> str | Generation:
        """Each fragment, and then the result."""
        item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        return item

    def _run(self) -> None:
        try:
            # A reused cache rounds differently, and one client's answer must not hang on another's.
            if not self._continues_the_last_prompt():
                self._model.reset()
            stream = self._model.run(self._request, cancelled=self._left.is_set)
            for fragment in stream:
                self._put(fragment)
            self._put(stream.result)
        except Exception as error:
            if not self._left.is_set():
                self._put(error)

    def _continues_the_last_prompt(self) -> bool:
        earlier = self._model.last.prompt_token_ids if self._model.last else []
        return self._request.ids[:-1][: len(earlier)] == earlier

    def _put(self, item: str | Generation | Exception) -> None:
        self._loop.call_soon_threadsafe(self._items.put_nowait, item)


class JobQueue:
    """`size` requests may wait behind the one that runs."""

    def __init__(self, model: Model, size: int):
        self._model = model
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
            job = Job(self._model, request, http)
        except BaseException:
            self._places.release()
            raise
        job.start(self._worker).add_done_callback(lambda _: self._places.release())
        return job
