"""Answers under a JSON schema, from a model that writes at random, against a real validator."""

import json

import jsonschema
import pytest
from native.pairs import CheapEngine, pair
from native.probe import Refusal
from native.steering import steered

from ane_llama.tokenizers import load_tokenizer

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "null"}}}
SCHEMAS = [
    {},
    {"enum": ["red", 'r\u00e9d "1"', 7, None, {"a": [1]}]},
    {"type": ["boolean", "null", "number"]},
    {"type": "integer", "minimum": -120, "exclusiveMaximum": 1003},
    {"type": "integer", "minimum": 2.5, "maximum": 4},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.3},
    {"type": "number", "minimum": -12.75, "exclusiveMaximum": -1e-3},
    {"type": "string", "minLength": 2, "maxLength": 4},
    *({"type": "string", "format": name} for name in ("date", "uuid")),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
    {"type": "object", "additionalProperties": {"enum": [1, 2]}},
    {"type": "object", "properties": {"a": False, "b\n": {"const": 1}, "c": {}}, "required": ["d"]},
    {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
    {"oneOf": [{"const": "a"}, {"type": "integer"}], "title": "x"},
    {"type": "integer", "enum": [1, "a", 2.5, 3]},
]


@pytest.fixture
def answer(probe, tiny):
    tokenizer = load_tokenizer(tiny.folder)
    return lambda schema, wish="", seed=0: steered(probe, tokenizer, wish, schema=schema, seed=seed)


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_finished_answer_is_valid(answer, schema):
    texts = {reply.text for seed in range(30) if (reply := answer(schema, seed=seed)).ended}
    assert len(texts) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", SCHEMAS[3:7], ids=range(4))
def test_a_number_may_be_written_just_if_it_is_in_bounds(answer, schema):
    numbers = [-121, -120, -13, -12.76, -12.75, -1, -0.002, -0.001, 0, 0.001, 0.3, 0.31, 2, 3, 4, 5]
    for number in [*numbers, 99, 100, 999, 1002, 1003]:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(number)
        assert (answer(schema, f"{number}<|im_end|>").text == str(number)) == is_valid, number


def test_reasoning_is_free_and_the_answer_after_it_is_held(probe, tiny):
    tokenizer = load_tokenizer(tiny.folder)
    source = tokenizer.chat_template.source + "<think>"
    tokenizer.chat_template = type(tokenizer.chat_template)(source, None, tokenizer, {})
    reply = steered(probe, tokenizer, "Not JSON</think>\n\nNo", schema={"const": [1]})
    assert (reply.reasoning, reply.text, reply.ended) == ("Not JSON", "[1]", True)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "string", "pattern": "a"}, '"pattern"'),
        ({"properties": {"a": {"not": {}}}}, '"not"'),
        ({"type": "array", "uniqueItems": True}, '"uniqueItems"'),
        ({"type": "number", "multipleOf": 2}, '"multipleOf"'),
        ({"type": "string", "format": "email"}, '"format" "email"'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf" may overlap'),
        ({"anyOf": [{}], "minimum": 1}, '"minimum" beside "anyOf"'),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "string", "maxLength": "9"}, "wrong kind"),
        ({"type": "text"}, "no type"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no value fits"),
        ({"$ref": "#"}, "no value fits"),
    ],
)
def test_what_is_not_enforced_is_refused_by_name(answer, schema, words):
    with pytest.raises(Refusal, match=words):
        answer(schema)


def test_through_the_header_an_answer_has_pythons_ids(probe, fp32_pte):
    python, native = pair(probe, fp32_pte, CheapEngine)
    properties = {"the tin": {"enum": ["one", "other", 12]}, "set": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    for seed in range(6):
        python.generate("a", json_schema=schema, seed=seed, temperature=3)
        result = native.generate("a", request={"json_schema": schema}, seed=seed, temperature=3)
        assert (result.token_ids, result.stop_reason) == (python.last.token_ids, "stop_token")
