"""Two tokenizers are told apart by any token, and not by the format of their files."""

import json
import re
import shutil

import pytest
from gguf_files import save_gguf
from tiny_models import save_tokenizer

from ane_llama.checkpoints import open_tokenizer
from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers.comparison import tokenizer_difference, vocabulary_conflict


def swap_two_bytes(spec, config):
    vocabulary = spec["model"]["vocab"]
    vocabulary["#"], vocabulary["$"] = vocabulary["$"], vocabulary["#"]


def rename_a_special_token(spec, config):
    spec.update(json.loads(json.dumps(spec).replace("<|im_start|>", "<|turn|>")))


def add_a_token(spec, config):
    config["pad_token"] = "<pad>"


def stop_elsewhere(spec, config):
    config["eos_token"] = "<|im_start|>"


def start_with_bos(spec, config):
    config |= {"bos_token": "<|im_start|>", "add_bos_token": True}


def add_a_space(spec, config):
    spec["pre_tokenizer"]["add_prefix_space"] = True


def change_the_template(spec, config):
    config["chat_template"] = "{{ messages }}"


@pytest.mark.parametrize(
    ("change", "difference", "conflicts"),
    [
        (swap_two_bytes, r"id \d+ is '#' in one, and '\$' in the other", True),
        (rename_a_special_token, r"im_start.*turn", True),
        (add_a_token, "id 320 is no token in one, and '<pad>'", False),
        (stop_elsewhere, "only one stops at '<.im_start", False),
        (start_with_bos, "no BOS.*im_start", False),
        (add_a_space, "split a plain English passage", False),
        (change_the_template, "None", False),
    ],
)
def test_each_change_is_named(tmp_path, change, difference, conflicts):
    before = load_tokenizer(save_tokenizer(tmp_path))
    paths = [tmp_path / "tokenizer.json", tmp_path / "tokenizer_config.json"]
    contents = [json.loads(path.read_text()) for path in paths]
    change(*contents)
    for path, content in zip(paths, contents, strict=True):
        path.write_text(json.dumps(content))
    after = load_tokenizer(tmp_path)
    assert re.search(difference, str(tokenizer_difference(before, after)))
    assert bool(vocabulary_conflict(before, after)) == conflicts


def test_a_gguf_equals_its_folder(tiny, tmp_path):
    from_gguf = open_tokenizer(save_gguf(tiny.folder, tmp_path / "m.gguf"))
    assert tokenizer_difference(from_gguf, load_tokenizer(tiny.folder)) is None


def test_llama_2_in_both_formats(shared):
    pair = [load_tokenizer(shared / "tokenizers" / name) for name in ("llama2", "llama2-hf")]
    assert tokenizer_difference(*pair) is None


def test_llama_3_with_other_names_for_its_reserved_tokens(shared, tmp_path):
    bare = load_tokenizer(shutil.copy(shared / "tokenizers/llama3/tokenizer.model", tmp_path))
    shutil.copy(shared / "configs/hf/llama3-8b/tokenizer_config.json", tmp_path)
    assert tokenizer_difference(bare, load_tokenizer(tmp_path)) is None

    renamed = {"added_tokens_decoder": {128002: {"content": "<|im_start|>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(renamed))
    fine_tuned = load_tokenizer(tmp_path)
    assert "id 128002" in tokenizer_difference(bare, fine_tuned)
    assert vocabulary_conflict(bare, fine_tuned) is None
