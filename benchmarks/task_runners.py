"""Runners of a whole task: our C++ library, and llama.cpp's server."""

import math
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import torch
from harness import ROOT
from llama_cpp_files import checkout
from task_prompts import ANSWER_TOKENS, Turns

from ane_llama.model.interface import HEAD
from ane_llama.pte.container import read_contents
from ane_llama.runtime.engines import open_engine
from ane_llama.tokenizers import Tokenizer, unpack_tokenizer

sys.path.insert(0, str(ROOT / "tests"))
from native.probe import BUILD, NativeModel, Probe

FP16_BYTES = 2
Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Reply:
    text: str
    prompt: list[int]
    ids: list[int]
    tokens: int  # a stop token counts, since it took a row
    reused: int = 0
    prefill_calls: int = 0
    decode_calls: int = 0
    bytes_read: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def share_for(self, tokens: int) -> float:
        """Peers write other texts, so their decoding is scaled to the length of ours."""
        return (tokens - 1) / max(self.tokens - 1, 1)


class Runner(ABC):
    """It decodes greedily, with no penalty."""

    @abstractmethod
    def reply(self, messages: Messages) -> Reply:
        """A first turn starts from an empty cache, and a later one reuses it."""

    def last_reply(self, turns: Turns) -> Reply:
        messages = []
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            reply = self.reply(messages)
            messages.append({"role": "assistant", "content": reply.text})
        return reply


class Ours(Runner):
    def __init__(self, path: Path, draft_model: Path | None = None):
        (library,) = (file for file in BUILD.glob("libane_llama.*") if file.suffix != ".a")
        self._model = NativeModel(Probe(library), path, draft_model=draft_model)

    def reply(self, messages: Messages) -> Reply:
        if len(messages) == 1:
            self._model.call("reset")
        options = {"temperature": 0, "repetition_penalty": 1, "n_steps": ANSWER_TOKENS}
        last = self._model.generate(messages, **options)
        return Reply(
            last.text,
            last.prompt_token_ids,
            last.token_ids,
            len(last.token_ids) + (last.stop_reason == "stop_token"),
            last.reused_tokens,
            last.prefill_calls,
            last.decode_calls,
            last.bytes_read,
            last.prefill_seconds,
            last.decode_seconds,
        )


class CoreMlMeter:
    """Runs an XNNPACK file, and counts what a Core ML file of the same shapes would read."""

    def __init__(self, path: Path):
        self.signature, self.bytes_read = read_contents(path).signature, 0
        self._engine = open_engine(path, self.signature)
        states = (spec for spec in self.signature.interface.step.inputs if spec.role == "state")
        cache = FP16_BYTES * sum(math.prod(spec.shape) for spec in states)
        self.body_bytes = self.signature.weight_bytes.body + cache
        self.head_bytes = self.signature.weight_bytes.head

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        self.bytes_read += self.head_bytes if method == HEAD else self.body_bytes
        return self._engine.run(method, inputs)


class OursInCoreMlBytes(Ours):
    def __init__(self, meter: CoreMlMeter, path: Path, draft_model: Path | None = None):
        small = CoreMlMeter(draft_model) if draft_model else None
        self._meters = [meter, small] if small else [meter]
        self._model = NativeModel(Probe(), path, meter, draft_model, small)

    def reply(self, messages: Messages) -> Reply:
        for meter in self._meters:
            meter.bytes_read = 0
        reply = super().reply(messages)
        return replace(reply, bytes_read=sum(meter.bytes_read for meter in self._meters))


class LlamaCpp(Runner):
    """It is given our prompt's ids. The times are its own, without HTTP."""

    def __init__(self, client: httpx.Client, tokenizer: Tokenizer):
        self._client, self._tokenizer = client, tokenizer

    def reply(self, messages: Messages) -> Reply:
        prompt, _ = self._tokenizer.chat_template.encode(messages)
        request = {
            "prompt": prompt,
            "n_predict": ANSWER_TOKENS,
            "temperature": 0,
            "samplers": ["top_k"],  # its quickest way to the best token
            "top_k": 1,
            "cache_prompt": len(messages) > 1,
            "return_tokens": True,
        }
        found = self._client.post("/completion", json=request).raise_for_status().json()
        timings = found["timings"]
        return Reply(
            found["content"],
            prompt,
            found["tokens"],
            timings["predicted_n"],
            prefill_seconds=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
        )


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


@contextmanager
def llama_cpp(gguf: Path, flags: str, our_file: Path) -> Iterator[LlamaCpp]:
    """With our file's context length."""
    contents, port = read_contents(our_file), _free_port()
    command = [checkout() / "build/bin/llama-server", "-m", gguf, "--port", port, "-np", 1]
    command += ["-c", contents.signature.max_seq_length, "-t", torch.get_num_threads()]
    command += ["--cache-ram", 0, *flags.split()]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with subprocess.Popen(list(map(str, command)), **quiet) as server, client:
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    sys.exit(f"failed: {command}")
                time.sleep(0.1)
            yield LlamaCpp(client, unpack_tokenizer(contents.tokenizer))
        finally:
            server.terminate()
