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
from ane_llama.errors import AneLlamaError
from ane_llama.runtime.reply import Reply
from ane_llama.tokenizers import TextStream, load_tokenizer
from ane_llama.tokenizers.text import PASSAGE

DROPS_THOUGHTS = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]") + (
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}<|im_end|>{% endfor %}"
)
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


def eager(tiny, cache_size=40, tokenizer=None):
    return from_checkpoint(open_checkpoint(tiny.folder, tokenizer=tokenizer)).resized(8, cache_size)


def turn(role, content):
    return {"role": role, "content": content}


def test_ten_turns_feed_only_their_new_tokens_and_pin_the_system_prompt(tiny):
    model, messages, held = eager(tiny), [turn("system", "be kind")], 0
    pinned = model.tokenizer.encode("<|im_start|>system\nbe kind<|im_end|>\n", special=True)
    for index in range(10):
        messages.append(turn("user", f"and <|im_end|> {index}"))
        messages.append(turn("assistant", model.chat(messages, temperature=0, n_steps=4)))
        last = model.last
        assert last.reused_tokens >= held and last.prompt_token_ids.count(2) == 2 * index + 2
        held, ids = len(last.prompt_token_ids), last.prompt_token_ids + last.token_ids
        assert (
            hf_logits(tiny.model, ids, 40, len(pinned))[held - 1 : -1].argmax(1).tolist()
            == last.token_ids
        )
    assert (
        model.session.manager.slot_positions[: len(pinned)].tolist() == list(range(len(pinned)))
        and held > 300
    )


def test_an_edit_a_retry_and_an_abandoned_stream_give_a_fresh_models_reply(tiny):
    model, options = eager(tiny), {"seed": 1, "n_steps": 50}
    long = [turn("user", PASSAGE[:70]), turn("assistant", "so"), turn("user", "then the tin")]
    edited = [*long[:2], turn("user", "then a hat")]
    for messages in (
        long,
        long,
        edited,
        [turn("system", "be kind"), *edited],
        [turn("user", "hi"), *edited[1:]],
        long,
    ):
        assert model.chat(messages, **options) == eager(tiny).chat(messages, **options)
        abandoned = model.chat_stream(messages, seed=2)
        assert (
            list(islice(abandoned, 9))
            and model.last.reused_tokens == len(model.last.prompt_token_ids) - 1
        )
    for prompt in (PASSAGE[:90], PASSAGE[:80] + "?"):
        assert model.generate(prompt, **options) == eager(tiny).generate(prompt, **options)
    assert model.last.reused_tokens > 40


@pytest.mark.parametrize(
    ("template", "variables"), [(DROPS_THOUGHTS, {"enable_thinking": False}), (MOVES_SYSTEM, {})]
)
def test_templates_that_change_earlier_text(tiny, tmp_path, template, variables):
    save_tokenizer(tmp_path, chat_template=template)
    model, theirs = (
        eager(tiny, tokenizer=tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    messages, options = (
        [turn("system", "be kind")],
        {"seed": 0, "n_steps": 9, "chat_template_kwargs": variables},
    )
    for text in ("one", "two", "three"):
        messages.append(turn("user", text))
        reply = model.chat(messages, **options)
        expected = theirs.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **variables
        )
        assert model.last.prompt_token_ids == expected and reply == eager(
            tiny, tokenizer=tmp_path
        ).chat(messages, **options)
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
    model, options, rng = (
        eager(tiny),
        {"seed": 4, "n_steps": 40, "repetition_penalty": 1.3, "min_p": 0.1},
        random.Random(0),
    )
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
    model = eager(tiny)
    for seed in range(6):
        options = {"json_schema": SCHEMA, "seed": seed, "temperature": 1.0}
        text, drafted = model.chat([turn("user", "hi")], **options), model.last
        jsonschema.validate(json.loads(text), SCHEMA)
        assert model.chat([turn("user", "hi")], speculation=False, **options) == text
        assert (
            drafted.stop_reason == "stop_token"
            and 2.5 * drafted.decode_calls < model.last.decode_calls
        )


def test_a_schema_under_sentencepiece(shared):
    model = from_checkpoint(open_checkpoint(shared / "stories260K/stories260K.pt"))
    for schema in (SCHEMA, {"type": "integer", "minimum": 10, "maximum": 500}):
        jsonschema.validate(json.loads(model.generate("Once", json_schema=schema, seed=0)), schema)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {
                "json_schema": {
                    "type": "array",
                    "uniqueItems": True,
                    "x-guidance": {"lenient": True},
                }
            },
            "uniqueItems",
        ),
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


CALL = '{"name": "f", "arguments": {"x": "}"}}'


@pytest.mark.parametrize(
    ("text", "shown", "count"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Let me see.",
            2,
        ),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"```json\n{CALL}\n```", "", 1),
        *(
            (text, text, 0)
            for text in (
                "a < b [1] {x} ",
                CALL.replace('"f"', '"g"'),
                CALL[:-1],
                '{"name": "f", "age": 3}',
            )
        ),
    ],
)
def test_tool_calls_in_each_familys_form(tiny, text, shown, count):
    tokenizer = load_tokenizer(tiny.folder)
    reply = Reply(TextStream(tokenizer, ()), (), {"f"})
    streamed = "".join(reply.push(token) or reply.take() for token in tokenizer.encode(text))
    rest, calls = reply.finish(0)
    assert (streamed + rest, [call["function"] for call in calls]) == (
        shown,
        [json.loads(CALL)] * count,
    )
    assert len({call["id"] for call in calls}) == count


def test_run_takes_a_prompt_file_a_schema_and_stops(cli, refused, fp32_pte, tmp_path, monkeypatch):
    (prompt := tmp_path / "p.txt").write_text("\ufeff<html>\nthe é\n")
    (schema := tmp_path / "s.json").write_text('{"enum": ["one; two"]}')
    run = ("run", "-m", fp32_pte, "--json_schema", schema)
    assert cli(*run, "--prompt_file", prompt).out == '<html>\nthe é\n"one; two"\n'
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the")))
    result = cli(*run, "--prompt_file", "-", "--stop", "zz", "--stop", "; t", "--json").json
    assert (result["text"], result["stop_reason"]) == ('"one', "stop_text")
    assert "not allowed with" in refused(*run, "--prompt_file", prompt, "--prompt", "a")
    prompt.write_text("the", "utf-16")
    assert "UTF-8" in refused(*run, "--prompt_file", prompt)
