"""Whatever a model would write, a call that it begins fits a tool. jsonschema is the judge."""

import json
import random

import jsonschema
import numpy as np
import pytest
from scripted import QUESTION, READABLE, models_with, wish

from ane_llama import AneLlamaError
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.run_on import MOST_DIGITS, MOST_SPACES
from ane_llama.runtime.steering import Steering

LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[0-9]{2}/[a-c]$"},
    {"type": "string", "pattern": "ab"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 5},
    {"enum": ["a", "ab", "it's", 'é"', "7", 7, None, [1]]},
    {"const": True},
    {"type": "boolean"},
    {"type": "integer"},
    {"type": "integer", "minimum": -3, "maximum": 40},
    {"type": "number"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"$ref": "#/$defs/tree"},
    {},
]
TREE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}},
    "additionalProperties": False,
}
KEYS = ["a", "ab", "from", "é b", "x-y"]
NAMES = ["get", "get_time", "ns.set-it"]


@pytest.fixture(scope="module")
def model_with(tiny, tmp_path_factory):
    return models_with(tiny, tmp_path_factory)


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def random_schema(rng, depth):
    kind = rng.choice(["leaf"] * 4 + ["array", "object", "choice"]) if depth else "leaf"
    if kind == "array":
        least = rng.randrange(3)
        counts = {"minItems": least, "maxItems": least + rng.randrange(2)}
        return {"type": "array", "items": random_schema(rng, depth - 1), **counts}
    if kind == "choice":
        return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]}
    return random_object(rng, depth - 1) if kind == "object" else rng.choice(LEAVES)


