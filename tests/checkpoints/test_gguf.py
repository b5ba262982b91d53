"""A GGUF alone gives the model, the ids and the chat of the folder that it was made from."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from gguf_files import save_gguf
from references import eager_session, first_turn, kl, random_ids
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint, open_tokenizer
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
    theirs, text = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
        PASSAGE + " 🦙\n\n12<|im_end|>é",
    )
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
    tokenizer, stem = (
        open_tokenizer(save_gguf(tmp_path, tmp_path / "m.gguf")),
        shared / "vectors/ggml-vocab-llama-spm.gguf",
    )
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [
        list(map(int, line.split())) for line in Path(f"{stem}.out").read_text().splitlines()
    ]
    assert [
        tokenizer.encode(text) for text in texts[: len(expected)]
    ] == expected and tokenizer.bos_id == 1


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
    run = ("run", "--use_eager", "--n_steps", 1, "-c", path := tmp_path / "m.gguf")
    save_gguf(tiny.folder, path, pre="novel")
    assert (
        re.search("pre-tokenizer novel.*--tokenizer", refused(*run))
        and cli(*run, "-t", tiny.folder).status == 0
    )
    save_gguf(tiny.folder, path, keys={"expert_count": 8})
    assert "expert_count" in refused(*run)
    whole = save_gguf(tiny.folder, path).read_bytes()
    path.write_bytes(whole.replace(b"llama", b"gemma"))
    assert "architecture gemma" in refused(*run)
    for length in (6, 30, 900, 5000, len(whole) - 64):
        path.write_bytes(whole[:length])
        assert str(path) in refused(*run)
