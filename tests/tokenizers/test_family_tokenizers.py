"""Look-alikes of each family's tokenizer, against AutoTokenizer."""

import json
import random

import pytest
import tokenizers
import transformers
from family_tokenizers import CASES, FAMILIES, fragments, write

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import load_tokenizer, unpack_tokenizer


def reference(folder, family, form):
    # There transformers obeys the label, Qwen2's class, and drops the file's rule for marks.
    if (family, form) == ("qwen3_5_text", "published"):
        return transformers.Qwen3_5Tokenizer.from_pretrained(folder)
    if (family, form) == ("qwen3_5", "no tokenizer.json"):  # it would not read vocab.json
        write(folder, family)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("family", "form"), CASES)
def test_ids_text_and_stop_tokens(tmp_path, family, form):
    write(tmp_path, family, form)
    ours = unpack_tokenizer(load_tokenizer(tmp_path).pack())
    theirs = reference(tmp_path, family, form)
    assert ours.vocab_size == len(theirs)
    end_of_turn = theirs.convert_tokens_to_ids(FAMILIES[family][1])
    assert {theirs.eos_token_id, end_of_turn} <= set(ours.stop_ids)
    rng, pieces = random.Random(0), fragments(theirs.get_added_vocab())
    for _ in range(60):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, special=True) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text

    prompt = theirs.encode("Hi")
    if type(theirs) is transformers.GemmaTokenizer and prompt[0] != theirs.bos_token_id:
        prompt = [theirs.bos_token_id, *prompt]
    assert ours.encode_prompt("Hi") == prompt


def test_a_gemma_gets_no_bos_where_its_config_says_so(tmp_path):
    write(tmp_path, "gemma4")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": False}))
    assert load_tokenizer(tmp_path).bos_id is None


@pytest.mark.parametrize("among_the_words", [False, True])
def test_gemmas_image_token_has_no_row(tmp_path, among_the_words):
    write(tmp_path, "gemma3_text")
    path = tmp_path / "tokenizer.json"
    rows = tokenizers.Tokenizer.from_file(str(path)).token_to_id("<image_soft_token>")
    if among_the_words:
        spec = json.loads(path.read_text())
        spec["model"]["vocab"]["<image_soft_token>"] = rows
        path.write_text(json.dumps(spec))
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(AneLlamaError, match="another model"):
        tokenizer.fit_to(rows - 1)
    tokenizer.fit_to(rows)
    with pytest.raises(AneLlamaError, match=f"<image_soft_token> has id {rows}"):
        tokenizer.encode_prompt("Hi<image_soft_token>")


@pytest.mark.parametrize(
    ("family", "tokens", "rows", "fits"),
    [
        ("lfm2", 64402, 65536, True),
        ("lfm2", 31254, 32000, True),  # a quarter of LFM2.5's
        ("lfm2", 30000, 32000, False),
        ("olmo2", 32000, 32768, False),
    ],
)
def test_spare_rows(tmp_path, family, tokens, rows, fits):
    write(tmp_path, family)
    path = tmp_path / "tokenizer.json"
    spec = json.loads(path.read_text())
    words = spec["model"]["vocab"]
    outside = [token for token in spec["added_tokens"] if token["content"] not in words]
    words |= {f"w{id_}": id_ for id_ in range(len(words), tokens - len(outside))}
    path.write_text(json.dumps(spec))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.vocab_size == tokens
    if fits:
        tokenizer.fit_to(rows)
    else:
        with pytest.raises(AneLlamaError, match="another model"):
            tokenizer.fit_to(rows)
