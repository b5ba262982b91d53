"""OpenAI's own client against `ane-llama serve`."""

import http.client
import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import jsonschema
import openai
import pytest
import transformers
from conftest import COMMAND
from tiny_models import save_tokenizer

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.tokenizers.text import PASSAGE

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
)
PAGE = "http://localhost:3000"
CACHE_SIZE = 200
HI = {"model": "any", "messages": [{"role": "user", "content": "hi"}]}
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"$defs": {"city": {"enum": ["Oslo", "Bern"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]
ENDLESS = {"type": "array", "items": {"type": "integer"}, "minItems": 900}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    tokenizer = save_tokenizer(tmp_path_factory.mktemp("tools"), chat_template=TEMPLATE).parent
    flags = f"--use_eager --seq_length 8 --cache_size {CACHE_SIZE} --max_seq_length 100000"
    flags += f" --port 0 --queue 20 --allow_origin {PAGE}/ --allow_origin HTTPS://App.Test:443"
    command = [*COMMAND, "serve", "-c", tiny.folder, "-t", tokenizer, *flags.split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ANE_LLAMA_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url, port = re.fullmatch(
                r"Serving \S+ on (http://127.0.0.1:(\d+)/v1)\n", process.stderr.readline()
            ).groups()
            client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0, timeout=120)
            checkpoint = open_checkpoint(tiny.folder, tokenizer=tokenizer)
            model = from_checkpoint(checkpoint).resized(8, CACHE_SIZE)
            yield SimpleNamespace(client=client, port=int(port), model=model, tokenizer=tokenizer)
        finally:
            process.terminate()
        assert process.stderr.read() == ""


def send(server, body, path="/v1/chat/completions", method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request(method, path, data, {"Authorization": "Bearer sesame", **headers})
    return connection


def endless(stream):
    return HI | {
        "stream": stream,
        "max_tokens": 90000,
        "response_format": {"type": "json_schema", "json_schema": {"schema": ENDLESS}},
    }


def test_plain_and_streamed_equal_python(server):
    client, options = server.client, {"seed": 1, "max_tokens": 12, "extra_body": {"min_p": 0.1}}
    expected = server.model.chat(HI["messages"], seed=1, n_steps=12, min_p=0.1)
    whole = client.chat.completions.create(**HI, **options)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected, "length")
    assert whole.usage.prompt_tokens == len(server.model.last.prompt_token_ids)
    assert whole.usage.completion_tokens == 12

    *chunks, last = client.chat.completions.create(
        **HI, **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.total_tokens == whole.usage.total_tokens

    following = [*HI["messages"], {"role": "assistant", "content": "so"}, *HI["messages"]]
    usage = client.chat.completions.create(model="x", messages=following, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens // 8 * 8
    assert client.models.retrieve(whole.model).id == client.models.list().data[0].id


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(server):
    text = server.model.generate("the", temperature=0, n_steps=16)
    ask = {"model": "x", "prompt": "the", "temperature": 0}
    chunks = server.client.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    (choice,) = server.client.completions.create(**ask, stop=[text[5:8]]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[5:8])], "stop")


def test_a_schema(server):
    answer = server.client.chat.completions.create(
        **HI, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    )
    jsonschema.validate(json.loads(answer.choices[0].message.content), CITY)
    assert answer.choices[0].finish_reason == "stop"


def test_a_tool_call_and_its_result(server):
    ask = HI | {
        "tools": TOOLS,
        "seed": 0,
        "tool_choice": {"type": "function", "function": {"name": "time"}},
    }
    (choice,) = server.client.chat.completions.create(**ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "time"
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, CITY)
    (streamed,) = [
        c
        for chunk in server.client.chat.completions.create(**ask, stream=True)
        for c in chunk.choices[0].delta.tool_calls or ()
    ]
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    answer = server.client.chat.completions.create(
        model="x",
        messages=[*HI["messages"], choice.message, result],
        tools=TOOLS,
        seed=0,
        max_tokens=6,
    )
    called = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "time", "arguments": arguments}}],
    }
    messages = [*HI["messages"], called, result]
    assert answer.choices[0].message.content == server.model.chat(
        messages, tools=TOOLS, seed=0, n_steps=6
    )
    theirs = transformers.AutoTokenizer.from_pretrained(server.tokenizer)
    assert server.model.last.prompt_token_ids == theirs.apply_chat_template(
        messages, TOOLS, return_dict=False
    )


BAD = [
    (b"{", 400, "JSON"),
    (b"[" * 5000, 400, "JSON"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "JSON"),
    (b" " * (2**20 + 1), 413, "bytes"),
    *(
        (HI | {key: value}, 400, key)
        for key, value in (("n", 2), ("top_logprobs", 2), ("presence_penalty", 2.5), ("top_p", 0))
    ),
    (HI | {"chat_template": "{{ 1 }}"}, 400, "chat_template: this server cannot honour it"),
    (HI | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "images"),
    (
        HI | {"messages": [{"role": "user", "content": "#" * 100000}]},
        400,
        "max_seq_length is 100000",
    ),
    (
        HI
        | {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}},
            "stream": True,
        },
        400,
        "enforced",
    ),
    (HI | {"tool_choice": "required"}, 400, "not among the tools"),
    (HI | {"messages": [{"role": "user", "content": "#" * 300}]}, 400, "last turn has 30"),
]


