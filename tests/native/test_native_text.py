"""The C++ tokenizers and chat format, against published ids and against Python's."""

import json
import random
import shutil

import family_tokenizers
import pytest
from native.probe import Refusal
from tiny_models import CHAT_TEMPLATE, save_tokenizer
from tokenizer_folders import FRAGMENTS, save_digit_splitting_tokenizer, write_folder

from ane_llama.tokenizers import TextStream, load_tokenizer
from ane_llama.tokenizers.turn_format import turn_format

CHATML = CHAT_TEMPLATE.replace("m.content", "%s").replace("{%", "{%%").replace("%}", "%%}")
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nHi<|im_end|>{% endif %}"
TEMPLATES = {
    "chatml": CHAT_TEMPLATE,
    "default system": DEFAULT_SYSTEM + CHAT_TEMPLATE,
    "trimmed and dated": "{{ strftime_now('%b %Y, 100%%') }}" + CHATML % "m.content | trim",
}


def used(probe, path):
    """Loads the tokenizer on both sides, and returns Python's."""
    tokenizer = load_tokenizer(path)
    probe.use(tokenizer)
    return tokenizer


def conversation(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(3) + ["user"]
    return [
        {"role": role, "content": "".join(rng.choices(FRAGMENTS, k=rng.randrange(5)))}
        for role in roles
    ]


def native_chat(probe, tokenizer, messages, stored=None):
    stored = stored or turn_format(tokenizer.chat_template)
    ids, (pinned, history) = probe("chat", stored, {"messages": messages})
    return ids, pinned, history


def assert_chats_agree(probe, tokenizer, count=25):
    rng, stored = random.Random(0), turn_format(tokenizer.chat_template)
    for messages in (conversation(rng) for _ in range(count)):
        ids, pinned = tokenizer.chat_template.encode(messages)
        expected = ids, pinned, tokenizer.chat_template.history_length(ids, messages)
        assert native_chat(probe, tokenizer, messages, stored) == expected, messages


@pytest.mark.parametrize(
    ("name", "kind"), [("llama2", "spm"), ("llama2-hf", "spm"), ("llama3", "bpe")]
)
def test_published_cases(probe, shared, name, kind):
    stem = f"vectors/ggml-vocab-llama-{kind}.gguf"
    tokenizer = load_tokenizer(shared / "tokenizers" / name)
    texts = (shared / f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    assert set(probe.use(tokenizer)) == set(tokenizer.stop_ids) and len(texts) == 46
    for text, line in zip(texts, (shared / f"{stem}.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert probe.encode(text) == [tokenizer.bos_id, *ids]
        assert probe.decode(ids) == text


def assert_texts_agree(probe, tokenizer, rng, fragments):
    assert set(probe.use(tokenizer)) == set(tokenizer.stop_ids)
    for _ in range(40):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 7)))
        prompt = tokenizer.encode_prompt(text)
        assert probe.encode(text) == prompt, text
        ids = rng.choices(range(tokenizer.vocab_size + 2), k=12)  # broken UTF-8 too
        stream = TextStream(tokenizer, prompt)
        assert probe.decode(ids, prompt) == "".join(map(stream.push, ids)) + stream.flush(), ids


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_folder_gives_pythons_ids_and_text(probe, tmp_path, spm, seed):
    rng = random.Random(seed)
    write_folder(tmp_path, rng, spm)
    tokenizer = load_tokenizer(tmp_path)
    assert_texts_agree(probe, tokenizer, rng, FRAGMENTS)
    if seed < 10:
        assert_chats_agree(probe, tokenizer, 5)


@pytest.mark.parametrize(("family", "form"), family_tokenizers.CASES)
def test_a_familys_folder_gives_pythons_ids_and_text(probe, tmp_path, family, form):
    family_tokenizers.write(tmp_path, family, form)
    tokenizer = load_tokenizer(tmp_path)
    fragments = family_tokenizers.fragments(tokenizer.added_names().values())
    assert_texts_agree(probe, tokenizer, random.Random(0), fragments)


def test_a_step_of_the_file_that_the_class_drops_is_kept(probe, tmp_path):
    theirs = save_digit_splitting_tokenizer(tmp_path)
    probe.use(load_tokenizer(tmp_path))
    assert probe.encode("x =  12") == theirs.encode("x =  12").ids


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_gives_the_templates_ids(probe, tmp_path, name, bos):
    tokenizer = used(probe, save_tokenizer(tmp_path, bos=bos, chat_template=TEMPLATES[name]))
    assert_chats_agree(probe, tokenizer)


def test_metas_dialog(probe, shared, tmp_path):
    shutil.copy(shared / "tokenizers/llama3/tokenizer.model", tmp_path)
    shutil.copy(shared / "configs/hf/llama3-8b/tokenizer_config.json", tmp_path)
    dialog = json.loads((shared / "vectors/llama3_meta_ids.json").read_text())["dialog"]
    tokenizer = used(probe, tmp_path)
    assert native_chat(probe, tokenizer, dialog["messages"])[:2] == (dialog["ids"], 12)


def test_qwen3s_template_is_followed_and_its_special_rules_are_refused(probe, shared, tmp_path):
    config = json.loads((shared / "configs/hf/qwen3-1.7b/tokenizer_config.json").read_text())
    tokenizer = used(probe, save_tokenizer(tmp_path, chat_template=config["chat_template"]))
    assert_chats_agree(probe, tokenizer)
    user = {"role": "user", "content": "Hi"}
    with pytest.raises(Refusal, match="</think> in a"):
        native_chat(
            probe, tokenizer, [user, {"role": "assistant", "content": "<think>a</think>b"}, user]
        )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (CHATML % "m.content | upper", "changes the text"),
        (CHATML % "m.content ~ loop.revindex", "cannot give the chat template a"),
        ("{{ messages[-1].content }}", "cannot give the chat template a system"),
        (CHATML % "m.content.rstrip()", "white space"),
    ],
)
def test_a_template_that_does_more_is_refused_and_never_guessed(probe, tmp_path, source, words):
    tokenizer = used(probe, save_tokenizer(tmp_path, chat_template=source))
    messages = [
        {"role": role, "content": "a "}
        for role in ("system", "user", "assistant", "user", "assistant", "user")
    ]
    with pytest.raises(Refusal, match=words):
        native_chat(probe, tokenizer, messages)


def test_export_says_when_it_cannot_store_a_template(cli, tiny, tmp_path):
    save_tokenizer(tmp_path, chat_template=CHATML % "m.content | upper")
    result = cli("export", "-c", tiny.folder, "-t", tmp_path, "-n", tmp_path / "m.pte")
    assert "only plain prompts" in result.err
