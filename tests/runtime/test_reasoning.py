"""Reasoning comes apart from the answer, and a schema or a forced call waits for its end."""

import io
import json

import pytest
from scripted import QUESTION, models_with, wish

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SCHEMA |= {"additionalProperties": False}
# A template, and the reply's text before and after the thoughts.
WAYS = [
    ("closed think", "<think>\n", "\n</think>\n\n"),
    ("open think", "", "\n</think>\n\n"),
    ("json", "[THINK]", "[/THINK]"),
    ("special think", "", "[/THINK]"),
    ("own think", "<hm>", "</hm>"),
    ("channel", "<|aside>thought\n", "\n<aside|>"),
]
THOUGHTS = 'So {"n": x}, or\n<tool_call> é </thin'


@pytest.fixture(scope="module")
def model_with(tiny, tmp_path_factory):
    return models_with(tiny, tmp_path_factory)


@pytest.mark.parametrize(("form", "before", "after"), WAYS)
def test_it_comes_apart_and_a_grammar_holds_only_the_answer(
    model_with, monkeypatch, form, before, after
):
    model, reasoning = model_with(form), before + THOUGHTS + after
    wish(monkeypatch, model, reasoning + "It is 4.\n")
    stream = model.chat_stream(QUESTION)
    assert "".join(stream) == "It is 4.\n" and stream.result.reasoning == THOUGHTS

    wish(monkeypatch, model, reasoning + "The answer", otherwise="4}")
    assert list(json.loads(model.chat(QUESTION, json_schema=SCHEMA, temperature=0))) == ["n"]
    assert model.last.reasoning == THOUGHTS

    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    assert model.chat(QUESTION, tools=tools, tool_choice="required", temperature=0) == ""
    assert (len(model.last.tool_calls), model.last.reasoning) == (1, THOUGHTS)


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        ("\n<think>a</think> <thinking>b</thinking>c", "a\nb", "c"),
        ("<think>never closed</th", "never closed</th", ""),
        ("One [THINK]a[/THINK]two", "a", "One two"),
        ("I use no <think> tag.</think>", "", None),
        (" <thin", "", None),
        ("\n\n", "", None),
    ],
)
def test_where_a_tag_counts(model_with, monkeypatch, reply, reasoning, text):
    model = model_with("json")
    wish(monkeypatch, model, reply)
    assert model.chat(QUESTION) == (reply if text is None else text)
    assert model.last.reasoning == reasoning


def test_reasoning_streams_and_cannot_end_a_reply_that_owes_an_answer(model_with, monkeypatch):
    model = model_with("open think")
    wish(monkeypatch, model, "a long thought")
    fragments = list(model.chat_stream(QUESTION, speculation=False).fragments)
    assert len(fragments) > 5 and model.last.stop_reason == "stop_token"
    model.chat(QUESTION, json_schema=SCHEMA, n_steps=20, seed=0)
    assert (model.last.text, model.last.stop_reason) == ("", "n_steps")


def test_a_schema_does_not_push_the_model_into_reasoning(model_with):
    model = model_with("closed think")
    for seed in range(6):
        assert model.chat(QUESTION, json_schema={"const": 1}, seed=seed, temperature=2) == "1"
        assert len(model.last.token_ids) == 1


def test_a_plain_prompt(model_with, monkeypatch):
    model = model_with("json")
    wish(monkeypatch, model, 'hm</think>{"n": 1}')
    assert model.generate("Q: <think>\n", json_schema=SCHEMA) == '{"n": 1}'
    assert model.last.reasoning == "hm"
    wish(monkeypatch, model, "<think>a</think>b")  # which are not this model's tags
    assert model.generate("Q:") == "<think>a</think>b"
    wish(monkeypatch, model, "[THINK]a[/THINK]b")
    assert (model.generate("Q:"), model.last.reasoning) == ("b", "a")


def test_the_commands_print_it_on_stderr(cli, model_with, monkeypatch):
    model = model_with("open think")
    monkeypatch.setattr("ane_llama.cli.generating.open_model", lambda _: model)
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    wish(monkeypatch, model, "so\x1b\n</think>Yes.")
    done = cli("chat")
    assert done.out == "Yes.\n" and done.err.startswith("so\\x1b\n")
    result = cli("run", "--prompt", "<think>", "--json").json
    assert (result["reasoning"], result["text"]) == ("so\x1b", "Yes.")