def random_object(rng, depth):
    properties = {key: random_schema(rng, depth) for key in rng.sample(KEYS, rng.randrange(4))}
    required = rng.sample(sorted(properties), rng.randint(0, len(properties)))
    closed = {"additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required, **closed}


def walk(model, request, rng, start=""):
    """A reply of random allowed tokens, with no model. Endings are likelier, to keep it short."""
    tokenizer, rules = model.tokenizer, request.rules
    steering = Steering(rules, tokenizer, request.ids)
    reply = Reply(tokenizer, request.ids, (), rules.think, rules.finder)
    printed = rules.vocabulary().printed
    given, ids = tokenizer.encode(start, special=True), []
    weights = np.array(
        [100 if data in b"\"'<]})ab" else 30 if data == b"," else 1 for data in printed]
    )
    closing_tag = rules.form.calls[0].after_value.strip().encode()
    while given or (steering.grammar and not steering.grammar.finished):
        if given:
            token = given.pop(0)
        else:
            chances = weights * steering.allowed(0)
            text = b"".join(printed[token] for token in ids[-len(closing_tag) :])
            for written in range(1, len(closing_tag)):
                if text.endswith(closing_tag[:written]):
                    chances[printed.index(closing_tag[written : written + 1])] *= 10**6
            token = rng.choices(range(len(chances)), chances.tolist())[0]
        if token in tokenizer.stop_ids:
            break
        steering.push(token)
        reply.push(token)
        ids.append(token)
        assert len(ids) < 10000, tokenizer.spelled(ids)
    return reply.finish()[1]


@pytest.mark.parametrize("form", READABLE)
def test_random_tokens_under_random_schemas_make_valid_calls(model_with, form):
    model, rng = model_with(form), random.Random(form)
    opening = model.chat_template.reply_form().calls[0].trigger
    for index in range(12):
        schemas = {name: random_object(rng, 2) | {"$defs": {"tree": TREE}} for name in NAMES}
        tools = [tool(name, **schema) for name, schema in schemas.items()]
        by_choice = opening and index % 2
        request = model.chat_request(
            QUESTION, tools=tools, tool_choice="auto" if by_choice else "required"
        )
        for _ in range(3):
            calls = walk(model, request, rng, opening if by_choice else "")
            assert calls
            for call in calls:
                jsonschema.validate(call.arguments, schemas[call.name])


CITY = {"properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
TOOLS = [tool("get_time", **CITY), tool("get_date", **CITY)]


@pytest.mark.parametrize(
    ("form", "wished"),
    [
        ("json", '<tool_call>\n{"name": "delete", "arguments": {}}\n</tool_call>'),
        ("json", '<tool_call>{"name":"get_time","arguments":{"city":7}}</tool_call>'),
        ("json", "Sure.\n<tool_call>.That is all."),
        ("xml", "<tool_call><function=get_time><parameter=town>Rome"),
        ("args", "[TOOL_CALLS]get_time[ARGS]{}"),
        ("python", '[get_time("Oslo")]'),
        ("bare", '{"name": "get_time", "parameters": "Oslo"}'),
        ("bare", '<think>So</think>{"name": "delete", "parameters": {}}'),
        ("bare", "<|python|>print(1)"),
        ("python", "[delete(all=True)]"),
        ("only told", "<tool_call>[get_time(city=Oslo)]"),
        ("tagged values", "<|call|>call:get_time{city:<|'|>Rome"),
    ],
)
def test_a_call_that_would_go_wrong_is_held_to_a_tool(model_with, monkeypatch, form, wished):
    model = model_with(form)
    wish(monkeypatch, model, wished)
    text = model.chat(QUESTION, tools=TOOLS, seed=0, logprobs=True)
    assert model.last.tool_calls and text in ("", "Sure.")
    assert [entry["id"] for entry in model.last.logprobs] == model.last.token_ids
    assert model.last.reasoning == ("So" if "think" in wished else "")
    for call in model.last.tool_calls:
        assert call["function"]["name"] in ("get_time", "get_date")
        jsonschema.validate(call["function"]["arguments"], CITY)


@pytest.mark.parametrize("form", ["json", "xml", "python lines"])
def test_only_calls_follow_a_call_that_had_to_be_corrected(model_with, monkeypatch, form):
    model = model_with(form)
    trigger = model.chat_template.reply_form().calls[0].trigger
    wish(monkeypatch, model, f"So.\n{trigger}?", ends=False)
    assert model.chat(QUESTION, tools=[tool("f")], seed=0, n_steps=150) == "So."
    assert model.last.tool_calls and model.last.stop_reason == "stop_token"


@pytest.mark.parametrize(
    ("form", "wished"),
    [
        ("json", '<tool_call>{"name":"get_time","arguments":{"days":2,"city":"Oslo"}}</tool_call>'),
        ("args", '[TOOL_CALLS]get_time[ARGS]{"days":2,"city":"Oslo"}'),
        ("python", "[get_time(days=2,city='Oslo')]"),
        (
            "xml",
            "<tool_call><function=get_time><parameter=days>2</parameter>"
            "<parameter=city>Oslo</parameter></function></tool_call>",
        ),
    ],
)
def test_the_model_may_choose_its_own_spacing_and_order(model_with, monkeypatch, form, wished):
    model = model_with(form)
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}}
    wish(monkeypatch, model, wished)
    model.chat(QUESTION, tools=[tool("get_time", properties=properties, required=["city"])])
    assert model.tokenizer.spelled(model.last.token_ids) == wished
    assert model.last.tool_calls[0]["function"]["arguments"] == {"days": 2, "city": "Oslo"}


@pytest.mark.parametrize("form", ["json", "xml", "not built"])
def test_tool_choice_and_forced_tokens_cost_no_call(model_with, form):
    model = model_with(form)
    named = {"type": "function", "function": {"name": "get_date"}}
    for choice in ("required", "get_date", named):
        assert model.chat(QUESTION, tools=TOOLS, tool_choice=choice, seed=0) == ""
        (call,), result = model.last.tool_calls, model.last
        assert choice == "required" or call["function"]["name"] == "get_date"
        assert (
            result.stop_reason == "stop_token" and result.decode_calls < len(result.token_ids) / 6
        )
    model.chat(QUESTION, tools=TOOLS, tool_choice=named, seed=0, speculation=False)
    assert model.last.token_ids == result.token_ids
    assert model.chat_request(QUESTION, tools=TOOLS, tool_choice="none").rules.finder is None


def test_the_forced_tokens_of_a_call_by_choice_cost_no_call(model_with, monkeypatch):
    model = model_with("json")
    call = json.dumps({"name": "get_time", "arguments": {"city": "Oslo"}})
    wish(monkeypatch, model, f"<tool_call>\n{call}\n</tool_call>")
    model.chat(QUESTION, tools=TOOLS)
    opening = len(model.tokenizer.encode("<tool_call>"))
    assert model.last.tool_calls and model.last.decode_calls <= opening + 7


