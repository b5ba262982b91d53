"""A call counts only in the template's own form. The templates here have real families' forms."""

import json
import random

import pytest
from scripted import QUESTION, READABLE, models_with, theirs, wish

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.tools.finding import UnreadableCall

PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]},
    "days": {"type": "integer"},
    "from": {"type": "array"},
}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("get_time", "get-date")
]
OSLO = {"name": "get_time", "arguments": {"city": "Oslo"}}
JSON = json.dumps(OSLO)
CALL = f"<tool_call>\n{JSON}\n</tool_call>"


@pytest.fixture(scope="module")
def model_with(tiny, tmp_path_factory):
    return models_with(tiny, tmp_path_factory)


def read(model, text, cut_short=False, stops=()):
    """What is streamed and then finished, for a reply with this text and no grammar."""
    if not hasattr(model, "rules"):
        model.rules = model.chat_request(QUESTION, tools=TOOLS).rules
    reply, shown = Reply(model.tokenizer, (), stops, model.rules.think, model.rules.finder), ""
    for token in model.tokenizer.encode(text, special=True):
        if reply.push(token):
            break
        shown += reply.take().text
    rest, calls = reply.finish(cut_short)
    return shown + rest.text, [{"name": call.name, "arguments": call.arguments} for call in calls]


def calling(functions):
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def as_written(model, functions):
    """The calls as transformers renders them."""
    messages = [*QUESTION, calling(functions)]
    text = theirs(model.folder).apply_chat_template(messages, TOOLS, tokenize=False)
    return text.rpartition("assistant\n")[2].rpartition("<|im_end|>")[0].removesuffix("<|result|>")


def random_call(rng):
    bits = ["a", "é", " ", "\n", '"', "'", ")", "]", "}", ",", "\\", "```", "<think>", "</think>"]
    arguments = {
        "city": "".join(rng.choices(bits, k=rng.randrange(6))),
        "zip": rng.choice(["0150", "150", "true", None]),
        "days": rng.randrange(-9, 9),
        "from": [1.5, True, None, {"a": "b)"}],
    }
    given = rng.sample(sorted(arguments), rng.randrange(5))
    name = rng.choice(TOOLS)["function"]["name"]
    return {"name": name, "arguments": {key: arguments[key] for key in given}}


@pytest.mark.parametrize("form", READABLE)
def test_what_the_template_writes_is_allowed_and_read_back(model_with, monkeypatch, form):
    model, rng = model_with(form), random.Random(0)
    for index in range(12):
        calls = [random_call(rng) for _ in range(1 if form == "bare" else rng.randint(1, 2))]
        text = as_written(model, calls)
        assert read(model, text) == ("", calls)
        if index < 2:
            wish(monkeypatch, model, text)
            assert model.chat(QUESTION, tools=TOOLS, temperature=0) == ""
            assert [call["function"] for call in model.last.tool_calls] == calls


def test_qwen3s_own_template(shared, model_with):
    config = json.loads((shared / "configs/hf/qwen3-1.7b/tokenizer_config.json").read_text())
    model = model_with(config["chat_template"], 2000)
    assert read(model, as_written(model, [OSLO] * 2)) == ("", [OSLO] * 2)
    assert read(model, JSON) == (JSON, [])


@pytest.mark.parametrize("form", READABLE)
def test_a_call_that_is_thought_about_or_quoted_is_text(model_with, form):
    model = model_with(form)
    call = as_written(model, [OSLO]).strip()
    for text in (
        f"So.\n<think>I could call\n{call}\nbut must ask.</think>Shall I?",
        f"Perhaps\n{call}\n</think>No.",
        f"You would write {call} for that.",
        f"{call} is what I would write.",
        f"```\n{call}\n```",
        f"Like so:\n\n~~~json\n{call}",
        f"Write `{call.replace(chr(10), '')}`",
        "a < b, [1] and {x} \n",
        '{"name": "get_time", "age": 3}',
        '{"name": "Ada"}',
    ):
        printed = model.tokenizer.decode(model.tokenizer.encode(text, special=True))
        assert read(model, text) == (printed, []), text
    for text in (f"<think>\n{call}", f"[THINK]{call}[/THINK]"):
        assert read(model, text) == ("", [])
    thought = f"<think>I could call\n{call}\nbut must ask.</think>"
    assert read(model, f"{thought}Shall I?") == ("Shall I?", [])
    assert read(model, f"{thought}\n{call}")[1] == [OSLO]


