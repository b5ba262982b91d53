"""Folders as fine-tunes save them, generated at random, against AutoTokenizer."""

import io
import itertools
import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from references import first_turn
from tiny_models import save_tokenizer
from tokenizers import AddedToken, normalizers, pre_tokenizers

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import load_tokenizer, unpack_tokenizer
from ane_llama.tokenizers.text import PASSAGE

WORDS = ["zorp", "<|im_end|>", "<tool>", "zor", "New York", "the"]
FRAGMENTS = [
    *WORDS,
    "Hi",
    " ",
    " ",
    "\n",
    "\n\n",
    "12",
    " dog",
    "é",
    "e\u0301",
    "🦙",
    "'s",
    ".",
    "<s>",
    "</s>",
    "<|endoftext|>",
]
TEMPLATE = "{% for m in messages %}<tool>{{ m.role }}\n{{ m.content }}{{ eos_token }} {% endfor %}{{ unk_token }}"


@pytest.fixture(scope="module")
def spm():
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    like_llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.split(". ")), model_writer=model, **options, **like_llama
    )
    return model.getvalue()


def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def write_vocabulary(folder, rng, spm):
    """One of the formats. Returns its classes, and a `tokenizers` model if it is to be saved as tokenizer.json."""
    form = rng.choice(["model", "model", "prepend", "metaspace", "bytes", "bytes", "merges"])
    if form in ("bytes", "merges"):
        model = tokenizers.Tokenizer.from_file(str(save_tokenizer(folder / "base", 700)))
        if form == "merges":
            model.model.save(str(folder))
            return ["GPT2Tokenizer", "Qwen2Tokenizer"], None
        if rng.random() < 0.5:
            model.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), model.pre_tokenizer])
        return ["GPT2Tokenizer", "Qwen2TokenizerFast", "PreTrainedTokenizerFast", "LlamaTokenizerFast"], model
    classes = ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"]
    (folder / "tokenizer.model").write_bytes(spm)
    if form == "model":
        return classes, None
    model = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    if form == "prepend":
        model.pre_tokenizer = None
        model.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return classes, model


def write_folder(folder, rng, spm):
    classes, model = write_vocabulary(folder, rng, spm)
    config = {"tokenizer_class": rng.choice(classes), "chat_template": TEMPLATE}
    config |= {key: rng.random() < 0.5 for key in ("legacy", "add_prefix_space") if rng.random() < 0.6}
    families = ["llama", "mistral"] if "Llama" in classes[0] else ["llama", "qwen2", "qwen3"]
    (folder / "config.json").write_text(json.dumps({"model_type": rng.choice(families)}))
    added = {}
    for word in rng.sample(WORDS[:-1], rng.randrange(5)):
        flags = {flag: rng.random() < 0.25 for flag in ("lstrip", "rstrip", "single_word", "special")}
        added[word] = {
            "content": word,
            "normalized": not flags["special"] and word != "<|im_end|>" and rng.random() < 0.5,
        } | flags
    ids = dict(zip(added, itertools.count(400 if "Llama" in classes[0] else 700)))
    named = {"eos_token": rng.choice(["<|im_end|>", "</s>"]), "pad_token": "<pad>", "unk_token": "<unk>"}
    if model:
        model.add_tokens([AddedToken(**fields) for fields in added.values()])
        model.save(str(folder / "tokenizer.json"))
        ids = {word: model.token_to_id(word) for word in added}
    if rng.random() < 0.5:
        own = model.get_added_tokens_decoder() if model else {}
        listed = {i: token.__getstate__() for i, token in own.items()} | {ids[word]: added[word] for word in added}
        config |= named | {"added_tokens_decoder": listed}
        (folder / "special_tokens_map.json").write_text('{"eos_token": "<stale>"}')
    else:
        (folder / "added_tokens.json").write_text(json.dumps(ids))
        (folder / "special_tokens_map.json").write_text(json.dumps(named))
        config |= {"eos_token": "<stale>"}
    if rng.random() < 0.3:
        config["additional_special_tokens"] = ["<tool>", "<s>", "</s>"]  # transformers forgets those that it lacks
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_folder_gives_transformers_ids_text_and_stop_token(tmp_path, spm, seed):
    write_folder(tmp_path, rng := random.Random(seed), spm)
    theirs, ours = reference(tmp_path), unpack_tokenizer(load_tokenizer(tmp_path).pack())
    assert theirs.eos_token_id in ours.stop_ids
    for _ in range(30):
        # A leading space is the one documented difference, and has its own test.
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 7))).lstrip(" ")
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, special=True) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text
    turn = [{"role": "user", "content": "Hi dog"}]
    expected = theirs.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    assert first_turn(ours.chat_template, None, "Hi dog")[0] == ours.with_bos(expected)


