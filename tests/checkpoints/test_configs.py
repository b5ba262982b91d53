"""Real config files are read right or refused by name, and `check_params` names both values."""

import json

import pytest
from tiny_models import hf_model, save_meta

from ane_llama.checkpoints import check_params, open_checkpoint
from ane_llama.checkpoints.params import read_settings
from ane_llama.errors import AneLlamaError

HF = {"model_type": "llama", "num_attention_heads": 4, "num_hidden_layers": 2}
META = {"n_heads": 4}


def settings_of(tmp_path, values):
    (tmp_path / "config.json").write_text(json.dumps(values))
    return read_settings(tmp_path / "config.json")


def test_real_configs_agree_with_transformers(shared):
    import transformers
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    paths = [
        path for path in shared.glob("configs/hf/*/config.json") if "phi3" not in path.parent.name
    ]
    assert len(paths) >= 8
    for path in paths:
        ours, theirs = read_settings(path), transformers.AutoConfig.from_pretrained(path.parent)
        expected = LlamaRotaryEmbedding(theirs).inv_freq.tolist()
        assert ours.rope.build(2 * len(expected)).frequencies == pytest.approx(expected, rel=1e-5)
        assert (ours.norm_eps, ours.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
        assert ours.sliding_window == getattr(theirs, "sliding_window", None)
    assert read_settings(shared / "configs/hf/qwen3-1.7b/config.json").stop_ids == (151645, 151643)


@pytest.mark.parametrize(
    "name", ["llama2-7b", "llama2-70b", "llama3-8b", "llama3.1-8b", "llama3.2-1b"]
)
def test_meta_params_agree_with_the_same_models_config(shared, name):
    meta = read_settings(shared / f"configs/params/meta/{name}.json")
    hf = read_settings(shared / f"configs/hf/{name}/config.json")
    assert meta.sizes.items() <= hf.sizes.items()
    assert meta.rope.build(64) == hf.rope.build(64)


@pytest.mark.parametrize(
    ("name", "hidden_dim", "factor", "half_split"),
    [
        ("meta/llama3.1-70b", 28672, 8, None),
        ("meta/llama3.2-3b", 8192, 32, None),
        ("executorch/stories110M", 2048, 1, None),
        ("executorch/smollm2-135m", 1536, 1, False),
        ("executorch/qwen2.5-0.5b", 4864, 1, True),
        ("executorch/qwen3-0.6b", 3072, 1, True),
    ],
)
def test_other_real_params(shared, name, hidden_dim, factor, half_split):
    found = read_settings(shared / f"configs/params/{name}.json")
    assert (found.sizes["hidden_dim"], found.rope.factor, found.half_split) == (
        hidden_dim,
        factor,
        half_split,
    )


def test_real_configs_of_the_later_families(shared):
    names = (
        "params/executorch/granite-2b.json",
        "params/executorch/smollm3-3b.json",
        "hf/unusual-phi3.5-longrope/config.json",
    )
    granite, smollm3, phi3 = (read_settings(shared / "configs" / name) for name in names)
    assert tuple(vars(granite.multipliers).values()) == (12, 1 / 64, 0.22, 1 / 8)
    assert [layer for layer in range(9) if not smollm3.has_rope(layer)] == [3, 7]
    assert (len(phi3.rope.build(96).frequencies), phi3.rope.limit) == (48, 4096)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (HF | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (HF | {"is_causal": False}, "is_causal"),
        (HF | {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        (
            HF | {"rope_scaling": {"type": "linear", "factor": 2}, "partial_rotary_factor": 0.5},
            "partial_rotary",
        ),
        (HF | {"rms_norm_eps": 1e300}, "rms_norm_eps.*at most 1"),
        (META | {"norm_eps": 1e300}, "norm_eps.*at most 1"),
        (META | {"rope_theta": 10**400}, "rope_theta"),
        (HF | {"hidden_act": "gelu"}, "gelu"),
        (HF | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        (
            HF | {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}},
            "conflict.*10000.*500000",
        ),
        (HF | {"rope_scaling": {"type": "linear", "rope_type": "yarn"}}, "conflict.*linear.*yarn"),
        (META | {"rope_thetta": 1e5}, "rope_thetta"),
        (META | {"use_qk_norm": True}, "qk_norm_before_rope"),
        (META | {"use_hf_rope": "false"}, "true or false"),
        (META | {"dim": 0}, "positive"),
        ({"dim": 64}, "n_heads"),
    ],
)
def test_refused_keys(tmp_path, values, message):
    with pytest.raises(AneLlamaError, match=message):
        settings_of(tmp_path, values)


@pytest.mark.parametrize(
    ("values", "window"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}, None),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 8,
                "max_window_layers": 1,
                "use_sliding_window": True,
            },
            8,
        ),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 8,
                "max_window_layers": 2,
                "use_sliding_window": True,
            },
            None,
        ),
    ],
)
def test_sliding_window_only_when_in_force(tmp_path, values, window):
    assert settings_of(tmp_path, HF | values).sliding_window == window


def test_check_params(tmp_path):
    model = hf_model(tmp_path)
    weights, params = save_meta(model, tmp_path / "meta", use_scaled_rope=True, vocab_size=-1)
    plain, scaled = (
        open_checkpoint(tmp_path).config,
        open_checkpoint(weights, rope_scale_factor=5).config,
    )
    check_params(tmp_path / "config.json", plain)
    check_params(params, scaled)
    with pytest.raises(AneLlamaError, match="llama3 scaling"):
        check_params(params, plain)
    for change, message in [
        ({"n_layers": 7}, '"n_layers": 7.*n_layers 2'),
        ({"norm_eps": 1e-6}, "1e-06.*1e-05"),
        ({"rope_theta": 5e5}, "rope_theta 500000 .*rope_theta 10000 "),
    ]:
        with pytest.raises(AneLlamaError, match=message):
            check_params(save_meta(model, tmp_path / "meta", **change)[1], plain)


def test_deeply_nested_json(tmp_path):
    (tmp_path / "config.json").write_text('{"a":' * 100_000)
    with pytest.raises(AneLlamaError, match="nested too deeply"):
        read_settings(tmp_path / "config.json")