@pytest.mark.parametrize("form", READABLE)
def test_a_call_that_is_cut_or_has_an_unknown_tool(model_with, form):
    model = model_with(form)
    call = as_written(model, [OSLO]).strip()
    ids = model.tokenizer.encode(call, special=True)
    for length in range(1, len(ids)):
        start = model.tokenizer.spelled(ids[:length])
        assert read(model, start, cut_short=True) == ("", []), start
    assert read(model, call, cut_short=True) == ("", [OSLO])
    with pytest.raises(UnreadableCall, match="cannot be used"):
        read(model, call.partition("slo")[0])
    with pytest.raises(UnreadableCall, match='"delete" is not among the tools'):
        read(model, call.replace("get_time", "delete"))


@pytest.mark.parametrize(
    ("form", "text", "shown", "count"),
    [
        ("json", f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", 2),
        ("json", f"Let me see. {CALL}", "Let me see.", 1),
        ("json", f"Let me see: {CALL}", "Let me see:", 1),
        ("json", f"**On it\u2026** {CALL}", "**On it\u2026**", 1),
        ("json", f"On it \U0001f60a {CALL}", "On it \U0001f60a", 1),
        ("json", f"{CALL},\n{CALL}", "", 2),
        ("json", f"I use no ``` fence.\n{CALL}", "I use no ``` fence.", 1),
        ("json", f"So: ```sh\nls```\n{CALL}", "So: ```sh\nls```", 1),
        ("json", f"So: ```xml\n{CALL}", None, 0),
        ("json", f"```\nprint('```')\n{CALL}\n```", None, 0),
        ("json", f"Use tags, e.g. {CALL}", None, 0),
        ("json", f"It says: {CALL}.", None, 0),
        ("json", f"You wrote:\n> {CALL}", None, 0),
        ("json", f"Well. <think>\n{CALL}", None, 0),
        ("json", f"One.\n{CALL}\nTwo.\n{CALL}", "One.\nTwo.", 2),
        ("json", f"I use no <think> tag.\n{CALL}", "I use no <think> tag.", 1),
        ("json", f"```\nx\n```\n{CALL}", "```\nx\n```", 1),
        ("json", JSON, None, 0),
        ("json", f"You would write {CALL}", None, 0),
        ("json", f"Like so:\n\n    <tool_call>{JSON}</tool_call>", None, 0),
        ("json", "Calls go in <tool_call> tags.", None, 0),
        ("bare", f"<|python|>{JSON}; {JSON}", "", 2),
        ("bare", f"{JSON}\n\n{JSON},\n{JSON}\n", "", 3),
        ("bare", f"{JSON}\n{JSON}\nare two examples.", None, 0),
        ("python", 'get_time(city="Oslo")\nget_time(city="Oslo")', "", 2),
        ("bare", f"I would send:\n{JSON}", None, 0),
        ("bare", CALL, None, 0),
        ("python", "[f(x) for x in y]", None, 0),
        ("bare", "<|python|>It is noon (in Oslo).", "It is noon (in Oslo).", 0),
        ("args", 'Well [TOOL_CALLS]get_time[ARGS]{"city":"Oslo"}', "Well", 1),
        ("python", '[get_time(city="Oslo")]', "", 1),
        (
            "xml",
            "<tool_call><function=get_time><parameter=city>Oslo</parameter></function></tool_call>",
            "",
            1,
        ),
        ("open think", f"{CALL}\n", "", 0),
        ("open think", f"{CALL}</think>\n{CALL}", "", 1),
        ("special think", CALL, "", 0),
        ("special think", f"Yes.[/THINK]{CALL}", "", 1),
        ("own think", f"<hm>\n{CALL}\n</hm>", "", 0),
        ("only told", CALL, "", 1),
        ("only told", JSON, None, 0),
        ("not built", CALL, None, 0),
    ],
)
def test_where_a_call_counts(model_with, form, text, shown, count):
    assert read(model_with(form), text) == (text if shown is None else shown, [OSLO] * count)


@pytest.mark.parametrize(
    ("form", "text", "words"),
    [
        ("json", f"<tool_call>{JSON}", "lacks }\n</tool_call>"),
        ("json", CALL.replace('"Oslo"', "7"), "7 is not of type 'string'"),
        ("json", 'So: <tool_call> {"name": "get_time", "arguments": {"city": "St.', "not valid"),
        ("json", CALL.replace('"Oslo"', "NaN"), "not JSON values"),
        ("json", f"It looks like this:\n{CALL}\nShall I?", "only an example"),
        ("json", "<tool_call><function=get_time></function></tool_call>", "it lacks"),
        ("bare", "<|python|>print(1)", "it lacks"),
        ("python", '[get_time("Oslo")]', "argument's name"),
        ("python", "[get_time(city=input())]", "not valid JSON"),
        ("not built", "<act>get_time []", "not one that ane-llama reads"),
    ],
)
def test_an_unreadable_call_is_an_error(model_with, form, text, words):
    with pytest.raises(UnreadableCall, match=words):
        read(model_with(form), text)


def test_a_stop_text_may_be_the_closing_tag(model_with):
    assert read(model_with("json"), CALL + CALL, stops=["</tool_call>"]) == ("", [OSLO])


def test_a_chat_streams_its_words_and_reports_its_calls(model_with, monkeypatch):
    model = model_with("json")

    def reply_with(text, **options):
        wish(monkeypatch, model, text)
        return list(model.chat_stream(QUESTION, tools=TOOLS, speculation=False, **options))

    fragments = reply_with(f"1 < [2]. Yes.\n{CALL}\n{CALL}")
    assert "".join(fragments) == "1 < [2]. Yes."
    assert max(map(len, fragments)) <= 3
    first, second = model.last.tool_calls
    assert first["function"] == second["function"] == OSLO and first["id"] != second["id"]

    n_steps = len(model.tokenizer.encode(f"Yes.\n{CALL}\n{CALL}")) - 20
    assert "".join(reply_with(f"Yes.\n{CALL}\n{CALL}", n_steps=n_steps)) == "Yes."
    assert (model.last.tool_calls, model.last.stop_reason) == ([], "n_steps")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("bare", '{"age": 3, "text": "and so on, for a long while"}'),
        ("bare", '{"name": "Ada", "text": "and so on, for a long while"}'),
        ("bare", f"{JSON} is what I would send, and so on"),
        ("python", "[1] says so, and so on, for a long while"),
        ("python", "get_times are fine, and so on, for a long while"),
        ("json", "<b>bold</b> and <tool>, <thinker> and so on"),
        ("json", f"{CALL} is what I would send, and so on"),
        ("json", f"{CALL}\nThat will tell, and so on"),
    ],
)
def test_text_is_held_back_only_while_it_could_be_a_call(model_with, monkeypatch, form, text):
    model = model_with(form)
    wish(monkeypatch, model, text)
    stream = model.chat_stream(QUESTION, tools=TOOLS, speculation=False)
    counts = [len(stream.result.token_ids) for _ in stream]
    assert len(counts) > 8 and text.endswith(stream.result.text)
    assert counts[-1] == len(stream.result.token_ids) and counts[-2] >= counts[-1] - 2


def test_calls_are_written_for_a_template_that_leaves_that_to_its_caller(model_with, monkeypatch):
    model = model_with("liquid")
    written = '<|tool_call_start|>[get_time(city="Oslo"), get-date()]<|tool_call_end|>'
    wish(monkeypatch, model, written)
    assert model.chat(QUESTION, tools=TOOLS) == ""
    reply = {"role": "assistant", "content": "", "tool_calls": model.last.tool_calls}
    result = {"role": "tool", "content": "noon"}
    expected = theirs(model.folder).apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": written}, result],
        TOOLS,
        add_generation_prompt=True,
        return_dict=False,
    )
    assert model.chat_request([*QUESTION, reply, result], tools=TOOLS).ids == expected


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("only told", "a tool call of message 1"),
        ("first only", "a tool call of message 1"),
        ("no results", "result in message 2"),
    ],
)
def test_a_template_that_drops_calls_or_results_is_refused(model_with, form, words):
    messages = [*QUESTION, calling([OSLO] * 2), {"role": "tool", "content": "noon"}]
    model_with("json").chat_request(messages, tools=TOOLS)
    with pytest.raises(AneLlamaError, match=words):
        model_with(form).chat_request(messages, tools=TOOLS)
