"""Chat from Python: the cache is reused, and the result is always a fresh model's."""

import io
import json
import random
from itertools import islice

import jsonschema
import pytest
import transformers
from references import hf_logits
from tiny_models import CHAT_TEMPLATE, save_tokenizer

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.errors import AneLlamaError, TooLong
from ane_llama.runtime.reply import Reply
from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers.text import PASSAGE

DROPS_THOUGHTS = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]") + (
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>"
    "{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}<|im_end|>{% endfor %}"
)
LENIENT = {"x-guidance": {"lenient": True}}
SCHEMA = {
    "type": "object",
    "properties": {
        "temperature_unit": {"enum": ["celsius", "fahrenheit"]},
        "readings": {
            "type": "array",
            "items": {"type": "integer", "minimum": -9, "maximum": 99},
            "maxItems": 3,
        },
        "note é": {"type": "string", "maxLength": 4},
    },
    "required": ["temperature_unit", "readings", "note é"],
    "additionalProperties": False,
}


def eager(tiny, cache_size=64, tokenizer=None):
    return from_checkpoint(open_checkpoint(tiny.folder, tokenizer=tokenizer)).resized(8, cache_size)


def turn(role, content):
    return {"role": role, "content": content}


def test_ten_turns_feed_only_their_new_tokens_and_pin_the_system_prompt(tiny):
    model, messages, held = eager(tiny), [turn("system", "be kind")], 0
    pinned = len(model.tokenizer.encode("<|im_start|>system\nbe kind<|im_end|>\n", special=True))
    for index in range(10):
        messages.append(turn("user", f"and <|im_end|> {index}"))
        messages.append(turn("assistant", model.chat(messages, temperature=0, n_steps=4)))
        prompt, new = model.last.prompt_token_ids, model.last.token_ids
        assert model.last.reused_tokens >= held and prompt.count(2) == 2 * index + 2
        held = len(prompt)
        logits = hf_logits(tiny.model, prompt + new, 64, pinned)
        assert logits[held - 1 : -1].argmax(1).tolist() == new
    assert model.session.manager.slot_positions[:pinned].tolist() == list(range(pinned))
    assert held > 300


def test_an_edit_a_retry_and_an_abandoned_stream_give_a_fresh_models_reply(tiny):
    model, options = eager(tiny), {"seed": 1, "n_steps": 50}
    long = [turn("user", PASSAGE[:70]), turn("assistant", "so"), turn("user", "then the tin")]
    edited = [*long[:2], turn("user", "then a hat")]
    with_system = [turn("system", "be kind"), *edited]
    other_start = [turn("user", "hi"), *edited[1:]]
    for messages in (long, long, edited, with_system, other_start, long):
        assert model.chat(messages, **options) == eager(tiny).chat(messages, **options)
        abandoned = model.chat_stream(messages, seed=2, n_steps=50)
        assert list(islice(abandoned, 9))
        assert model.last.reused_tokens == len(model.last.prompt_token_ids) - 1
    for prompt in (PASSAGE[:90], PASSAGE[:80] + "?"):
        assert model.generate(prompt, **options) == eager(tiny).generate(prompt, **options)
    assert model.last.reused_tokens > 40


@pytest.mark.parametrize(
    ("template", "variables"), [(DROPS_THOUGHTS, {"enable_thinking": False}), (MOVES_SYSTEM, {})]
)
def test_templates_that_change_earlier_text(tiny, tmp_path, template, variables):
    save_tokenizer(tmp_path, chat_template=template)
    model = eager(tiny, tokenizer=tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [turn("system", "be kind")]
    options = {"seed": 0, "n_steps": 9, "chat_template_kwargs": variables}
    for text in ("one", "two", "three"):
        messages.append(turn("user", text))
        reply = model.chat(messages, **options)
        assert model.last.prompt_token_ids == theirs.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **variables
        )
        assert reply == eager(tiny, tokenizer=tmp_path).chat(messages, **options)
        messages.append(turn("assistant", f"<think>hm</think>{reply}"))


