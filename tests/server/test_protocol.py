"""Responses, reasoning, log probabilities and reuse, through OpenAI's client."""

import json
import random

import openai
import pytest
from scripted import QUESTION, models_with, theirs, wish
from serving import serving

import ane_llama

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions

PARAMETERS = {"type": "object", "properties": {"x": {"type": "array", "uniqueItems": True}}}
FUNCTION = {"name": "f", "parameters": PARAMETERS}
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": ["é"]}}\n</tool_call>'
ASK = {"model": "any", "input": "hi", "tools": [{"type": "function", "strict": False, **FUNCTION}]}
CHAT = {"model": "any", "messages": QUESTION}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return models_with(tiny, tmp_path_factory)("own think")


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def without_ids(response):
    return [
        item.model_dump(include={"type", "name", "arguments", "status"}) for item in response.output
    ]


def test_a_response_has_reasoning_text_and_calls_whole_and_streamed(client, model, monkeypatch):
    wish(monkeypatch, model, f"<hm>Let me see</hm>On it.\n{CALL}\n{CALL}")
    whole = client.responses.create(**ASK)
    reasoning, _, call, other = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Let me see", "On it.")
    assert (call.name, json.loads(call.arguments)) == ("f", {"x": ["é"]})
    assert call.call_id != other.call_id and whole.status == "completed"
    thought = model.tokenizer.spelled(
        model.last.token_ids[: whole.usage.output_tokens_details.reasoning_tokens]
    )
    assert thought == "<hm>Let me see</hm>"

    with client.responses.stream(**ASK) as stream:
        events = list(stream)
        assert without_ids(stream.get_final_response()) == without_ids(whole)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, text in (("reasoning_text", "Let me see"), ("output_text", "On it.")):
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == text
    items = [e.type.rpartition(".")[2] for e in events if "output_item" in e.type]
    assert items == ["added", "done"] * 4
    assert len(client.responses.create(**ASK, parallel_tool_calls=False).output) == 3


