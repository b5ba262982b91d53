"""The C++ library through ctypes, with one of Python's engines in ExecuTorch's place."""

import ctypes as c
import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import torch

from ane_llama.cli import main
from ane_llama.exporting.runner_parts import tokenizer_digest
from ane_llama.model.matrix import DTYPES
from ane_llama.pte.container import write_checksum

BUILD = Path(__file__).resolve().parents[2] / "native" / "build"
EVICTIONS = {"sinks": 0, "keydiff": 1}
POINTERS = c.POINTER(c.c_void_p)
CALL = c.CFUNCTYPE(None, c.c_char_p, c.POINTER(c.c_size_t), POINTERS, POINTERS)
CALLBACK = c.CFUNCTYPE(c.c_bool, c.POINTER(c.c_char), c.c_size_t, c.c_void_p)


class Params(c.Structure):
    _fields_ = (
        ("temperature", c.c_double),
        ("top_p", c.c_double),
        ("min_p", c.c_double),
        ("repetition_penalty", c.c_double),
        ("top_k", c.c_int32),
        ("n_steps", c.c_int32),
        ("max_seq_length", c.c_int32),
        ("n_sinks", c.c_int32),
        ("eviction", c.c_int32),
        ("seed", c.c_uint64),
        ("use_seed", c.c_bool),
        ("speculation", c.c_bool),
        ("stop", c.POINTER(c.c_char_p)),
        ("stop_count", c.c_size_t),
    )


class Result(c.Structure):
    _fields_ = (
        ("text", c.POINTER(c.c_char)),
        ("length", c.c_size_t),
        ("stop_reason", c.c_char_p),
        ("prompt", c.POINTER(c.c_int32)),
        ("prompt_count", c.c_size_t),
        ("ids", c.POINTER(c.c_int32)),
        ("count", c.c_size_t),
        ("reused", c.c_size_t),
        ("calls", c.c_size_t),
        ("prefill", c.c_double),
        ("decode", c.c_double),
    )


class Sized(c.Structure):
    def __init__(self, **fields):
        given = {key: as_c(value) for key, value in fields.items()}
        super().__init__(**{"size": c.sizeof(self)} | given)


def as_c(value):
    if isinstance(value, dict | list):
        value = json.dumps(value)
    return str(value).encode() if isinstance(value, str | Path) else value


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Request(Sized):
    _fields_ = (
        ("size", c.c_size_t),
        *fields(c.c_char_p, "prompt messages"),
        ("params", c.POINTER(Params)),
        *fields(c.c_char_p, "json_schema tools tool_choice template_variables save_prompt"),
        *fields(CALLBACK, "on_text on_reasoning"),
        ("context", c.c_void_p),
        ("describe_tools", c.c_bool),
    )


class OpenOptions(Sized):
    _fields_ = (
        ("size", c.c_size_t),
        *fields(c.c_char_p, "compute_units cache_directory"),
        *fields(c.c_void_p, "progress context"),
        ("skip_checksum", c.c_bool),
        ("draft_model", c.c_char_p),
    )


class Reply(Sized):
    _fields_ = (
        ("size", c.c_size_t),
        ("reasoning", c.c_char_p),
        ("reasoning_length", c.c_size_t),
        *fields(c.c_char_p, "tool_calls warning"),
        ("prefill_calls", c.c_size_t),
        ("bytes_read", c.c_uint64),
    )


def upgraded(path, folder):
    """A released file in the format that the C++ runner reads."""
    assert main(["upgrade", "-m", str(path), "-n", str(folder / path.name)]) == 0
    return folder / path.name


def rewritten(path, old, new, folder):
    """A copy with some bytes replaced by as many or fewer, under a checksum that fits."""
    data = re.sub(rb"file-crc32:\w{8}", b"file-crc32:--------", path.read_bytes())
    assert old in data and len(new) <= len(old)
    copy = folder / path.name
    copy.write_bytes(data.replace(old, new.ljust(len(old))))
    write_checksum(copy)
    return copy


class Refusal(Exception):
    pass


