"""ane-llama serve"""

import argparse
import ipaddress
import logging
import socket
from importlib.util import find_spec
from pathlib import Path

from ane_llama.cli import generating
from ane_llama.errors import AneLlamaError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: %(default)s)")
    add("--api_key", help="what clients must send as their bearer token")
    add(
        "--queue",
        type=int,
        default=32,
        metavar="N",
        help="requests that may wait (default: %(default)s)",
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise AneLlamaError(
            f"cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from error


def main(args: argparse.Namespace) -> int:
    if not all(map(find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise AneLlamaError(
            'serve needs its extra. In the project\'s folder, run `pip install ".[serve]"`.'
        )
    if args.api_key == "":
        raise AneLlamaError("--api_key is empty. Give a key, or leave it out.")
    import uvicorn

    from ane_llama.server.app import create_app

    model = generating.open_model(args)
    model.session.manager.reset()  # a file that cannot load fails here
    name = args.model.stem if args.model and not args.checkpoint else Path(args.checkpoint).name
    limits = {"max_seq_length": args.max_seq_length or model.signature.max_seq_length}
    app = create_app(
        model, name, args.api_key, args.queue, limits | {"speculation": not args.no_speculation}
    )
    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if not args.api_key and not ipaddress.ip_address(host).is_loopback:
            log.warning(
                "anyone on the network can use this server. Give --api_key, or leave out --host."
            )
        log.info("Serving %s on http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
        config = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            timeout_graceful_shutdown=1,
            limit_concurrency=4096,
        )
        uvicorn.Server(config).run([listener])
    return 0
