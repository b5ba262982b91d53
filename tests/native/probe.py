"""The C++ library through ctypes, with one of Python's engines in ExecuTorch's place."""

import ctypes as c
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

BUILD = Path(__file__).resolve().parents[2] / "native" / "build"
CALL = c.CFUNCTYPE(None, c.POINTER(c.c_void_p), c.POINTER(c.c_void_p))
CALLBACK = c.CFUNCTYPE(c.c_bool, c.POINTER(c.c_char), c.c_size_t, c.c_void_p)


class Params(c.Structure):
    _fields_ = (
        *((name, c.c_double) for name in ("temperature", "top_p", "min_p", "repetition_penalty")),
        *(
            (name, c.c_int32)
            for name in ("top_k", "n_steps", "max_seq_length", "n_sinks", "eviction")
        ),
        *(("seed", c.c_uint64), ("use_seed", c.c_bool), ("speculation", c.c_bool)),
        *(("stop", c.POINTER(c.c_char_p)), ("stop_count", c.c_size_t)),
    )


class Result(c.Structure):
    _fields_ = (
        *(("text", c.POINTER(c.c_char)), ("length", c.c_size_t), ("stop_reason", c.c_char_p)),
        *(("prompt", c.POINTER(c.c_int32)), ("prompt_count", c.c_size_t)),
        *(
            ("ids", c.POINTER(c.c_int32)),
            ("count", c.c_size_t),
            ("reused", c.c_size_t),
            ("calls", c.c_size_t),
        ),
        *(("prefill", c.c_double), ("decode", c.c_double)),
    )


class Refusal(Exception):
    pass


class Probe:
    def __init__(self):
        self.library = library = c.CDLL(str(BUILD / "probe" / "libprobe.so"))
        library.ane_llama_error.restype = c.c_char_p
        library.ane_llama_default_params.restype, library.ane_llama_last_result.restype = (
            Params,
            Result,
        )

    def __call__(self, name, *arguments):
        """A `probe_` function's lines of numbers. Dicts and lists go to it as JSON."""
        function = getattr(self.library, f"probe_{name}")
        function.restype = c.c_char_p
        given = (json.dumps(x).encode() if isinstance(x, dict | list) else x for x in arguments)
        text = function(*(c.c_size_t(x) if isinstance(x, int) else x for x in given)).decode()
        if text.startswith("!"):
            raise Refusal(text)
        return [list(map(int, line.split())) for line in text.splitlines()]

    def use(self, tokenizer):
        """Returns its stop ids."""
        return self("tokenizer", data := tokenizer.pack(), len(data))[0]

    def encode(self, text):
        return self("encode", data := text.encode(), len(data))[0]

    def decode(self, ids, prompt=()):
        return bytes(self("decode", [*prompt, *ids], len(prompt))[0]).decode()

    def check(self, status):
        if status:
            raise Refusal(f"{status}: {self.library.ane_llama_error().decode()}")


class NativeModel:
    def __init__(self, probe, path, engine=None):
        self.probe, self.engine, self.handle, self._call = (
            probe,
            engine,
            c.c_void_p(),
            CALL(self._run),
        )
        probe.library.probe_lend_engine(self._call)
        probe.check(probe.library.ane_llama_open(bytes(path), c.byref(self.handle)))

    def __del__(self):
        self.probe.library.ane_llama_close(self.handle)

    def _run(self, inputs, outputs):
        signature, self.inputs = self.engine.signature, []
        for pointer, (name, shape) in zip(inputs, signature.inputs().items(), strict=False):
            dtype = np.dtype(
                "int32" if name == "tokens" else signature.dtype.replace("fp", "float")
            )
            data = bytearray(c.string_at(pointer, np.prod(shape).item() * dtype.itemsize))
            self.inputs.append(torch.from_numpy(np.frombuffer(data, dtype).reshape(shape)))
        self._outputs = [output.contiguous() for output in self.engine(self.inputs)]
        for index, output in enumerate(self._outputs):
            outputs[index] = output.data_ptr()

    def generate(self, prompt, goes_on=lambda text: True, stop=(), **options):
        """A prompt, or a list of messages."""
        library, fragments = self.probe.library, []
        params = library.ane_llama_default_params()
        stops = (c.c_char_p * len(stop))(*map(str.encode, stop))
        for name, value in (
            options | {"use_seed": "seed" in options, "stop": stops, "stop_count": len(stop)}
        ).items():
            setattr(params, name, value)
        rest = (
            c.byref(params),
            CALLBACK(lambda text, n, _: fragments.append(text[:n]) or goes_on(text[:n])),
            None,
        )
        if isinstance(prompt, list):
            texts = (c.c_char_p * 2 * len(prompt))(
                *((m["role"].encode(), m["content"].encode()) for m in prompt)
            )
            self.probe.check(
                library.ane_llama_chat(self.handle, texts, c.c_size_t(len(prompt)), *rest)
            )
        else:
            self.probe.check(
                library.ane_llama_generate(
                    self.handle, prompt.encode(errors="surrogateescape"), *rest
                )
            )
        last = library.ane_llama_last_result(self.handle)
        return SimpleNamespace(
            text=last.text[: last.length].decode(),
            streamed="".join(map(bytes.decode, fragments)),  # each alone must be valid
            prompt_token_ids=last.prompt[: last.prompt_count],
            token_ids=last.ids[: last.count],
            stop_reason=last.stop_reason.decode(),
            reused_tokens=last.reused,
            decode_calls=last.calls,
        )
