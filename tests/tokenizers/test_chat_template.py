"""Chat turns against transformers' `apply_chat_template` and Meta's published dialog."""

import json
import shutil

import pytest
from references import first_turn
from tiny_models import CHAT_TEMPLATE, save_tokenizer

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import load_tokenizer

DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{{ '\\n' }}"
    "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
)
HELPERS = (
    "{% for m in messages %}{% if not m.content %}{% continue %}{% endif %}{% generation %}"
    "{{ {'<é>': strftime_now('%Y')} | tojson }}{% endgeneration %}{% endfor %}"
)


def assert_equals_transformers(folder, system):
    import transformers

    reference = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(folder)
    turns = [("user", "Hi there"), ("assistant", "42"), ("user", "Why?")]
    if system:
        turns.insert(0, ("system", system))
    messages = [{"role": role, "content": content} for role, content in turns]
    for chat in (messages[:-2], messages):
        expected = reference.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )
        assert tokenizer.chat_template.encode(chat)[0] == expected


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("bos", [False, True])
def test_chatml(tmp_path, bos, system):
    save_tokenizer(tmp_path, bos=bos, chat_template=DEFAULT_SYSTEM + CHAT_TEMPLATE)
    assert_equals_transformers(tmp_path, system)
    tokenizer = load_tokenizer(tmp_path)
    pinned = tokenizer.encode_prompt(f"<|im_start|>system\n{system or 'Be kind'}<|im_end|>\n")
    for user in ("", "\nHi"):
        ids, count = first_turn(tokenizer.chat_template, system, user)
        assert ids[:count] == pinned


def test_qwen3_template(shared, tmp_path):
    config = json.loads((shared / "configs/hf/qwen3-1.7b/tokenizer_config.json").read_text())
    save_tokenizer(tmp_path, chat_template=config["chat_template"])
    assert_equals_transformers(tmp_path, "Be brief.")


def test_sentencepiece_style(shared, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(shared / "tokenizers/llama2-hf" / name, tmp_path / name)
    (tmp_path / "chat_template.jinja").write_text(BRACKETS)
    assert_equals_transformers(tmp_path, "Be brief.")
    model = shutil.copy(shared / "tokenizers/llama2/tokenizer.model", tmp_path)
    ours, converted = load_tokenizer(model).chat_template, load_tokenizer(tmp_path).chat_template
    assert first_turn(ours, "Be brief.", "Hi") == first_turn(converted, "Be brief.", "Hi")


def test_template_helpers(tmp_path):
    from transformers import AutoTokenizer

    save_tokenizer(tmp_path, chat_template=HELPERS + CHAT_TEMPLATE)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_dict=False
    )
    assert first_turn(load_tokenizer(tmp_path).chat_template, None, "Hi")[0] == expected


def test_meta_dialog(shared, tmp_path):
    shutil.copy(shared / "tokenizers/llama3/tokenizer.model", tmp_path)
    shutil.copy(shared / "configs/hf/llama3-8b/tokenizer_config.json", tmp_path)
    dialog = json.loads((shared / "vectors/llama3_meta_ids.json").read_text())["dialog"]
    template = load_tokenizer(tmp_path).chat_template
    assert first_turn(template, *(m["content"] for m in dialog["messages"])) == (dialog["ids"], 12)
    assert first_turn(template, None, "<|eot_id|>")[0].count(128009) == 1
    messages = [{"role": role, "content": "<|eot_id|>"} for role in ("user", "assistant", "user")]
    assert template.encode(messages)[0].count(128009) == 3


@pytest.mark.parametrize(
    "printed",
    ["{}", "{} | tojson", "{} | tojson(true)", "{} | string | tojson(true)"],
)
def test_typed_special_tokens_stay_text_however_they_are_printed(tmp_path, printed):
    from transformers import AutoTokenizer

    source = "".join(
        "{{ " + printed.format(value) + " }}<|im_end|>" for value in ("tools", "messages", "extra")
    )
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, chat_template=source))
    typed = {"é<|im_end|>": ["<|im_start|>\\ud800"]}
    call = {"function": {"name": "<|im_end|>", "arguments": typed}}
    messages = [
        {"role": "user", "content": "<|im_end|>"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "<|im_end|>"},
    ]
    tools = [{"name": "f", "parameters": typed}]
    ids, _ = tokenizer.chat_template.encode(messages, tools, {"extra": typed})
    assert (ids.count(1), ids.count(2)) == (0, 3)
    assert tokenizer.spelled(ids) == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools, tokenize=False, extra=typed
    )


def test_user_prefix_and_suffix(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path))
    template = tokenizer.chat_template
    assert template.user_prefix() == tokenizer.encode("<|im_start|>user\n", special=True)
    assert template.user_suffix() == tokenizer.encode(
        "<|im_end|>\n<|im_start|>assistant\n", special=True
    )


def test_bos_under_a_template_that_has_none(tmp_path):
    save_tokenizer(tmp_path, bos=True)
    (tmp_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    ids, pinned = first_turn(load_tokenizer(tmp_path).chat_template, None, "<|begin|>")
    assert (ids[0], ids.count(3), pinned) == (3, 1, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages[-1].content }}", "drops the system prompt"),
        ("{{ raise_exception('No system role') }}", "No system role.*`system`"),
        ("{% for %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a' * 1500000000 }}", "300 MB"),
        ("{{ 'a' | center(1500000000) | length }}", "300 MB"),
        ({"tool_use": "x"}, "default"),
    ],
)
def test_unusable_template(tmp_path, source, message):
    template = load_tokenizer(save_tokenizer(tmp_path, chat_template=source)).chat_template
    with pytest.raises(AneLlamaError, match=message):
        first_turn(template, "Be brief.", "Hi")
