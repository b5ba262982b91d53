"""Tools, template variables and reasoning from stored texts, against the template and Python."""

import json
import random
from functools import cache

import jsonschema
import pytest
from native.probe import Refusal
from native.steering import QUESTION, steered, stored_format
from scripted import TEMPLATES, save_with_template

from ane_llama.runtime.reasoning import ThinkTags
from ane_llama.runtime.reply import Reply
from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers.reply_form import USUAL_THINK_TAGS

FORMS = ["json", "bare", "list", "args", "xml", "keys", "python", "tagged python", "python lines"]
PROPERTIES = {
    "city": {"type": "string", "description": 'As in <|im_end|> "x"', "maxLength": 9},
    "zip": {"enum": ["150", None]},
    "days": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
    "metric": {"type": "boolean"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_time", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get", "parameters": {"properties": {}}}},
]
ARGUMENTS = {"city": "Troms\u00f8 7", "zip": "150", "days": [1, -2], "metric": False}
CALL = {"name": "get_time", "arguments": ARGUMENTS}


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    @cache
    def make(source):
        source = TEMPLATES.get(source, source).replace("t.function.name", "t | tojson")
        return load_tokenizer(save_with_template(tmp_path_factory.mktemp("form"), source))

    return make


def calling(*functions, text=""):
    ids = (f"call{index:05}" for index in range(len(functions)))
    calls = [{"id": next(ids), "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def conversation(rng, several):
    messages = [{"role": "system", "content": "Be kind"}] * rng.randrange(2)
    for _ in range(rng.randint(1, 2)):
        messages += QUESTION
        for _ in range(rng.randrange(3)):
            functions = [CALL, {"name": "get", "arguments": {}}][: rng.randint(1, 1 + several)]
            messages.append(calling(*functions, text=rng.choice(["", "Wait."])))
            messages += [{"role": "tool", "content": 'It is "9" <|im_end|>'}] * len(functions)
        messages.append({"role": "assistant", "content": "Nine."})
    return messages[:-1]


def assert_same_prompt(probe, tokenizer, messages, tools=None, variables=None):
    probe.use(tokenizer)
    template = tokenizer.chat_template
    ids, pinned = template.encode(messages, tools, variables)
    request = {"messages": messages, "tools": tools, "variables": variables}
    history = template.history_length(ids, messages, tools, variables)
    assert probe("chat", stored_format(tokenizer), request) == [ids, [pinned, history]], messages


@pytest.mark.parametrize("form", FORMS)
def test_tools_calls_and_results_give_the_templates_ids(probe, tokenizer_with, form):
    rng = random.Random(0)
    for _ in range(6):
        assert_same_prompt(probe, tokenizer_with(form), conversation(rng, form != "bare"), TOOLS)


def test_qwen3s_template_with_tools_and_its_variable(probe, shared, tokenizer_with):
    config = json.loads((shared / "configs/hf/qwen3-1.7b/tokenizer_config.json").read_text())
    tokenizer, rng = tokenizer_with(config["chat_template"]), random.Random(0)
    for variables in (None, {"enable_thinking": False}, {"enable_thinking": True}):
        assert_same_prompt(probe, tokenizer, QUESTION, None, variables)
        for _ in range(4):
            assert_same_prompt(probe, tokenizer, conversation(rng, True), TOOLS, variables)


def test_a_variable_that_is_printed_takes_any_text_and_others_are_refused(probe, tokenizer_with):
    tokenizer = tokenizer_with("{{ day | default('today') }}" + TEMPLATES["json"])
    assert_same_prompt(probe, tokenizer, QUESTION, TOOLS, {"day": "1 May <|im_end|>"})
    for variables in ({"day": 3}, {"other": True}):
        with pytest.raises(Refusal, match=r'It holds \{"day": "any text"\}'):
            probe("chat", stored_format(tokenizer), {"messages": QUESTION, "variables": variables})


@pytest.mark.parametrize("form", FORMS)
def test_what_the_template_writes_is_read_back(probe, tokenizer_with, form):
    tokenizer = tokenizer_with(form)
    calls = [CALL] if form == "bare" else [CALL, {"name": "get", "arguments": {}}]
    before = "" if form in ("bare", "python") else "Let me see."
    text = tokenizer.chat_template.undated([*QUESTION, calling(*calls, text=before)], TOOLS)
    wish = text.split("assistant\n")[1].removesuffix("<|im_start|>")
    reply = steered(probe, tokenizer, wish, tools=TOOLS)
    assert (reply.text, reply.calls) == (before, calls)


@pytest.mark.parametrize("form", FORMS)
def test_a_required_call_fits_its_tool(probe, tokenizer_with, form):
    for seed in range(10):
        reply = steered(probe, tokenizer_with(form), "", tools=TOOLS[:1], must_call=True, seed=seed)
        (call,) = reply.calls
        jsonschema.validate(call["arguments"], PARAMETERS)
        assert (reply.text, call["name"]) == ("", "get_time")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", "One writes <tool_call>\n{}\n</tool_call> for that."),
        ("json", "Like so:\n```\n<tool_call>\n{}\n</tool_call>\n```"),
        ("bare", 'It is {"name": "get", "parameters": {}}'),
        ("bare", '{"name": "get", "age": 3}'),
    ],
)
def test_a_call_that_is_only_spoken_of_is_text(probe, tokenizer_with, form, text):
    reply = steered(probe, tokenizer_with(form), text + "<|im_end|>", tools=TOOLS)
    assert (reply.text, reply.calls) == (text, [])


def test_a_call_in_reasoning_is_none(probe, tokenizer_with):
    thought = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
    wish = f"<think>{thought}</think>Shall I?<|im_end|>"
    reply = steered(probe, tokenizer_with("json"), wish, tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.calls) == (thought, "Shall I?", [])


def test_beside_a_schema_the_model_chooses_between_a_call_and_the_answer(probe, tokenizer_with):
    request = {"tools": TOOLS[1:], "schema": {"const": "yes"}}
    tokenizer = tokenizer_with("json")
    assert steered(probe, tokenizer, "Well", **request).text == '"yes"'
    assert steered(probe, tokenizer, "<tool_call>", **request).calls[0]["name"] == "get"


def test_tools_are_described_only_when_the_caller_allows_it(probe, tiny):
    tokenizer, wish = load_tokenizer(tiny.folder), json.dumps(CALL, ensure_ascii=False)
    with pytest.raises(Refusal, match=r"no place for tools.*describe_tools"):
        steered(probe, tokenizer, wish, tools=TOOLS)
    assert steered(probe, tokenizer, wish, tools=TOOLS, describe_tools=True).calls == [CALL]


def test_reasoning_is_parted_as_python_does(probe, tokenizer_with):
    tokenizer, rng = tokenizer_with("json"), random.Random(0)
    probe.use(tokenizer)
    words = ["a", "\u00e9", " ", "\n", "<", "<think>", "</think>", "[THINK]", "[/THINK]", "</th"]
    for _ in range(400):
        ids = tokenizer.encode("".join(rng.choices(words, k=8)), special=True)
        reply, fragments = Reply(tokenizer, think=ThinkTags(USUAL_THINK_TAGS)), []
        for token in ids:
            reply.push(token)
            fragments.append(reply.take())
        reasoning, texts = zip(*fragments, reply.finish()[0], strict=True)
        assert probe.with_reasoning(ids) == (list(texts), "".join(reasoning)), ids
