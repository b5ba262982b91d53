"""ane-llama serve"""

import argparse
import ipaddress
import logging
import os
import socket
from importlib.util import find_spec
from pathlib import Path

from ane_llama.cli import generating
from ane_llama.errors import AneLlamaError
from ane_llama.options import whole

log = logging.getLogger(__name__)

_KEY_VARIABLE = "ANE_LLAMA_API_KEY"
_PORT = whole(0, 65535)
_QUEUE = whole(0, 1024)
_MOST_CONNECTIONS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: %(default)s)")
    add("--api_key", help=f"the bearer token that clients must send (default: ${_KEY_VARIABLE})")
    add(
        "--allow_origin",
        action="append",
        metavar="ORIGIN",
        help="let this site's pages call, such as http://localhost:3000; may be repeated",
    )
    add(
        "--queue",
        type=int,
        default=32,
        metavar="N",
        help="requests that may wait (default: %(default)s)",
    )


def _api_key(args: argparse.Namespace) -> str | None:
    source, key = "--api_key", args.api_key
    if key is None:
        source, key = _KEY_VARIABLE, os.environ.get(_KEY_VARIABLE)
    if key is None:
        return None
    if not key.strip():  # most likely from a variable that was never set
        raise AneLlamaError(f"{source} is empty. Give a key, or leave it out.")
    return key.strip()  # no header can carry white space at its ends


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise AneLlamaError(
            f"cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from error


def _as_in_a_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def main(args: argparse.Namespace) -> int:
    _PORT.check("port", args.port)
    _QUEUE.check("queue", args.queue)
    api_key = _api_key(args)
    if not all(map(find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise AneLlamaError(
            'serve needs its extra. In the project\'s folder, run `pip install ".[serve]"`.'
        )
    import uvicorn

    from ane_llama.runtime.sampling import DecodingOptions
    from ane_llama.server.access import LOOPBACK_NAMES, Access, checked_origin
    from ane_llama.server.app import create_app

    origins = tuple(map(checked_origin, args.allow_origin or ()))
    model = generating.open_model(args)
    model.reset()  # a file that cannot load fails here
    name = Path(args.checkpoint).name if args.checkpoint else args.model.stem
    options = DecodingOptions(
        max_seq_length=args.max_seq_length or model.signature.max_seq_length,
        speculation=not args.no_speculation,
    )
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        hosts = None  # the names by which a network knows this machine cannot be told
        if ipaddress.ip_address(address).is_loopback:
            hosts = (*LOOPBACK_NAMES, address, args.host.lower())
        elif api_key is None:
            log.warning(
                "anyone on the network can use this server. Give --api_key, or leave out --host."
            )
        app = create_app(model, name, Access(api_key, origins, hosts), args.queue, options)
        log.info("Serving %s on http://%s:%d/v1", name, _as_in_a_url(address), port)
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
            limit_concurrency=_MOST_CONNECTIONS,
        )
        uvicorn.Server(config).run([listener])
    return 0
