"""A GGUF alone gives the model, the ids and the chat of the folder that it was made from."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from gguf_files import save_gguf
from references import eager_session, first_turn, kl, random_ids
from tiny_models import hf_model, save_tokenizer
from tokenizer_folders import save_digit_splitting_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint, open_tokenizer
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.text import PASSAGE

IDS = random_ids(40)
SCALES = {"embedding_scale": 3.0, "attention.scale": 0.1, "residual_scale": 0.4, "logit_scale": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 64,
}
SHORT, LONG = [1.0, 1.5, 2.0, 3.0], [4.0] * 4


def rope(**keys):
    return {"rope_parameters": {"rope_theta": 500.0, **keys}}


MODELS = {
    "llama": ({"attention_bias": True, "head_dim": 32}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "qwen2": ({"family": "qwen2"}, {}),
    "qwen3": ({"family": "qwen3"}, {"attention.key_length": 32}),
    "granite": (
        {"family": "granite"},
        SCALES | {"expert_count": 0, "rope.scaling.finetuned": True},
    ),
    "smollm3": ({"family": "smollm3", "num_hidden_layers": 4, "no_rope_layer_interval": 4}, {}),
    "smollm3_listed": (
        {"family": "smollm3", "no_rope_layers": [0, 1]},
        {"attention.rope_pattern": [False, True]},
    ),
    "linear": (
        rope(rope_type="linear", factor=2.0),
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    ),
    "yarn": (rope(rope_type="yarn", factor=8.0, **ORIGINAL), YARN),
    "llama3": (rope(**LLAMA3, **ORIGINAL), {}),
    "phi3": (
        {
            "family": "phi3",
            **ORIGINAL,
            **rope(
                rope_type="longrope",
                partial_rotary_factor=0.5,
                short_factor=SHORT,
                long_factor=LONG,
            ),
        },
        {
            "rope.scaling.original_context_length": 64,
            "attention.sliding_window": 0,
            "rope.scaling.attn_factor": 1.5**0.5,
        },
    ),
}


def logits(path):
    return eager_session(open_checkpoint(path), 8, 40).logits(IDS)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_and_scaling(tmp_path, name):
    model, extra = hf_model(tmp_path / "hf", **MODELS[name][0]), {}
    if name == "llama3":
        extra = {
            "rope_freqs.weight": 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
        }
    if name == "phi3":
        extra = {
            "rope_factors_short.weight": torch.tensor(SHORT),
            "rope_factors_long.weight": torch.tensor(LONG),
        }
    path = save_gguf(tmp_path / "hf", tmp_path / "m.gguf", keys=MODELS[name][1], extra=extra)
    torch.testing.assert_close(
        logits(path), model(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("F16", 1e-5), ("BF16", 1e-3), ("Q8_0", 1e-3), ("Q5_1", 0.05), ("Q4_0", 0.1)],
)
def test_types(tiny, tmp_path, kind, limit):
    path = save_gguf(tiny.folder, tmp_path / "m.gguf", kind)
    assert kl(tiny.model(torch.tensor([IDS])).logits[0], logits(path)) < limit
    assert open_checkpoint(path).quantized_as == (kind if kind[0] == "Q" else None)


def test_split_files_by_any_of_their_names(tiny, tmp_path):
    save_gguf(tiny.folder, tmp_path / "m.gguf", split_max_tensors=8)
    expected = logits(tiny.folder)
    assert torch.allclose(logits(tmp_path), expected, atol=1e-5)
    assert torch.allclose(logits(tmp_path / "m-00002-of-00003.gguf"), expected, atol=1e-5)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(AneLlamaError, match=r"m-00003-of-00003\.gguf is missing"):
        open_checkpoint(tmp_path)


def test_ids_and_chat_with_spare_rows(tmp_path):
    hf_model(tmp_path / "hf", vocab_size=330)
    save_tokenizer(tmp_path / "hf", bos=True)
    ours = open_checkpoint(save_gguf(tmp_path / "hf", tmp_path / "m.gguf")).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    text = PASSAGE + " 🦙\n\n12<|im_end|>é"
    assert (ours.encode_prompt(text), ours.vocab_size) == (theirs.encode(text), 320)
    chat = theirs.apply_chat_template(
        [{"role": "user", "content": "the tin"}], add_generation_prompt=True
    )
    assert first_turn(ours.chat_template, None, "the tin")[0] == chat["input_ids"]


def test_sentencepiece_gives_llama_cpps_published_ids(shared, tmp_path):
    hf_model(
        tmp_path,
        vocab_size=32000,
        hidden_size=8,
        num_hidden_layers=1,
        bos_token_id=1,
        eos_token_id=2,
    )
    shutil.copy(shared / "tokenizers/llama2/tokenizer.model", tmp_path)
    tokenizer = open_tokenizer(save_gguf(tmp_path, tmp_path / "m.gguf"))
    stem = shared / "vectors/ggml-vocab-llama-spm.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [
        list(map(int, line.split())) for line in Path(f"{stem}.out").read_text().splitlines()
    ]
    assert [tokenizer.encode(text) for text in texts[: len(expected)]] == expected
    assert tokenizer.bos_id == 1


def test_smollms_rules_split_digits(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "hf")
    theirs = save_digit_splitting_tokenizer(tmp_path / "hf")
    ours = open_tokenizer(save_gguf(tmp_path / "hf", tmp_path / "m.gguf", pre="smollm"))
    assert ours.encode("x =  12") == theirs.encode("x =  12").ids


def save_phi3(folder):
    """As in Phi-3's folder, the turns' tokens take the white space after them, and none is EOS."""
    turns = ["<|user|>", "<|assistant|>", "<|end|>"]
    template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}"
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.split(". ")),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        control_symbols=turns,
        minloglevel=2,
    )
    hf_model(folder, "phi3", bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    theirs = transformers.LlamaTokenizer.from_pretrained(folder, legacy=True).backend_tokenizer
    theirs.add_special_tokens([tokenizers.AddedToken(name, rstrip=True) for name in turns])
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return theirs


def test_phi3_ends_its_turn_and_strips_as_its_folder_does(tmp_path):
    theirs = save_phi3(tmp_path / "hf")
    checkpoint = open_checkpoint(save_gguf(tmp_path / "hf", tmp_path / "m.gguf"))
    assert set(checkpoint.config.stop_ids) == {2, theirs.token_to_id("<|end|>")}
    text = "<|user|>\nthe dog<|end|>\n<|assistant|>\n"
    expected = theirs.encode(text, add_special_tokens=False).ids
    assert first_turn(checkpoint.tokenizer.chat_template, None, "the dog")[0] == [1, *expected]


def test_its_sampling_settings_and_end_tokens(tiny, tmp_path):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_repeat": 1.1}
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    keys |= {"tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.eom_token_id": 9}
    config = open_checkpoint(save_gguf(tiny.folder, tmp_path / "m.gguf", keys=keys)).config
    assert config.generation == GenerationDefaults(0.6, 0.95, 20, 0.0, 1.1)
    assert {2, 8, 9} <= set(config.stop_ids)


def test_an_export_carries_it_all_and_warns_of_a_second_quantizing(cli, tiny, tmp_path):
    path = save_gguf(tiny.folder, tmp_path / "m.gguf", "Q8_0")
    result = cli(
        "export",
        "-c",
        path,
        "-n",
        tmp_path / "m.pte",
        "--coreml-quantize",
        "c8w",
        "--compute_units",
        "cpu_only",
    )
    assert "already quantized (Q8_0)" in result.err
    assert ane_llama.load(tmp_path / "m.pte").tokenizer.chat_template
    assert cli("verify", "-m", tmp_path / "m.pte", "-c", tiny.folder).status == 0


def test_what_is_refused(cli, refused, tiny, tmp_path):
    path = save_gguf(tiny.folder, tmp_path / "m.gguf", pre="novel")
    run = ("run", "--use_eager", "--n_steps", 1, "-c", path)
    assert re.search("pre-tokenizer novel.*--tokenizer", refused(*run))
    assert cli(*run, "-t", tiny.folder).status == 0
    save_gguf(tiny.folder, path, keys={"expert_count": 8})
    assert "expert_count" in refused(*run)
    whole = save_gguf(tiny.folder, path).read_bytes()
    path.write_bytes(whole.replace(b"llama", b"gemma"))
    assert "architecture gemma" in refused(*run)
    for length in (6, 30, 900, 5000, len(whole) - 64):
        path.write_bytes(whole[:length])
        assert str(path) in refused(*run)