@pytest.mark.parametrize(
    ("schema", "favoured"),
    [
        ({"type": "integer"}, {"1": 99}),
        ({"type": "number"}, {".": 99, "3": 60}),
        ({"type": "number"}, {"e": 99, "9": 60}),
        ({"type": "number", "exclusiveMinimum": 0}, {".": 99, "0": 60}),
        ({"type": "string"}, {" ": 99, '"': 60}),
    ],
)
def test_a_number_or_white_space_cannot_run_on(model_with, schema, favoured):
    model = model_with("json")
    bias = {model.tokenizer.encode(text)[0]: value for text, value in favoured.items()}
    options = {"logit_bias": bias, "temperature": 0, "n_steps": 200}
    text = model.chat(QUESTION, json_schema=schema, **options)
    assert model.last.stop_reason == "stop_token" and len(text) <= MOST_SPACES + 2
    jsonschema.validate(json.loads(text), schema)
    tools = [tool("f", properties={"x": schema}, required=["x"])]
    model.chat(QUESTION, tools=tools, tool_choice="required", **options)
    jsonschema.validate(model.last.tool_calls[0]["function"]["arguments"]["x"], schema)


def test_digits_in_a_string_are_not_a_number(model_with, monkeypatch):
    model, text = model_with("json"), json.dumps("7" * 2 * MOST_DIGITS + "e1234")
    wish(monkeypatch, model, text)
    assert model.chat(QUESTION, json_schema={"type": "string"}) == text


@pytest.mark.parametrize("form", ["json", "bare", "python"])
def test_beside_a_schema_the_reply_is_a_call_or_the_answer(model_with, monkeypatch, form):
    model, schema = model_with(form), {"type": "object"}
    options = {"tools": TOOLS, "json_schema": schema, "temperature": 0}
    call = {
        "json": '<tool_call>{"name": "get_time", "arguments": {"city": "Oslo"}}</tool_call>',
        "bare": '{"name": "get_time", "parameters": {"city": "Oslo"}}',
        "python": '[get_time(city="Oslo")]',
    }[form]
    wish(monkeypatch, model, call)
    assert model.chat(QUESTION, **options) == "" and len(model.last.tool_calls) == 1
    for answer in ('{"name": "Ada", "parameters": {}}', '{"say": "So. <tool_call>"}'):
        wish(monkeypatch, model, answer)
        assert (model.chat(QUESTION, **options), model.last.tool_calls) == (answer, [])
    wish(monkeypatch, model, "It is noon.", otherwise="}")
    assert (model.chat(QUESTION, **options), model.last.tool_calls) == ("{}", [])


def test_what_no_grammar_enforces_is_checked_afterwards(model_with, monkeypatch):
    model = model_with("json")
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    tools = [tool("f", properties={"x": unique, "y": {"type": "no such type"}})]

    def call_with(arguments):
        call = json.dumps({"name": "f", "arguments": arguments})
        wish(monkeypatch, model, f"<tool_call>\n{call}\n</tool_call>")
        model.chat(QUESTION, tools=tools)
        return model.last.tool_calls[0]["function"]["arguments"]

    assert call_with({"x": [1, 2], "y": "a"}) == {"x": [1, 2], "y": "a"}
    with pytest.raises(AneLlamaError, match="non-unique"):
        call_with({"x": [1, 1]})
    tools[0]["function"]["strict"] = True
    with pytest.raises(AneLlamaError, match='"strict" schema of f cannot be enforced'):
        model.chat_stream(QUESTION, tools=tools)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "delete"}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": 3}, "`tool_choice` must"),
        ({"tools": TOOLS * 2}, 'two named "get_time"'),
        ({"tools": [{"name": "f", "parameters": [1]}]}, "must be a JSON schema"),
    ],
)
def test_bad_tools_are_refused(model_with, options, words):
    with pytest.raises(AneLlamaError, match=words):
        model_with("json").chat_stream(QUESTION, **options)