def test_a_template_that_cannot_do_without_tools(tiny, tmp_path):
    named = {
        "default": CHAT_TEMPLATE,
        "tool_use": "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + CHAT_TEMPLATE,
    }
    save_tokenizer(
        tmp_path, chat_template=[{"name": name, "template": text} for name, text in named.items()]
    )
    tools, messages = [{"type": "function", "function": {"name": "é"}}], [turn("user", "hi")]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False
    )
    assert eager(tiny, 200, tmp_path).chat_request(messages, tools=tools).ids == expected


@pytest.mark.parametrize("speculation", [True, False])
def test_a_stop_text_cuts_where_plain_search_would_and_is_never_shown(tiny, speculation):
    model, rng = eager(tiny), random.Random(0)
    options = {"seed": 4, "n_steps": 40, "repetition_penalty": 1.3, "min_p": 0.1}
    whole, ids = model.generate("the", speculation=False, **options), model.last.token_ids
    for _ in range(8):
        start = rng.randrange(len(whole) - 6)
        stop = whole[start : start + rng.randrange(2, 6)]
        shown = "".join(
            model.stream("the", stop=[stop, whole[:3] + "\n\n"], speculation=speculation, **options)
        )
        assert (shown, model.last.stop_reason) == (whole[: whole.index(stop)], "stop_text")
        assert model.last.token_ids == ids[: len(model.last.token_ids)]
    assert model.generate("the", stop=whole[-2:] + "never", **options) == whole


def test_a_schema_holds_and_forced_tokens_cost_no_call(tiny):
    model = eager(tiny, 128)
    for seed in range(6):
        options = {"json_schema": SCHEMA, "seed": seed, "temperature": 1.0}
        text, drafted = model.chat([turn("user", "hi")], **options), model.last
        jsonschema.validate(json.loads(text), SCHEMA)
        assert model.chat([turn("user", "hi")], speculation=False, **options) == text
        assert drafted.stop_reason == "stop_token"
        assert 2.5 * drafted.decode_calls < model.last.decode_calls


def test_a_schema_under_sentencepiece(shared):
    model = from_checkpoint(open_checkpoint(shared / "stories260K/stories260K.pt"))
    for schema in (SCHEMA, {"type": "integer", "minimum": 10, "maximum": 500}):
        jsonschema.validate(json.loads(model.generate("Once", json_schema=schema, seed=0)), schema)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": LENIENT | {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": "{}"}, "JSON object"),
        ({"stop": ["a", ""]}, "`stop`"),
        ({"min_p": 2}, "`min_p`"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no place for `tools`"),
        ({"tools": [3]}, "`tools` must"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "does not use it"),
        ({"chat_template_kwargs": {"messages": []}}, "set here"),
        ({"messages": []}, "one or more"),
        ({"messages": [{"role": "user"}]}, "message 0"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "images"),
    ],
)
def test_refused_before_generating(tiny, options, words):
    model = eager(tiny)
    with pytest.raises(AneLlamaError, match=words):
        model.chat_stream(**{"messages": [turn("user", "hi")]} | options)
    assert "session" not in vars(model)


def test_a_stop_text_may_hold_a_special_token(tiny):
    tokenizer = load_tokenizer(tiny.folder)

    def until(*stops):
        reply, shown = Reply(tokenizer, stops=stops), ""
        for token in tokenizer.encode("a<|im_start|>b\n<|im_start|>user c", special=True):
            if reply.push(token):
                break
            shown += reply.take().text
        return shown + reply.finish()[0].text

    assert until("<|im_start|>") == "a"
    assert until("<|im_start|>user") == "ab\n"
    assert until("\n<|im_start|>") == "ab"
    assert until("ab") == ""
    assert until("start", "<", "<|im_start|>x") == "ab\nuser c"


def held_positions(manager):
    return set(manager.slot_positions.tolist())


