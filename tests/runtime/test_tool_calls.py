"""A call counts only in the template's own form. The templates here have real families' forms."""

import json
import random
from functools import cache

import pytest
import tokenizers
import transformers
from tiny_models import save_tokenizer

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.sampling import Sampler
from ane_llama.runtime.tool_calls import UnreadableCall


def template(calls, prompt="", system=""):
    return (
        system + "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


def each_call(text):
    return "{% for c in calls %}" + text + "{% endfor %}"


HERMES = each_call("{{ '\\n' }}<tool_call>\n{{ c | tojson }}\n</tool_call>")
PYTHON = (
    "[{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}"
    "{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %})"
    "{{ ', ' if not loop.last }}{% endfor %}]"
)
XML = each_call(
    "{{ '\\n' }}<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
READABLE = {
    "json": template(HERMES),
    "bare": template('{"name": "{{ calls[0].name }}", "parameters": ARGUMENTS}').replace(
        "ARGUMENTS", "{{ calls[0].arguments | tojson }}"
    ),
    "list": template("[TOOL_CALLS] {{ calls | tojson }}"),
    "args": template(each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")),
    "xml": template(XML),
    "python": template(PYTHON),
    "tagged python": template(f"<|call|>{PYTHON}<|/call|>"),
}
TEMPLATES = READABLE | {
    "open think": template(HERMES, prompt="<think>\n"),
    "special think": template(HERMES, prompt="[THINK]"),
    "own think": template(HERMES).replace(
        "{{ m.content }}", "{% if m.thinking %}<hm>{{ m.thinking }}</hm>{% endif %}{{ m.content }}"
    ),
    "not built": template(each_call("<act>{{ c.name }} with {{ c.arguments.items() | list }}")),
    "only told": template("", system="Put calls in <tool_call></tool_call>. "),
    "no results": template(HERMES).replace("m in messages", "m in messages if m.role != 'tool'"),
    "first only": template("<tool_call>{{ calls[0] | tojson }}</tool_call>"),
}
SPECIALS = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|call|>", "<|/call|>", "<|python|>"]
PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]},
    "days": {"type": "integer"},
}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("get_time", "get-date")
]
QUESTION = [{"role": "user", "content": "hi"}]
OSLO = {"name": "get_time", "arguments": {"city": "Oslo"}}
JSON = json.dumps(OSLO)
CALL = f"<tool_call>\n{JSON}\n</tool_call>"


@pytest.fixture(scope="module")
def model_with(tiny, tmp_path_factory):
    @cache
    def make(source):
        folder = tmp_path_factory.mktemp("tools")
        path = str(save_tokenizer(folder, 300, chat_template=TEMPLATES.get(source, source)))
        vocabulary = tokenizers.Tokenizer.from_file(path)
        vocabulary.add_special_tokens(SPECIALS)
        vocabulary.save(path)
        model = from_checkpoint(open_checkpoint(tiny.folder, tokenizer=folder)).resized(8, 2000)
        model.folder = folder
        model.calls = model.chat_request(QUESTION, tools=TOOLS).calls
        return model

    return make


def read(model, text, cut_short=False, stops=()):
    """What is streamed and then finished, for a reply with this text."""
    reply, shown = Reply(model.tokenizer, (), stops, model.calls), ""
    for token in model.tokenizer.encode(text, special=True):
        if reply.push(token):
            break
        shown += reply.take()
    rest, calls = reply.finish(cut_short)
    return shown + rest, [{"name": call.name, "arguments": call.arguments} for call in calls]


def calling(functions):
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def as_written(model, functions):
    """The calls as transformers renders them."""
    theirs = transformers.AutoTokenizer.from_pretrained(model.folder)
    text = theirs.apply_chat_template([*QUESTION, calling(functions)], TOOLS, tokenize=False)
    return text.rpartition("assistant\n")[2].rpartition("<|im_end|>")[0]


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
def test_what_the_template_writes_is_read_back(model_with, form):
    model, rng = model_with(form), random.Random(0)
    for _ in range(12):
        calls = [random_call(rng) for _ in range(1 if form == "bare" else rng.randint(1, 2))]
        assert read(model, as_written(model, calls)) == ("", calls)