def test_earlier_items_reach_the_template_in_every_way(client, model, monkeypatch):
    wish(monkeypatch, model, f"<hm>So</hm>On it.\n{CALL}")
    first = client.responses.create(**ASK, instructions="Old")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    called = {"function": {"name": "f", "arguments": {"x": ["é"]}}}
    messages = [
        {"role": "system", "content": "New"},
        *QUESTION,
        {"role": "assistant", "thinking": "So", "content": "On it.", "tool_calls": [called]},
        {"role": "tool", "content": "7"},
    ]
    expected = theirs(model.folder).apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, return_dict=False
    )
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for way in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*QUESTION, *first.output, result]},
        {"input": [*QUESTION, *references, result]},
    ):
        answer = client.responses.create(**ASK | way, instructions="New", max_output_tokens=2)
        assert model.last.prompt_token_ids == expected
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    messages[2]["reasoning_content"] = messages[2].pop("thinking")
    client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=1)
    assert model.last.prompt_token_ids == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_0"}, "whole conversation"),
        ({"input": [{"type": "item_reference", "id": [1]}]}, "whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "no images"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{"}]}, "JSON object"),
        ({"input": [{"content": "hi"}]}, "role"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"type": "function", "strict": True, **FUNCTION}]}, "uniqueItems"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "not among the tools"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema"),
        ({"background": True}, "background"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.responses.create(**ASK | fields)


def test_a_response_that_is_not_to_be_stored_is_not(client):
    response = client.responses.create(**ASK, store=False, max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="not among"):
        client.responses.create(**ASK, previous_response_id=response.id)


def test_a_chat_has_reasoning_content_and_a_completion_keeps_its_tags(client, model, monkeypatch):
    wish(monkeypatch, model, "[THINK]Let me see[/THINK]Yes.")
    (choice,) = client.chat.completions.create(
        **CHAT, logprobs=True, reasoning_effort="low"
    ).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see", "Yes.")
    assert "".join(entry.token for entry in choice.logprobs.content) == "Yes."
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**CHAT, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Let me see"
    assert "".join(delta.content or "" for delta in deltas) == "Yes."

    wish(monkeypatch, model, "a</think>b")
    assert client.completions.create(model="any", prompt="<think>").choices[0].text == "a</think>b"


def test_logprobs_penalties_and_biases_equal_pythons(client, model):
    options = {
        "seed": 3,
        "presence_penalty": 1.0,
        "frequency_penalty": 0.5,
        "logit_bias": {"40": 4},
    }
    text = model.chat(QUESTION, n_steps=12, logprobs=2, **options)
    expected = [(e["token"], pytest.approx(e["logprob"], abs=1e-4), 2) for e in model.last.logprobs]

    def summary(entries):
        return [(entry.token, entry.logprob, len(entry.top_logprobs)) for entry in entries]

    ask = CHAT | options | {"max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    (choice,) = client.chat.completions.create(**ask).choices
    assert (choice.message.content, summary(choice.logprobs.content)) == (text, expected)
    chunks = [c.choices[0].logprobs for c in client.chat.completions.create(**ask, stream=True)]
    assert summary(entry for chunk in filter(None, chunks) for entry in chunk.content) == expected
    response = client.responses.create(
        model="any", input="hi", max_output_tokens=12, top_logprobs=2, extra_body=options
    )
    assert summary(response.output[0].content[0].logprobs) == expected

    (choice,) = client.completions.create(model="any", prompt="é", logprobs=1, seed=0).choices
    assert choice.logprobs.token_logprobs == [entry["logprob"] for entry in model.last.logprobs]
    assert choice.logprobs.text_offset[0] == 1 and len(choice.logprobs.top_logprobs) == 16


def test_by_default_no_page_is_answered_and_an_unusable_call_is_an_error(
    client, model, monkeypatch
):
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Origin": "http://localhost:3000"})
    wish(monkeypatch, model, CALL.replace('"é"', "1, 1"))
    with pytest.raises(openai.InternalServerError, match="cannot be used") as caught:
        client.chat.completions.create(**CHAT, tools=TOOLS)
    assert caught.value.code == "unreadable_tool_call"
    with pytest.raises(openai.APIError, match="cannot be used"):
        list(client.chat.completions.create(**CHAT, tools=TOOLS, stream=True))
    *_, last = client.responses.create(**ASK, stream=True)
    assert last.type == "response.failed" and "cannot be used" in last.response.error.message


def test_any_shared_prefix_is_reused_and_not_even_the_rounding_changes(c4w_pte):
    served, alone, rng = ane_llama.load(c4w_pte), ane_llama.load(c4w_pte), random.Random(0)
    options, rows = {"seed": 0, "logprobs": True}, served.signature.seq_length

    def turn(role, length):
        return {"role": role, "content": "".join(rng.choices("#$%&", k=length))}

    def fed(messages):
        """In fp16, where another division into steps shows in the log probabilities."""
        answer = client.chat.completions.create(
            model="x", messages=messages, max_tokens=5, **options
        )
        alone.reset()
        alone.chat(messages, n_steps=5, **options)
        assert served.last.logprobs == alone.last.logprobs
        return answer.usage.prompt_tokens - answer.usage.prompt_tokens_details.cached_tokens

    def length(messages):
        return len(alone.chat_request(messages).ids)

    with serving(served) as client:
        system = turn("system", 13)
        first, second = [system, turn("user", 6)], [system, turn("user", 5)]
        other = [turn("system", 11), turn("user", 6)]
        assert fed(first) == length(first)
        assert fed(first) <= rows
        assert fed(second) == length(second) - alone.chat_request(second).n_sinks
        assert fed(other) > 2 * rows
        for messages in (first, other, second) * 2:
            before = length(messages)
            messages += [turn("assistant", 4), turn("user", 3)]
            assert fed(messages) < length(messages) - before + rows
        rewritten = [*first[:-2], turn("assistant", 2), first[-1]]
        assert fed(rewritten) < length(rewritten) - length(first[:-2]) + rows
