"""The three tokenizer formats against published ids, and streaming against their decoders."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from references import first_turn
from tiny_models import save_tokenizer

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import TextStream, find_tokenizer, load_tokenizer, unpack_tokenizer
from ane_llama.tokenizers.text import file_ids


@pytest.fixture(scope="module")
def real(shared):
    return {
        name: load_tokenizer(shared / "tokenizers" / name)
        for name in ("llama2", "llama2-hf", "llama3")
    }


@pytest.mark.parametrize(
    ("name", "kind"), [("llama2", "spm"), ("llama2-hf", "spm"), ("llama3", "bpe")]
)
def test_published_cases(shared, real, name, kind):
    stem = f"vectors/ggml-vocab-llama-{kind}.gguf"
    texts = (shared / f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (shared / f"{stem}.out").read_text().splitlines()
    assert len(texts) == 46
    for text, line in zip(texts, lines, strict=True):
        ids = list(map(int, line.split()))
        assert real[name].encode(text) == ids
        assert real[name].decode(ids) == text


@pytest.mark.parametrize(
    ("name", "bos", "bos_id", "stops"),
    [
        ("llama2", "<s>", 1, {1, 2}),
        ("llama2-hf", "<s>", 1, {2}),
        ("llama3", "<|begin_of_text|>", 128000, {128001, 128008, 128009}),
    ],
)
def test_special_tokens(real, name, bos, bos_id, stops):
    tokenizer = real[name]
    assert tokenizer.encode_prompt("Hi") == [bos_id, *tokenizer.encode("Hi")]
    assert tokenizer.encode_prompt(bos + "Hi") == (
        [1, 18567] if name == "llama2-hf" else tokenizer.encode_prompt("Hi")
    )
    assert tokenizer.encode_prompt("") == tokenizer.encode(bos, special=True) == [bos_id]
    assert tokenizer.decode(tokenizer.encode(bos)) == bos
    assert set(tokenizer.stop_ids) == stops
    assert tokenizer.decode([bos_id, *stops, tokenizer.vocab_size]) == ""
    assert tokenizer.chat_template is None


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("llama2", [243, 162, 169, 156]),
        ("llama2-hf", [243, 162, 169, 156]),
        ("llama3", [9468, 99, 247]),
    ],
)
def test_character_split_across_tokens(real, name, ids):
    stream = TextStream(real[name], [])
    assert [stream.push(id_) for id_ in ids] == [""] * (len(ids) - 1) + ["🦙"]
    assert real[name].decode(ids[:-1]) == "\ufffd"


def test_stream_keeps_its_space_after_the_prompt(real):
    stream = TextStream(real["llama2"], real["llama2"].encode_prompt("Hello"))
    assert [stream.push(3186), stream.push(13), stream.flush()] == [" world", "\n", ""]


def test_golden_story_from_bos(shared):
    story = (shared / "stories260K/greedy_200.txt").read_text()
    ids = sentencepiece.SentencePieceProcessor(str(shared / "stories260K/tok512.model")).encode(
        story
    )
    assert "".join(map(TextStream(find_tokenizer(shared / "stories260K"), [1]).push, ids)) == story


def test_byte_level_equals_the_library(tmp_path):
    path = save_tokenizer(tmp_path)
    text = "".join(map(chr, range(0x250))) + " the tree 🦙"
    ids = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    tokenizer = load_tokenizer(path)
    assert (tokenizer.encode_prompt(text), tokenizer.decode(ids)) == (ids, text)
    assert tokenizer.encode_prompt("") == []
    with pytest.raises(AneLlamaError, match="UTF-8"):
        tokenizer.encode("caf\udce9")


def test_add_bos_token_false(tmp_path):
    assert load_tokenizer(save_tokenizer(tmp_path, bos=True)).bos_id == 3
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    assert load_tokenizer(tmp_path).bos_id is None


def test_saved_truncation_is_ignored(tmp_path):
    path = save_tokenizer(tmp_path)
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": truncation}))
    assert len(load_tokenizer(path).encode("123456789")) == 9


def test_fit_to(real):
    real["llama2"].fit_to(32064)
    for size in (512, 32768, 128256):
        with pytest.raises(AneLlamaError, match=f"32000.*{size}"):
            real["llama2"].fit_to(size)


def test_pack(tmp_path):
    original = load_tokenizer(save_tokenizer(tmp_path / "a", bos=True))
    data = original.pack()
    assert data == load_tokenizer(shutil.copytree(tmp_path / "a", tmp_path / "b")).pack()
    assert first_turn(unpack_tokenizer(data).chat_template, "a", "b") == first_turn(
        original.chat_template, "a", "b"
    )
    with pytest.raises(AneLlamaError, match="damaged"):
        unpack_tokenizer(data[:-40])


@pytest.mark.parametrize(
    "name", ["llama2/tokenizer.model", "llama3/tokenizer.model", "llama2-hf/tokenizer.json"]
)
def test_cut_off_file(shared, tmp_path, name):
    (tmp_path / "cut").write_bytes((shared / "tokenizers" / name).read_bytes()[:100_000])
    with pytest.raises(AneLlamaError, match=r"/cut .*cut off"):
        load_tokenizer(tmp_path / "cut")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "web page"),
        (b"version https://git-lfs", "LFS"),
        (b"\1\0\0", "unknown"),
    ],
)
def test_not_a_tokenizer(tmp_path, data, cause):
    assert find_tokenizer(tmp_path) is None
    (tmp_path / "tokenizer.model").write_bytes(data)
    with pytest.raises(AneLlamaError, match=f"tokenizer.model.*{cause}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["merges.txt", "vocab.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>\n<p>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
)
def test_a_failed_download_of_any_of_its_files(tmp_path, name, data, cause):
    model = tokenizers.Tokenizer.from_file(str(save_tokenizer(tmp_path / "whole"))).model
    model.save(str(tmp_path))
    (tmp_path / name).write_bytes(data)
    with pytest.raises(AneLlamaError, match=f"{name}.*{cause}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "text", ["<!DOCTYPE html><html>é</html>", "version https://git-lfs", " \n", "a\0b"]
)
def test_a_text_is_never_refused_for_what_it_says(tmp_path, text):
    path = save_tokenizer(tmp_path)
    (tmp_path / "corpus").write_text(text, encoding="utf-8-sig")
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert list(file_ids(tmp_path / "corpus", load_tokenizer(path))) == expected
