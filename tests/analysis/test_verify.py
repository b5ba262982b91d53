"""`verify` passes good exports, and names the stage of each planted fault. test_stories.py plants more."""

import pytest
from conftest import SMALL
from tiny_models import hf_model, save_meta, save_tokenizer

import ane_llama
from ane_llama.quantization import transforms
from ane_llama.runtime.state.ring import Ring

STAGES = ["tokenizer", "checkpoint", "static_graph", "quantized_weights", "lowered_program"]


@pytest.fixture
def failure(cli):
    def run(*flags):
        result = cli("verify", *flags, "--json")
        *passed, failed = result.json["stages"]
        assert result.status == 1 and not result.json["ok"] and all(stage["ok"] for stage in passed)
        return f"{failed['name']}: {failed['detail']}"

    return run


def test_a_good_export_passes_against_either_format_of_its_checkpoint(cli, c4w_pte, tiny, tmp_path):
    result = cli("verify", "-m", c4w_pte, "-c", tiny.folder, "--json")
    assert result.status == 0 and [stage["name"] for stage in result.json["stages"]][:5] == STAGES
    assert "to transformers" in result.json["stages"][1]["detail"]
    weights, params = save_meta(tiny.model, tmp_path)
    assert "Every stage passed" in cli("verify", "-m", c4w_pte, "-c", weights, "-p", params).out


@pytest.mark.parametrize("other", [{"vocab_size": 900}, {"bos": True}, {"vocab_size": 300}])
def test_a_wrong_tokenizer(failure, c4w_pte, tiny, tmp_path, other):
    assert failure(
        "-m", c4w_pte, "-c", tiny.folder, "-t", save_tokenizer(tmp_path, **other)
    ).startswith("tokenizer")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"seed": 1}, "a different checkpoint"),
        ({"num_hidden_layers": 3}, "n_layers"),
        ({"rope_theta": 5e5}, "RoPE"),
    ],
)
def test_another_checkpoint(failure, c4w_pte, tmp_path, other, words):
    hf_model(tmp_path, **other)
    message = failure("-m", c4w_pte, "-c", tmp_path)
    assert message.startswith("checkpoint") and words in message


def test_a_fault_in_eviction(failure, c4w_pte, tiny, monkeypatch):
    monkeypatch.setattr(Ring, "slot", lambda self, position: position % self.size)
    assert failure("-m", c4w_pte, "-c", tiny.folder).startswith("static_graph")


def test_outliers_that_rounding_to_nearest_cannot_hold(failure, tmp_path):
    model = hf_model(tmp_path)
    model.lm_head.weight *= 3
    model.lm_head.weight[:, 0] *= 30
    model.model.norm.weight[0] /= 30
    model.save_pretrained(tmp_path)
    path = ane_llama.export(
        tmp_path, tmp_path / "m.pte", coreml_quantize="c4w", rounding="nearest", **SMALL
    ).path
    message = failure("-m", path, "-c", tmp_path)
    assert message.startswith("quantized_weights") and "--rounding calibrated" in message


def test_an_fp16_overflow_with_its_op_and_layer(failure, tmp_path, monkeypatch):
    model = hf_model(tmp_path)
    model.model.layers[1].mlp.up_proj.weight *= 1000
    model.model.layers[1].mlp.down_proj.weight *= 100
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(transforms, "_LIMIT", 1e30)
    message = failure(
        "-m", ane_llama.export(tmp_path, tmp_path / "m.pte", **SMALL).path, "-c", tmp_path
    )
    assert message.startswith("lowered_program: Overflow in linear") and "layer 1" in message