class Probe:
    def __init__(self, path=BUILD / "probe" / "libprobe.so"):
        self.library = library = c.CDLL(str(path))
        library.ane_llama_error.restype = c.c_char_p
        library.ane_llama_default_params.restype = Params
        library.ane_llama_model_params.restype = Params
        library.ane_llama_last_result.restype = Result
        library.ane_llama_cache_size.restype = c.c_size_t
        library.ane_llama_last_evicted_tokens.restype = c.c_size_t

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
        data = tokenizer_digest(tokenizer)
        return self("tokenizer", data, len(data))[0]

    def encode(self, text):
        data = text.encode()
        return self("encode", data, len(data))[0]

    def fragments(self, ids, prompt=(), stops=()):
        return self.with_reasoning(ids, prompt, stops, is_chat=False)[0]

    def with_reasoning(self, ids, prompt=(), stops=(), is_chat=True):
        lines = self("fragments", list(prompt), ids, list(stops), int(is_chat))
        *fragments, reasoning = (bytes(line).decode() for line in lines)
        return fragments, reasoning

    def decode(self, ids, prompt=()):
        return "".join(self.fragments(ids, prompt))

    def check(self, status):
        if status:
            raise Refusal(f"{status}: {self.library.ane_llama_error().decode()}")


class Loan:
    """Lends an engine to the library's next model, for as long as this object lives."""

    def __init__(self, probe, engine):
        self.engine, self._outputs, self._call = engine, {}, CALL(self._run)
        probe.library.probe_lend_engine(self._call)

    def _run(self, name, sizes, inputs, outputs):
        method, tensors, sizes = name.decode(), [], iter(sizes)
        for index, spec in enumerate(self.engine.signature.program_methods[method].inputs):
            dtype, shape = DTYPES[spec.dtype], [next(sizes) for _ in spec.shape]
            data = bytearray(c.string_at(inputs[index], math.prod(shape) * dtype.itemsize))
            tensors.append(torch.frombuffer(data, dtype=dtype).view(shape))
        self._outputs[method] = [x.contiguous() for x in self.engine.run(method, tensors)]
        for index, output in enumerate(self._outputs[method]):
            outputs[index] = output.data_ptr()


class NativeModel:
    def __init__(self, probe, path, engine=None, draft_model=None, draft_engine=None):
        self.probe, self.engine, self.handle = probe, engine, c.c_void_p()
        if draft_engine:
            self._draft_loan = Loan(probe, draft_engine)
            probe.library.probe_keep_for_draft_model()
        self._loan = engine and Loan(probe, engine)
        options = c.byref(OpenOptions(draft_model=draft_model))
        probe.check(probe.library.ane_llama_open_with(bytes(path), options, c.byref(self.handle)))

    def __del__(self):
        self.probe.library.ane_llama_close(self.handle)

    def call(self, name, *arguments):
        function = getattr(self.probe.library, f"ane_llama_{name}")
        self.probe.check(function(self.handle, *map(as_c, arguments)))

    def generate(self, prompt, goes_on=lambda text: True, stop=(), request=None, **options):
        """A prompt, or a list of messages. With `request`'s fields, through ane_llama_respond."""
        library, fragments = self.probe.library, []
        params = library.ane_llama_default_params()
        for name, value in options.items():
            setattr(params, name, value)
        params.use_seed = "seed" in options
        params.stop = (c.c_char_p * len(stop))(*map(str.encode, stop))
        params.stop_count = len(stop)

        def show(text, length, context):
            fragments.append(text[:length])
            return goes_on(text[:length])

        rest = (c.byref(params), CALLBACK(show), None)
        if request is not None:
            given = {"messages" if isinstance(prompt, list) else "prompt": prompt, **request}
            whole = Request(params=c.pointer(params), on_text=rest[1], **given)
            status = library.ane_llama_respond(self.handle, c.byref(whole))
        elif isinstance(prompt, list):
            pairs = ((message["role"].encode(), message["content"].encode()) for message in prompt)
            messages = (c.c_char_p * 2 * len(prompt))(*pairs)
            status = library.ane_llama_chat(self.handle, messages, c.c_size_t(len(prompt)), *rest)
        else:
            text = prompt.encode(errors="surrogateescape")
            status = library.ane_llama_generate(self.handle, text, *rest)
        self.probe.check(status)
        last = library.ane_llama_last_result(self.handle)
        reply = Reply()
        self.call("last_reply", c.byref(reply))
        return SimpleNamespace(
            reasoning=reply.reasoning.decode(),
            tool_calls=json.loads(reply.tool_calls),
            warning=reply.warning.decode(),
            text=last.text[: last.length].decode(),
            streamed="".join(map(bytes.decode, fragments)),  # each alone must be valid
            prompt_token_ids=last.prompt[: last.prompt_count],
            token_ids=last.ids[: last.count],
            stop_reason=last.stop_reason.decode(),
            reused_tokens=last.reused,
            evicted_tokens=library.ane_llama_last_evicted_tokens(self.handle),
            prefill_calls=reply.prefill_calls,
            decode_calls=last.calls,
            bytes_read=reply.bytes_read,
            prefill_seconds=last.prefill,
            decode_seconds=last.decode,
        )
