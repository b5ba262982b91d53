"""A server on the loopback, in a thread of this process, so that a test can reach its model."""

import socket
import threading
from contextlib import contextmanager

import openai
import uvicorn

from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.server.access import Access
from ane_llama.server.app import create_app


@contextmanager
def serving(model):
    """Gives OpenAI's client, which checks each response against its own types."""
    app = create_app(model, "tiny", Access(), 4, DecodingOptions(max_seq_length=9999))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=url, api_key="none", max_retries=0, _strict_response_validation=True
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
