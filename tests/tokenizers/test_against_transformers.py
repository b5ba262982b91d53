"""Folders as fine-tunes save them, generated at random, against AutoTokenizer."""

import io
import json
import random
import zipfile

import pytest
import tokenizers
import transformers
from references import first_turn
from tiny_models import save_tokenizer
from tokenizer_folders import FRAGMENTS, TEMPLATE, save_digit_splitting_tokenizer, write_folder

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import load_tokenizer, unpack_tokenizer
from ane_llama.tokenizers.settings import TokenizerSettings


def reference(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def with_the_files_steps(folder):
    """AutoTokenizer, but for the steps of tokenizer.json that its class drops."""
    theirs = reference(folder)
    if not (folder / "tokenizer.json").exists():
        return theirs
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    kind = type(theirs).__name__
    # Where the file has no other step, a stated setting of the leading space counts.
    only_spaces = not isinstance(own.normalizer, tokenizers.normalizers.NFKC)
    if kind == "LlamaTokenizer" and only_spaces and config.keys() & {"legacy", "add_prefix_space"}:
        return theirs
    only_bytes = isinstance(own.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if kind == "GPT2Tokenizer" and only_bytes and "add_prefix_space" in config:
        return theirs
    spec = json.loads(theirs.backend_tokenizer.to_str())
    steps = json.loads(own.to_str())
    spec |= {stage: steps[stage] for stage in ("normalizer", "pre_tokenizer", "decoder")}
    theirs._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return theirs


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_folder_gives_transformers_ids_text_and_stop_token(tmp_path, spm, seed):
    rng = random.Random(seed)
    write_folder(tmp_path, rng, spm)
    theirs = with_the_files_steps(tmp_path)
    ours = unpack_tokenizer(load_tokenizer(tmp_path).pack())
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


def test_a_step_of_the_file_that_the_class_drops_is_kept(tmp_path):
    expected = save_digit_splitting_tokenizer(tmp_path).encode("x =  12").ids
    assert reference(tmp_path).encode("x =  12") != expected
    assert unpack_tokenizer(load_tokenizer(tmp_path).pack()).encode("x =  12") == expected


def sentencepiece_folder(folder, spm, **config):
    (folder / "tokenizer.model").write_bytes(spm)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"} | config)
    )
    return load_tokenizer(folder)


def test_an_added_word_is_printed_and_is_found_in_a_turn(tmp_path, spm):
    added = {"400": {"content": "zorp", "special": False}}
    tokenizer = sentencepiece_folder(
        tmp_path, spm, added_tokens_decoder=added, chat_template=TEMPLATE
    )
    assert tokenizer.decode([400, 400]) == "zorpzorp"
    assert first_turn(tokenizer.chat_template, None, "a zorp")[0].count(400) == 1


def test_llama_2_after_a_typed_bos_and_before_a_typed_space(shared):
    tokenizer = load_tokenizer(shared / "tokenizers/llama2-hf")
    theirs = reference(shared / "tokenizers/llama2-hf")
    assert tokenizer.encode_prompt("<s>Hi") == theirs.encode("Hi<s>Hi")[-2:] == [1, 18567]
    # As in SentencePiece; transformers drops the space.
    assert tokenizer.encode_prompt(" Hi") == [1, 29871, 6324]


@pytest.mark.parametrize(("value", "bos_id"), [("false", None), ("True", 1), (0, None)])
def test_a_switch_in_quotes_means_what_it_says(tmp_path, spm, value, bos_id):
    assert sentencepiece_folder(tmp_path, spm, add_bos_token=value).bos_id == bos_id
    with pytest.raises(AneLlamaError, match=r"add_bos_token.*true or false"):
        sentencepiece_folder(tmp_path, spm, add_bos_token="maybe")


@pytest.mark.parametrize(
    "named",
    [lambda t: {"tool_use": "x", "default": t}, lambda t: [{"name": "default", "template": t}]],
)
def test_named_templates_and_tojsons_positional_arguments(tmp_path, spm, named):
    source = (
        "{{ {'b': 'é', 'a': messages[0].role} | tojson(true, 2, none, true) }}"
        "{{ messages[0].content }}"
    )
    tokenizer = sentencepiece_folder(tmp_path, spm, chat_template=named(source))
    expected = reference(tmp_path).apply_chat_template(
        [{"role": "user", "content": "Hi"}], return_dict=False
    )
    assert first_turn(tokenizer.chat_template, None, "Hi")[0] == [1, *expected]


def test_a_pad_token_with_no_row_is_an_error_only_when_used(cli, refused, fp32_pte, tmp_path):
    path = save_tokenizer(tmp_path)
    model = tokenizers.Tokenizer.from_file(str(path))
    model.add_special_tokens(["<pad>"])
    model.save(str(path))
    assert cli("run", "-m", fp32_pte, "-t", tmp_path, "--n_steps", 3).status == 0
    assert "<pad> has id 320" in refused(
        "run", "-m", fp32_pte, "-t", tmp_path, "--prompt", "a<pad>"
    )


def test_an_end_token_that_is_not_marked_special_stops_and_is_not_printed(tmp_path, spm):
    added = {"400": {"content": "<|im_end|>", "special": False}}
    tokenizer = sentencepiece_folder(
        tmp_path, spm, added_tokens_decoder=added, eos_token="<|im_end|>"
    )
    assert 400 in tokenizer.stop_ids and tokenizer.decode([400]) == ""


@pytest.mark.parametrize("as_files", [False, True])
def test_the_template_for_tools_is_stored_too(tmp_path, as_files):
    save_tokenizer(tmp_path / "plain")
    theirs = reference(tmp_path / "plain")
    theirs.chat_template = {"rag": "{{ 1 }}", "tool_use": "{{ tools }}", "default": TEMPLATE}
    theirs.save_pretrained(tmp_path, save_jinja_files=as_files)
    with zipfile.ZipFile(io.BytesIO(load_tokenizer(tmp_path).pack())) as stored:
        files = {name: stored.read(name) for name in stored.namelist()}
    settings = TokenizerSettings(files, tmp_path / "tokenizer.json", byte_level=True)
    assert settings.chat_template == theirs.get_chat_template()
    assert settings.tool_template == theirs.get_chat_template(tools=[{}])