def sentencepiece_folder(folder, spm, **config):
    (folder / "tokenizer.model").write_bytes(spm)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | config))
    return load_tokenizer(folder)


def test_an_added_word_is_printed_and_is_found_in_a_turn(tmp_path, spm):
    added = {"400": {"content": "zorp", "special": False}}
    tokenizer = sentencepiece_folder(tmp_path, spm, added_tokens_decoder=added, chat_template=TEMPLATE)
    assert tokenizer.decode([400, 400]) == "zorpzorp"
    assert first_turn(tokenizer.chat_template, None, "a zorp")[0].count(400) == 1


def test_llama_2_after_a_typed_bos_and_before_a_typed_space(shared):
    tokenizer = load_tokenizer(shared / "tokenizers/llama2-hf")
    assert (
        tokenizer.encode_prompt("<s>Hi")
        == reference(shared / "tokenizers/llama2-hf").encode("Hi<s>Hi")[-2:]
        == [1, 18567]
    )
    assert tokenizer.encode_prompt(" Hi") == [1, 29871, 6324]  # as SentencePiece; transformers drops the space


@pytest.mark.parametrize(("value", "bos_id"), [("false", None), ("True", 1), (0, None)])
def test_a_switch_in_quotes_means_what_it_says(tmp_path, spm, value, bos_id):
    assert sentencepiece_folder(tmp_path, spm, add_bos_token=value).bos_id == bos_id
    with pytest.raises(AneLlamaError, match=r"add_bos_token.*true or false"):
        sentencepiece_folder(tmp_path, spm, add_bos_token="maybe")


@pytest.mark.parametrize(
    "named", [lambda t: {"tool_use": "x", "default": t}, lambda t: [{"name": "default", "template": t}]]
)
def test_named_templates_and_tojsons_positional_arguments(tmp_path, spm, named):
    source = "{{ {'b': 'é', 'a': messages[0].role} | tojson(true, 2, none, true) }}{{ messages[0].content }}"
    tokenizer = sentencepiece_folder(tmp_path, spm, chat_template=named(source))
    expected = reference(tmp_path).apply_chat_template([{"role": "user", "content": "Hi"}], return_dict=False)
    assert first_turn(tokenizer.chat_template, None, "Hi")[0] == [1, *expected]


def test_a_pad_token_with_no_row_is_an_error_only_when_used(cli, refused, fp32_pte, tmp_path):
    model = tokenizers.Tokenizer.from_file(str(path := save_tokenizer(tmp_path)))
    model.add_special_tokens(["<pad>"])
    model.save(str(path))
    assert cli("run", "-m", fp32_pte, "-t", tmp_path, "--n_steps", 3).status == 0
    assert "<pad> has id 320" in refused("run", "-m", fp32_pte, "-t", tmp_path, "--prompt", "a<pad>")


def test_an_end_token_that_is_not_marked_special_stops_and_is_not_printed(tmp_path, spm):
    added = {"400": {"content": "<|im_end|>", "special": False}}
    tokenizer = sentencepiece_folder(tmp_path, spm, added_tokens_decoder=added, eos_token="<|im_end|>")
    assert 400 in tokenizer.stop_ids and tokenizer.decode([400]) == ""
