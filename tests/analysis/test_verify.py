"""`verify` passes good exports, says what it skipped, and names the stage of each planted fault.

test_device.py has the stage on a Mac, and test_stories.py plants more faults.
"""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from conftest import RELEASED, SMALL
from tiny_models import hf_model, save_meta, save_tokenizer

import ane_llama
from ane_llama.analysis.stages import long_run, subject
from ane_llama.coreml.program import read_program
from ane_llama.pte import container
from ane_llama.quantization import headroom
from ane_llama.quantization.quality import POOR_KL
from ane_llama.runtime.state import kv
from ane_llama.runtime.state.ring import Ring

STAGES = ["tokenizer", "checkpoint", "static_graph", "quantized_weights", "lowered_program"]


def statuses(result):
    return {stage.name: stage.status for stage in result.stages}


@pytest.fixture
def failure(cli):
    """The stage that fails, and its detail."""

    def run(model, checkpoint, *flags):
        result = cli("verify", "-m", model, "-c", checkpoint, *flags, "--json")
        *earlier, failed = result.json["stages"]
        assert result.status == 1 and not result.json["ok"]
        assert all(stage["ok"] for stage in earlier)
        assert (failed["status"], failed["ok"]) == ("failed", False)
        assert f"{failed['name']} failed" in result.json["verdict"]
        return failed["name"], failed["detail"]

    return run


def test_a_good_export_passes_all_but_the_device(cli, c4w_pte, tiny, capsys):
    result = ane_llama.verify(c4w_pte, tiny.folder)
    assert result.ok and capsys.readouterr() == ("", "")
    assert statuses(result) == dict.fromkeys(STAGES, "passed") | {"device": "skipped"}
    assert result.verdict == "No stage failed, but not everything was checked. Skipped: device."
    assert "to transformers" in result.stages[1].detail
    assert "its 56 slots" in result.stages[4].detail
    assert "past a move of the sinks" in result.stages[4].detail

    command = cli("verify", "-m", c4w_pte, "-c", tiny.folder, "--json")
    assert command.status == 0 and command.json == asdict(result)


def test_what_could_not_be_compared_is_skipped(cli, tiny, tmp_path):
    weights, params = save_meta(tiny.model, tmp_path)
    path = ane_llama.export(weights, tmp_path / "m.pte", backend="xnnpack", cache_size=24).path
    result = cli("verify", "-m", path, "-c", weights, "-p", params)
    *lines, verdict = result.out.splitlines()
    assert [line.split()[0] for line in lines] == ["skipped"] * 2 + ["passed"] * 3
    assert result.status == 0 and verdict.endswith("Skipped: tokenizer, checkpoint.")

    complete = ane_llama.verify(model=path, checkpoint=tiny.folder)
    assert complete.verdict == "Every stage passed." and list(statuses(complete)) == STAGES


def test_released_files_pass(shared):
    stories = shared / "stories260K" / "stories260K.pt"
    for name in ("format1-coreml-c4w.pte", "1411e7d-coreml-lut4.pte"):
        result = ane_llama.verify(shared / "released" / name, stories)
        assert result.ok, result.stages[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": None}, "`model` must be a path"),
        ({"checkpoint": 3}, "`checkpoint` must be a path"),
        ({"rope_scale_factor": 0}, "`rope_scale_factor` must be"),
    ],
)
def test_the_options_are_checked(tiny, options, words):
    good = {"model": RELEASED / "format1.pte", "checkpoint": tiny.folder}
    with pytest.raises(ane_llama.AneLlamaError, match=words):
        ane_llama.verify(**good | options)


@pytest.mark.parametrize("other", [{"vocab_size": 900}, {"bos": True}, {"vocab_size": 300}])
def test_a_wrong_tokenizer(failure, c4w_pte, tiny, tmp_path, other):
    stage, _ = failure(c4w_pte, tiny.folder, "-t", save_tokenizer(tmp_path, **other))
    assert stage == "tokenizer"


def test_a_tokenizer_that_differs_only_in_tokens_that_english_lacks(
    failure, c4w_pte, tiny, tmp_path
):
    path = save_tokenizer(tmp_path)
    stored = json.loads(path.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["{"], vocabulary["}"] = vocabulary["}"], vocabulary["{"]
    path.write_text(json.dumps(stored))
    stage, detail = failure(c4w_pte, tiny.folder, "-t", path)
    assert stage == "tokenizer" and "differ" in detail


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"seed": 1}, "a different checkpoint"),
        ({"num_hidden_layers": 3}, "layers"),
        ({"rope_theta": 5e5}, "RoPE"),
    ],
)
def test_another_checkpoint(failure, c4w_pte, tmp_path, other, words):
    hf_model(tmp_path, **other)
    stage, detail = failure(c4w_pte, tmp_path)
    assert stage == "checkpoint" and words in detail