def test_qwen3s_own_template(shared, model_with):
    config = json.loads((shared / "configs/hf/qwen3-1.7b/tokenizer_config.json").read_text())
    model = model_with(config["chat_template"])
    assert read(model, as_written(model, [OSLO] * 2)) == ("<think>\n\n</think>", [OSLO] * 2)
    assert read(model, JSON) == (JSON, [])


@pytest.mark.parametrize("form", READABLE)
def test_a_call_that_is_thought_about_or_quoted_is_text(model_with, form):
    model = model_with(form)
    call = as_written(model, [OSLO]).strip()
    for text in (
        f"<think>I could call\n{call}\nbut must ask.</think>Shall I?",
        f"<think>\n{call}",
        f"[THINK]{call}[/THINK]",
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
    thought = f"<think>{call}</think>"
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
        ("json", "<tool_call> is the tag that I'd use.", None, 0),
        ("json", 'The form is: <tool_call>{"name": NAME}</tool_call>.', None, 0),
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
        ("bare", "<|python|>It is noon (in Oslo).", "It is noon (in Oslo).", 0),
        ("args", 'Well [TOOL_CALLS]get_time[ARGS]{"city":"Oslo"}', "Well", 1),
        ("python", '[get_time(city="Oslo")]', "", 1),
        (
            "xml",
            "<tool_call><function=get_time><parameter=city>Oslo</parameter></function></tool_call>",
            "",
            1,
        ),
        ("open think", f"{CALL}\n", None, 0),
        ("open think", f"{CALL}</think>\n{CALL}", f"{CALL}</think>", 1),
        ("special think", CALL, None, 0),
        ("special think", f"Yes.[/THINK]{CALL}", "Yes.", 1),
        ("own think", f"<hm>\n{CALL}\n</hm>", None, 0),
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
        ("json", f"<tool_call>{JSON}", "lacks </tool_call>"),
        ("json", '<tool_call>{"name": "get_time", "arguments": [1]}</tool_call>', "not an object"),
        ("json", 'So: <tool_call> {"name": "get_time", "arguments": {"city": "St.', "not valid"),
        ("json", CALL.replace('"Oslo"', "NaN"), "not JSON values"),
        ("json", f"It looks like this:\n{CALL}\nShall I?", "only an example"),
        ("json", "<tool_call><function=get_time></function></tool_call>", "JSON is not valid"),
        ("bare", "<|python|>print(1)", "JSON is not valid"),
        ("python", '[get_time("Oslo")]', "argument's name"),
        ("python", "[get_time(city=input())]", "not a literal"),
        ("not built", "<act>get_time with []", "not one that ane-llama reads"),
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
        ids = iter(model.tokenizer.encode(text + "<|im_end|>", special=True))
        monkeypatch.setattr(Sampler, "__call__", lambda *_: next(ids))
        return list(model.chat_stream(QUESTION, tools=TOOLS, speculation=False, **options))

    fragments = reply_with(f"<think>1 < [2]</think>Yes.\n{CALL}\n{CALL}")
    assert "".join(fragments) == "<think>1 < [2]</think>Yes."
    assert max(map(len, fragments)) <= 3
    first, second = model.last.tool_calls
    assert first["function"] == second["function"] == OSLO and first["id"] != second["id"]

    n_steps = len(model.tokenizer.encode(f"Yes.\n{CALL}\n{CALL}")) - 20
    assert "".join(reply_with(f"Yes.\n{CALL}\n{CALL}", n_steps=n_steps)) == "Yes."
    assert (model.last.tool_calls, model.last.stop_reason) == ([], "n_steps")
    with pytest.raises(UnreadableCall):
        reply_with("<tool_call>{")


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
