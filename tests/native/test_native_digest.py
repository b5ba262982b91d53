"""The tokenizer's digest, as the C++ runner reads it, against the tokenizer itself."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from native.probe import NativeModel, Refusal
from native.random_text import random_text
from tiny_models import VOCAB_SIZE, save_tokenizer
from tokenizers import Regex, normalizers, pre_tokenizers

from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers.digest import Undigestible, checked_digest, from_json
from ane_llama.tokenizers.text import PASSAGE

PATTERNS = [
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{M}]*[\p{Ll}\p{M}]+(?i:'s|'t)?|\p{N}{1,3}|\s+(?!\S)|\s+",
    r"\d{1,3}(?=(?:\d{3})*\b)|[\u4e00-\u9fa5]+|[!-/\[-`][A-Za-z]+",
    r"(?<=a)t+?|(?<!\s)e.|^ +|\s+$|(?>[a-h]+)h|o?+n{2,}",
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
STEPS = [
    *(normalizers.NFC(), normalizers.NFD(), normalizers.NFKC(), normalizers.NFKD()),
    normalizers.Replace(Regex(r"\s+"), " "),
    *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS),
    *(pre_tokenizers.Split(Regex(r"[aeiou\s]"), behavior) for behavior in BEHAVIORS),
    pre_tokenizers.Split(Regex(r"\p{L}+"), "removed", invert=True),
    *(pre_tokenizers.Digits(True), pre_tokenizers.Digits(False), pre_tokenizers.Punctuation()),
]


def assert_agrees(probe, tokenizer, count):
    probe.use(tokenizer)
    rng = random.Random(0)
    for text in (random_text(rng) for _ in range(count)):
        assert probe.encode(text) == tokenizer.encode_prompt(text), ascii(text)


def with_step(folder, step, size=900):
    path = str(save_tokenizer(folder, size))
    stored = tokenizers.Tokenizer.from_file(path)
    if isinstance(step, normalizers.Normalizer):
        stored.normalizer = step
    else:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        stored.pre_tokenizer = pre_tokenizers.Sequence([step, to_bytes])
    stored.save(path)
    return load_tokenizer(folder)


@pytest.mark.parametrize("name", ["llama2", "llama2-hf", "llama3"])
def test_wikitext_and_random_unicode(probe, shared, name):
    tokenizer = load_tokenizer(shared / "tokenizers" / name)
    assert_agrees(probe, tokenizer, 300)
    text = (shared / "wikitext2/wiki.test.raw").read_text()[:50_000]
    assert probe.encode(text) == tokenizer.encode_prompt(text)


@pytest.mark.parametrize("step", STEPS, ids=range(len(STEPS)))
def test_each_kind_of_step(probe, tmp_path, step):
    assert_agrees(probe, with_step(tmp_path, step), 150)


@pytest.mark.parametrize("byte_fallback", [False, True])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece_with_its_own_normalizer(probe, tmp_path, kind, byte_fallback):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.split(". ")),
        model_writer=model,
        model_type=kind,
        vocab_size=100 + 256 * byte_fallback,
        byte_fallback=byte_fallback,
        user_defined_symbols=["he", "\ufb01"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert_agrees(probe, load_tokenizer(tmp_path), 300)


def test_export_notices_a_digest_that_differs(tiny, monkeypatch):
    monkeypatch.setattr(from_json, "split", lambda pattern: {"step": "prepend", "text": "a"})
    with pytest.raises(Undigestible, match="other ids"):
        checked_digest(load_tokenizer(tiny.folder))


def test_a_pattern_beyond_the_machine_is_named(tmp_path):
    with pytest.raises(Undigestible, match=r"the pattern .*\\\\1"):
        checked_digest(with_step(tmp_path, pre_tokenizers.Split(Regex(r"(a)\1"), "isolated")))


def test_such_a_file_runs_only_in_python_and_both_say_why(probe, cli, tiny, tmp_path):
    with_step(tmp_path, normalizers.Lowercase(), VOCAB_SIZE)
    path = tmp_path / "m.pte"
    assert (
        "normalizer Lowercase" in cli("export", "-c", tiny.folder, "-t", tmp_path, "-n", path).err
    )
    assert json.loads(cli("run", "-m", path, "--n_steps", 2, "--json").out)["token_ids"]
    with pytest.raises(Refusal, match=r"3: .*normalizer Lowercase.*from Python"):
        NativeModel(probe, path)
