"""Each family, format and RoPE scaling gives transformers' logits, past a wrap of the cache."""

import json

import pytest
import torch
import transformers
from references import eager_session
from tiny_models import hf_model, save_meta

from ane_llama.checkpoints import open_checkpoint

CACHE = 16
IDS = torch.randint(320, (45,), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TINYLLAMA = {
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def error(checkpoint, model):
    age = torch.arange(len(IDS))[:, None] - torch.arange(len(IDS))
    band = torch.where((age >= 0) & (age <= CACHE), 0.0, -torch.inf)
    expected = model(IDS[None], attention_mask=band[None, None]).logits[0]
    session = eager_session(checkpoint, seq_length=8, cache_size=CACHE, n_sinks=0)
    return (session.logits(IDS.tolist()) - expected).abs().max()


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 500.0, **parameters}}


MODELS = {
    "llama": {},
    "mistral": {"family": "mistral"},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "tinyllama": TINYLLAMA,
    "tied": {"tie_word_embeddings": True},
    "head_dim": {"head_dim": 24},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "eleven_layers": {"num_hidden_layers": 11},
}
SCALINGS = {
    "linear": rope(rope_type="linear", factor=3.0),
    "llama3": rope(**LLAMA3, original_max_position_embeddings=64),
    "yarn": rope(**YARN),
    "yarn_betas": rope(**YARN, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.3),
    "yarn_mscale": rope(**YARN, mscale=1.0, mscale_all_dim=0.5),
}


@pytest.mark.parametrize("name", MODELS | SCALINGS)
def test_hugging_face(tmp_path, name):
    model = hf_model(tmp_path, **(MODELS | SCALINGS)[name])
    checkpoint = open_checkpoint(tmp_path)
    assert error(checkpoint, model) < 1e-4
    assert (checkpoint.hf_folder, checkpoint.order_from) == (tmp_path, "format")


@pytest.mark.parametrize("name", MODELS)
def test_meta(tmp_path, name):
    model = hf_model(tmp_path / "hf", **MODELS[name])
    assert error(open_checkpoint(*save_meta(model, tmp_path / "meta")), model) < 1e-4


def test_tinyllama_with_hand_written_params(tmp_path):
    model = hf_model(tmp_path / "hf", **TINYLLAMA)
    files = save_meta(model, tmp_path / "meta", multiple_of=256, rope_theta=None)
    assert error(open_checkpoint(*files), model) < 1e-4


def test_qk_layouts(tmp_path):
    model = hf_model(tmp_path / "hf", "qwen3")
    wrong = open_checkpoint(*save_meta(model, tmp_path / "meta", interleave=False))
    assert error(wrong, model) > 0.1
    assert error(wrong.in_other_order(), model) < 1e-4
    stated = save_meta(model, tmp_path / "fixed", interleave=False, use_hf_rope=True)
    assert error(open_checkpoint(*stated), model) < 1e-4


def test_meta_scaled_rope(tmp_path):
    model = hf_model(tmp_path / "hf", **rope(**LLAMA3, original_max_position_embeddings=8192))
    files = save_meta(model, tmp_path / "meta", use_scaled_rope=True)
    assert error(open_checkpoint(*files, rope_scale_factor=8), model) < 1e-4


@pytest.mark.parametrize("spelling", ["type", "rope_type"])
def test_transformers_4_spelling(tmp_path, spelling):
    model = hf_model(tmp_path, **SCALINGS["linear"])
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {
        "rope_parameters": None,
        "rope_theta": 500,
        "rope_scaling": {spelling: "linear", "factor": 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(open_checkpoint(tmp_path), model) < 1e-4


def test_sharded_bf16(tmp_path):
    model = hf_model(tmp_path / "whole")
    frequencies = model.model.rotary_emb.inv_freq.clone()
    model.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    model.float().model.rotary_emb.inv_freq = frequencies
    checkpoint = open_checkpoint(tmp_path / "shards")
    assert "-of-" in checkpoint.description
    assert checkpoint.read("head").dtype == torch.bfloat16
    assert error(checkpoint, model) < 1e-4


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "llama",
            rope(**YARN, attn_factor=0.8) | {"tokenizer": "x", "num_local_experts": 8, "factor": 3},
        ),
        (
            "llama",
            {"rope_parameters": None, "rope_scaling": {"factor": 2}, "partial_rotary_factor": 0.5},
        ),
        ("mistral", {"attention_bias": True, "mlp_bias": True, "use_sliding_window": True}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}, "attention_bias": True}),
        ("qwen3", {"mlp_bias": True, "rope_interleaved": True}),
    ],
)
def test_keys_that_transformers_ignores_load_with_one_note(tmp_path, caplog, family, keys):
    hf_model(tmp_path, family)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | keys)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    with caplog.at_level("INFO", "ane_llama"):
        assert error(open_checkpoint(tmp_path), model) < 1e-4
    (note,) = [record.message for record in caplog.records if record.name.startswith("ane_llama")]
    assert all(key in note for key in keys if not key.startswith("rope_"))
    assert ("attn_factor" in note) == ("attn_factor" in str(keys))