def test_settings_that_export_had_to_probe_are_probed_alike(failure, shared, tmp_path, text):
    """A trained model with Q and K in Hugging Face's order, and no tokenizer beside it."""
    stories = shared / "stories260K"
    state = torch.load(stories / "stories260K.pt", weights_only=True)["model"]
    for name, weight in state.items():
        if name.endswith(("wq.weight", "wk.weight")):
            state[name] = weight.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)
    weights, path = tmp_path / "model.pth", tmp_path / "m.pte"
    torch.save(state, weights)
    params = json.loads(shutil.copy(stories / "params.json", tmp_path / "params.json").read_text())
    ane_llama.export(weights, path, tokenizer=stories / "tok512.model", **SMALL)
    assert ane_llama.verify(path, weights).ok
    assert ane_llama.evaluate(path, reference=weights, text=text, window_size=32).kl < 1e-3

    (tmp_path / "wrong.json").write_text(json.dumps(params | {"use_hf_rope": False}))
    stage, detail = failure(path, weights, "-p", tmp_path / "wrong.json")
    assert stage == "checkpoint" and '"use_hf_rope": true' in detail


def test_damaged_weights_under_the_global_limit(failure, c4w_pte, tiny, tmp_path, monkeypatch):
    """As if they were damaged before the checksum was taken."""
    (head,) = read_program(c4w_pte, "head").pieces
    weight = max((op for op in head.ops if op.is_weight), key=lambda op: op.outputs[0].size)
    scales = weight.inputs["scale"][0].load()
    data = c4w_pte.read_bytes()
    assert data.count(scales.tobytes()) == 1
    tampered = shutil.copy(c4w_pte, tmp_path / "m.pte")
    tampered.write_bytes(data.replace(scales.tobytes(), (scales * np.float16(1.5)).tobytes()))
    monkeypatch.setattr(container, "_intact", lambda *_: True)

    stage, detail = failure(tampered, tiny.folder)
    assert stage == "quantized_weights" and "damaged" in detail
    assert float(detail.split()[1]) < POOR_KL


def test_outliers_that_rounding_to_nearest_cannot_hold(failure, tmp_path):
    model = hf_model(tmp_path)
    model.lm_head.weight *= 3
    model.lm_head.weight[:, 0] *= 30
    model.model.norm.weight[0] /= 30
    model.save_pretrained(tmp_path)
    nearest = {"coreml_quantize": "c4w", "rounding": "nearest"}
    path = ane_llama.export(tmp_path, tmp_path / "m.pte", **nearest, **SMALL).path
    stage, detail = failure(path, tmp_path)
    assert stage == "quantized_weights" and "--rounding calibrated" in detail


def test_an_fp16_overflow_with_its_op_and_layer(failure, tmp_path, monkeypatch):
    model = hf_model(tmp_path)
    model.model.layers[1].mlp.up_proj.weight *= 1000
    model.model.layers[1].mlp.down_proj.weight *= 100
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(headroom, "_LIMIT", 1e30)
    path = ane_llama.export(tmp_path, tmp_path / "m.pte", force=True, **SMALL).path
    stage, detail = failure(path, tmp_path)
    assert stage == "lowered_program"
    assert detail.startswith("Overflow in linear") and "layer 1" in detail


def test_a_ring_that_overwrites_its_sinks(failure, c4w_pte, tiny, monkeypatch):
    monkeypatch.setattr(Ring, "slot", lambda ring, position: position % ring.size)
    assert failure(c4w_pte, tiny.folder)[0] == "static_graph"


def test_a_ring_that_fails_only_at_the_files_own_size(failure, fp32_pte, tiny, monkeypatch):
    def capped(ring):
        return min(ring.size, 50) - ring.n_sinks

    def mask(cache, step, levels):
        with monkeypatch.context() as patch:
            if levels[0] >= cache.policy.size:
                patch.setattr(Ring, "window", property(capped))
            return whole_mask(cache, step, levels)

    whole_mask = kv.KvCache._mask
    monkeypatch.setattr(kv.KvCache, "_mask", mask)
    stage, detail = failure(fp32_pte, tiny.folder)
    assert stage == "lowered_program" and "long text" in detail


def test_sinks_that_are_rotated_the_wrong_way(failure, c4w_pte, tiny, monkeypatch):
    def backwards(keys, offsets, distances, rope):
        return rotate_keys(keys, offsets, -distances, rope)

    rotate_keys = kv.rotate_keys
    monkeypatch.setattr(kv, "rotate_keys", backwards)
    stage, detail = failure(c4w_pte, tiny.folder)
    assert stage == "lowered_program" and "the sinks' keys" in detail


def test_a_signature_that_misstates_which_keys_rotate(failure, fp32_pte, tiny, monkeypatch):
    def misread(path):
        contents = container.read_contents(path)
        interface = contents.signature.interface
        states = tuple(replace(state, rotated=False) for state in interface.states)
        signature = replace(contents.signature, interface=replace(interface, states=states))
        return replace(contents, signature=signature)

    monkeypatch.setattr(subject, "read_contents", misread)
    stage, detail = failure(fp32_pte, tiny.folder)
    assert stage == "lowered_program" and "plain runner" in detail


def test_a_cache_too_large_to_fill_is_masked_down_and_says_so(fp32_pte, tiny, monkeypatch):
    monkeypatch.setattr(long_run, "_AFFORDABLE_SLOTS", 55)
    monkeypatch.setattr(long_run, "_MASKED_SLOTS", 20)
    stage = ane_llama.verify(fp32_pte, tiny.folder).stages[4]
    assert stage.status == "passed" and "only 20 of its 56 slots" in stage.detail
