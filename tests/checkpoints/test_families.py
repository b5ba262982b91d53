"""Granite, SmolLM3 and Phi-3 equal transformers, past eviction and a move of the sinks."""

import json

import pytest
import torch
from references import eager_session, moved_sinks_logits, random_ids
from tiny_models import GRANITE, hf_model, save_meta, save_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint
from ane_llama.errors import AneLlamaError

IDS, CACHE, STRIDE = random_ids(56), 16, 32  # the stride follows from 48 trained positions
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1, 1.5, 2, 3],
    "long_factor": [4, 5, 6, 7],
}
PARTIAL = {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.75}}
MODELS = {
    "granite": {
        "family": "granite",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "granite4": {"family": "granitemoehybrid"},
    "granite4_without_rope": {"family": "granitemoehybrid", "position_embedding_type": "nope"},
    "smollm3": {"family": "smollm3", "attention_bias": True},
    "smollm3_listed": {"family": "smollm3", "no_rope_layers": [0, 1]},
    "phi3": {"family": "phi3"},
    "phi3_partial": {"family": "phi3", **PARTIAL},
}


def longrope_model(folder):
    rope = LONGROPE | {"partial_rotary_factor": 0.5}
    return hf_model(folder, "phi3", rope_parameters=rope, original_max_position_embeddings=60)


@pytest.mark.parametrize("name", MODELS)
def test_logits(tmp_path, name):
    model = hf_model(tmp_path, max_position_embeddings=48, **MODELS[name])
    session = eager_session(open_checkpoint(tmp_path), 8, CACHE, 2)
    torch.testing.assert_close(
        session.logits(IDS), moved_sinks_logits(model, IDS, CACHE, 2, STRIDE), atol=1e-4, rtol=0
    )
    assert session.manager.sink_shift == STRIDE


@pytest.mark.parametrize(
    ("name", "backend"),
    [("smollm3", "xnnpack"), ("granite4_without_rope", "coreml"), ("phi3_partial", "coreml")],
)
def test_their_files(cli, tmp_path, name, backend):
    model = hf_model(tmp_path, max_position_embeddings=48, **MODELS[name])
    save_tokenizer(tmp_path)
    path = ane_llama.export(
        tmp_path, tmp_path / "m.pte", backend=backend, dtype="fp32", seq_length=8, cache_size=CACHE
    ).path
    loaded, expected = (
        ane_llama.load(path, n_sinks=2),
        moved_sinks_logits(model, IDS, CACHE, 2, STRIDE),
    )
    torch.testing.assert_close(loaded.session.logits(IDS), expected, atol=1e-4, rtol=0)
    assert cli("verify", "-m", path, "-c", tmp_path).status == 0


def test_longrope_within_its_short_factors_and_refused_beyond(refused, tmp_path):
    model = longrope_model(tmp_path)
    logits = eager_session(open_checkpoint(tmp_path), 8, 56).logits(IDS)
    torch.testing.assert_close(logits, model(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0)
    for flags in (
        ("--max_seq_length", 61, "--cache_size", 8),
        ("--max_seq_length", 40, "--cache_size", 60),
    ):
        assert "longrope changes its factors after 60" in refused(
            "export", "-c", tmp_path, "-n", tmp_path / "m", *flags
        )


@pytest.mark.parametrize(
    ("family", "params"),
    [
        (
            "granite",
            {"embedding_scale_factor": 3.0, **{key: GRANITE[key] for key in list(GRANITE)[1:]}},
        ),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
)
def test_executorchs_params(tmp_path, family, params):
    model = hf_model(tmp_path / "hf", family)
    logits = eager_session(
        open_checkpoint(*save_meta(model, tmp_path / "meta", **params)), 8, 56
    ).logits(IDS)
    torch.testing.assert_close(logits, model(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"layer_types": ["mamba", "attention"]}, "Mamba"), ({"num_local_experts": 4}, "experts")],
)
def test_a_real_hybrid_is_refused(tmp_path, keys, words):
    hf_model(tmp_path, "granitemoehybrid")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | keys)
    )
    with pytest.raises(AneLlamaError, match=words):
        open_checkpoint(tmp_path)


def test_a_multiplier_is_part_of_what_stored_weights_were_made_from(tmp_path, unlowered):
    for factor in (2.0, 4.0):
        hf_model(tmp_path, "granite", logits_scaling=factor)
        assert not ane_llama.export(tmp_path, tmp_path / "m.pte").reused
