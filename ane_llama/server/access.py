"""Who may use the server. Any web page that the user has open can send it requests."""

import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ane_llama.errors import AneLlamaError

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_ANY = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}

Refuse = Callable[[Request, Exception], Awaitable[Response]]


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # of the web pages that may call
    # A page can have its own name resolve to this machine. Its requests then carry that name.
    hosts: tuple[str, ...] | None = LOOPBACK_NAMES  # None is any

    def middleware(self, refuse: Refuse) -> list[Middleware]:
        """It stands before every route."""
        guard = Middleware(_guarded, self, refuse)
        if not self.origins:
            return [guard]
        cors = Middleware(
            CORSMiddleware,
            allow_origins=self.origins,
            allow_methods=("GET", "POST"),
            allow_headers=(_ANY,),
            allow_private_network=True,
        )
        return [cors, guard]

    def check(self, request: Request) -> None:
        if self.hosts is not None and not _is_addressed_to(request, self.hosts):
            raise HTTPException(
                403,
                "The Host header does not name this machine's loopback. Call the server as "
                "127.0.0.1 or localhost, or have your proxy rewrite Host.",
            )
        # CORS only keeps a page from reading the answer. A form's POST would still be run.
        origin = request.headers.get("origin")
        if origin is not None and origin not in self.origins and _ANY not in self.origins:
            raise HTTPException(
                403, "Pages of this Origin may not use the server. Name it with `allow_origin`."
            )
        if self.api_key and not _has_key(request, self.api_key):
            raise HTTPException(
                401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"}
            )


def _guarded(app: ASGIApp, access: Access, refuse: Refuse) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http":  # no route takes a WebSocket
            try:
                access.check(Request(scope))
            except HTTPException as error:
                answer = await refuse(Request(scope), error)
        await answer(scope, receive, send)

    return guarded


def _is_addressed_to(request: Request, hosts: tuple[str, ...]) -> bool:
    try:
        name = urlsplit("//" + request.headers.get("host", "")).hostname or ""
    except ValueError:
        return False
    return name in hosts or name.endswith(".localhost")


def _has_key(request: Request, key: str) -> bool:
    header = request.headers.get("authorization", "").encode("latin-1")
    scheme, _, token = header.partition(b" ")
    return scheme.lower() == b"bearer" and secrets.compare_digest(token, os.fsencode(key))


def checked_origin(text: str) -> str:
    """As a browser spells it: in lower case, with no default port and no final slash."""
    if text == _ANY:
        return text
    problem = AneLlamaError(
        "`allow_origin` must be a scheme and a host with no path, like http://localhost:3000, "
        f"or * for any, not {text!r}."
    )
    try:
        url = urlsplit(text.lower())
        port = url.port
    except ValueError as error:
        raise problem from error
    has_more = url.path.strip("/") or url.query or url.fragment or url.username
    if not url.scheme or not url.hostname or _ANY in url.netloc or has_more:
        raise problem
    if port is not None and port == _DEFAULT_PORTS.get(url.scheme):
        return f"{url.scheme}://{url.netloc.rpartition(':')[0]}"
    return f"{url.scheme}://{url.netloc}"