@pytest.mark.parametrize("with_result", [False, True])
def test_a_reply_goes_on_until_it_would_evict_its_question(tiny, with_result):
    model = eager(tiny, 96)
    history = [turn("system", "be kind"), turn("user", PASSAGE[:150]), turn("assistant", "so")]
    question = [turn("user", "and then?")]
    if with_result:
        question += [turn("assistant", "look"), turn("tool", "noon")]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny.folder)
    text = theirs.apply_chat_template(history, tokenize=False).removesuffix("<|im_end|>\n")
    start = len(theirs.encode(text))
    pinned = len(theirs.apply_chat_template(history[:1], return_dict=False))

    model.chat(history + question, temperature=0)
    result = model.last
    length = len(result.prompt_token_ids) + len(result.token_ids)
    assert (result.stop_reason, length - start) == ("n_steps", 96 - pinned)
    assert start in held_positions(model.session.manager)
    assert result.evicted_tokens == length - 1 - 96

    model.chat(history + question, temperature=0, n_steps=len(result.token_ids) + 2)
    assert start not in held_positions(model.session.manager)


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
def test_a_last_turn_that_cannot_fit_is_refused_and_the_model_stays_usable(tiny, eviction):
    model = eager(tiny).resized(8, 120, eviction=eviction)
    short = [turn("user", "#" * 60)]
    before = model.chat(short, temperature=0)
    assert (model.last.stop_reason, model.last.evicted_tokens) == ("n_steps", 0)
    for messages in (
        [turn("user", "#" * 120)],
        [turn("user", "hi"), turn("assistant", "look"), turn("tool", "#" * 100)],
    ):
        with pytest.raises(TooLong, match=r"last turn has 1\d\d tokens.* 4 pinned.* of 120"):
            model.chat(messages, n_steps=1)
    assert model.chat(short, temperature=0) == before


def test_keydiff_is_sure_of_only_the_latest_quarter_once_the_cache_is_full(tiny):
    model = eager(tiny).resized(8, 124, eviction="keydiff")
    history = [turn("user", "#" * 130), turn("assistant", "so")]
    with pytest.raises(TooLong, match=r"sure to hold 30.*eviction=sinks"):
        model.chat([*history, turn("user", "#" * 30)])
    model.chat([*history, turn("user", "#")], temperature=0)
    question = "<|im_end|>\n<|im_start|>user\n#<|im_end|>\n<|im_start|>assistant\n"
    assert len(model.last.token_ids) == 30 - len(model.tokenizer.encode(question, special=True))
    assert model.last.evicted_tokens > 0


def test_the_chat_command_goes_on_after_a_refusal_and_notes_a_cut(cli, fp32_pte, monkeypatch):
    def chat(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return cli("chat", "-m", fp32_pte, "--temperature", 0, *flags)

    alone, after_refusal = chat("hello\n"), chat("#" * 60 + "\nhello\n")
    assert (after_refusal.status, after_refusal.out) == (2, alone.out)
    assert "the last turn has" in after_refusal.err and "--cache_size" in after_refusal.err
    assert alone.status == 0 and "The reply was cut" in alone.err
    asked_for = chat("hello\n", "--n_steps", 60)
    assert "was cut" not in asked_for.err and "evicted" in asked_for.err


def test_run_takes_a_prompt_file_a_schema_and_stops(cli, refused, fp32_pte, tmp_path, monkeypatch):
    prompt, schema = tmp_path / "p.txt", tmp_path / "s.json"
    prompt.write_text("\ufeff<html>\nthe é\n")
    schema.write_text('{"enum": ["one; two"]}')
    run = ("run", "-m", fp32_pte, "--json_schema", schema)
    assert cli(*run, "--prompt_file", prompt).out == '<html>\nthe é\n"one; two"\n'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the")))
    result = cli(*run, "--prompt_file", "-", "--stop", "zz", "--stop", "; t", "--json").json
    assert (result["text"], result["stop_reason"]) == ('"one', "stop_text")
    assert "not allowed with" in refused(*run, "--prompt_file", prompt, "--prompt", "a")
    prompt.write_text("the", "utf-16")
    assert "UTF-8" in refused(*run, "--prompt_file", prompt)