def assert_error(connection, status, words):
    with closing(connection):
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert (response.status, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def test_errors_have_openais_shape(server):
    for body, status, words in BAD:
        assert_error(send(server, body), status, words)
    assert_error(send(server, HI, "/v1/embeddings"), 404, "Not Found")
    for path in ("/v1/responses", "/v1/embeddings"):
        assert_error(send(server, {"input": "hi"}, path, Authorization=""), 401, "API key")
        assert_error(send(server, {"input": "hi"}, path, Host="other.test"), 403, "Host")
        assert_error(send(server, {"input": "hi"}, path, Origin="null"), 403, "Origin")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def answered(server, method="POST", **headers):
    """The status, and the origin that may read the answer."""
    with closing(send(server, HI | {"max_tokens": 1}, method=method, **headers)) as connection:
        response = connection.getresponse()
        response.read()
    return response.status, response.headers["Access-Control-Allow-Origin"]


def test_only_this_machines_names_are_answered(server):
    for name in ("LocalHost", "app.localhost", "127.0.0.1", "[::1]"):
        assert answered(server, Host=f"{name}:{server.port}") == (200, None)
    for name in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "a_b.test", "[", ""):
        assert_error(send(server, HI, Host=f"{name}:{server.port}"), 403, "rewrite Host")


def test_only_the_allowed_pages_are_answered(server):
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
        "Authorization": "",
    }
    for origin in (PAGE, "https://app.test"):
        assert answered(server, Origin=origin) == (200, origin)
        assert answered(server, "OPTIONS", Origin=origin, **preflight) == (200, origin)
    assert answered(server, Origin=PAGE, Authorization="") == (401, PAGE)
    for origin in ("https://other.test", "http://localhost:3001", "null"):
        assert_error(send(server, HI, Origin=origin), 403, "allow_origin")
        assert answered(server, "OPTIONS", Origin=origin, **preflight) == (400, None)


def test_evicted_tokens_are_reported(server):
    history = [{"role": "user", "content": "#" * 300}, {"role": "assistant", "content": "so"}]
    usage = server.client.chat.completions.create(
        model="x", messages=history + HI["messages"], max_tokens=1
    ).usage
    assert usage.evicted_tokens == usage.prompt_tokens - CACHE_SIZE


@pytest.mark.parametrize(
    "flags",
    [
        ("--port", 65536),
        ("--queue", -1),
        ("--api_key", ""),
        ("--allow_origin", "localhost:3000"),
        ("--allow_origin", "http://localhost/chat"),
        ("--allow_origin", "http://*.test"),
    ],
)
def test_bad_flags_are_refused(refused, fp32_pte, flags):
    assert flags[0] in refused("serve", "-m", fp32_pte, *flags)


def test_twenty_clients_at_once_with_some_leaving_and_some_malformed(server):
    def client(index):
        if index % 5 == 0:
            return assert_error(send(server, BAD[index // 2][0]), *BAD[index // 2][1:])
        if index % 5 == 1:  # were it not stopped, the others would wait for minutes
            with closing(send(server, endless(stream=index % 2 == 0))) as connection:
                return index % 2 or connection.getresponse().read(600)
        messages = [{"role": "user", "content": PASSAGE[: 10 * index]}]
        answer = server.client.chat.completions.create(
            model="x", messages=messages, seed=index, max_tokens=20
        )
        return answer.choices[0].message.content

    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(client, range(20)))
    for index in (index for index in range(20) if index % 5 > 1):
        assert answers[index] == server.model.chat(
            [{"role": "user", "content": PASSAGE[: 10 * index]}], seed=index, n_steps=20
        )


def test_the_queue_has_a_limit_and_those_who_leave_free_it(server):
    with ExitStack() as waiting:
        connections = (
            waiting.enter_context(closing(send(server, endless(stream=True)))) for _ in range(22)
        )
        statuses = [
            waiting.enter_context(connection.getresponse()).status for connection in connections
        ]
    assert statuses == [200] * 21 + [429]
    patient = server.client.with_options(max_retries=3)
    assert patient.chat.completions.create(**HI, max_tokens=1).usage.completion_tokens == 1


def test_a_port_in_use_is_refused_and_an_open_server_warns(cli, refused, fp32_pte, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused("serve", "-m", fp32_pte, "--port", taken.getsockname()[1])
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    # An unbound socket's address is 0.0.0.0.
    monkeypatch.setattr("ane_llama.cli.serve._listen", lambda *_: socket.socket())
    assert "anyone on the network" in cli("serve", "-m", fp32_pte).err
    assert "anyone" not in cli("serve", "-m", fp32_pte, "--api_key", "k").err
