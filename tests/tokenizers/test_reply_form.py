"""The stored form of calls and results, put together as the contract says, against transformers."""

import json

import pytest
from conftest import RELEASED
from scripted import QUESTION, READABLE, TEMPLATES, save_with_template, theirs
from tiny_models import CHAT_TEMPLATE, save_tokenizer

import ane_llama
from ane_llama.pte.container import read_contents
from ane_llama.tokenizers import load_tokenizer, unpack_tokenizer
from ane_llama.tokenizers.reply_form import ReplyForm
from ane_llama.tokenizers.turn_format import turn_format

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def stored_form(folder):
    return json.loads(json.dumps(turn_format(load_tokenizer(folder).chat_template)))["reply"]


def written(form, arguments):
    pairs = [f"{key}{form['after_key']}{n}{form['after_value']}" for key, n in arguments.items()]
    if not pairs:
        return "f" + form["no_arguments"]
    return f"f{form['before_key']}{form['between_arguments'].join(pairs)}{form['after_arguments']}"


@pytest.mark.parametrize("name", READABLE)
def test_the_stored_texts_give_what_the_template_does(tmp_path, name):
    stored = stored_form(save_with_template(tmp_path, name))
    assert (
        ReplyForm.from_json(stored | {"later": 1})
        == load_tokenizer(tmp_path).chat_template.reply_form()
    )
    form, results = stored["calls"][0], stored["results"]
    calls = [{"a": 1, "b": 2, "c": 3}] + ([{}, {"a": 4}] if form["between_calls"] else [])
    text = (form["between_calls"] or "").join(written(form, arguments) for arguments in calls)
    text = form["opening"] + text + form["closing"]
    text += results["before"] + results["between"].join(["noon"] * len(calls)) + results["after"]

    functions = [{"function": {"name": "f", "arguments": arguments}} for arguments in calls]
    messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": functions}]
    messages += [{"role": "tool", "content": "noon"}] * len(calls)
    rendered = theirs(tmp_path).apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert rendered.partition("assistant\n")[2].lstrip() == text
    assert stored["end_tag"] == ("<|result|>" if name == "tagged values" else "")


def test_a_template_named_tool_use_shows_the_calls(tmp_path):
    named = {"default": CHAT_TEMPLATE, "tool_use": TEMPLATES["xml"]}
    save_tokenizer(tmp_path, chat_template=[{"name": k, "template": v} for k, v in named.items()])
    assert [form["opening"] for form in stored_form(tmp_path)["calls"]] == [
        "<tool_call>\n<function="
    ]


def test_a_variable_may_choose_the_form(tmp_path):
    source = "{% if xml %}" + TEMPLATES["xml"] + "{% else %}" + TEMPLATES["json"] + "{% endif %}"
    template = load_tokenizer(save_tokenizer(tmp_path, chat_template=source)).chat_template
    styles = [template.reply_form(given).calls[0].values for given in (None, {"xml": True})]
    assert styles == ["json", "text"]


def test_a_file_carries_its_form(fp32_pte, tiny):
    stored = ane_llama.load(fp32_pte).chat_template.stored_form
    assert stored == load_tokenizer(tiny.folder).chat_template.reply_form()


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pte")), ids=lambda path: path.stem)
def test_a_released_file_works_its_form_out(tmp_path, path):
    own = unpack_tokenizer(read_contents(path).tokenizer)
    save_tokenizer(
        tmp_path,
        own.vocab_size,
        chat_template=TEMPLATES["python"].replace("<|im_start|>{{ m.role }}\n", ""),
    )
    model = ane_llama.load(path, tokenizer=tmp_path)
    model.chat([{"role": "user", "content": "a"}], tools=TOOLS, tool_choice="required", n_steps=20)
    assert model.tokenizer.decode(model.last.token_ids) == "[f()]"
    assert model.last.tool_calls[0]["function"] == {"name": "f", "arguments": {}}
