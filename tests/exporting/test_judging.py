"""An export that is known to be broken is not written, and its weights are not used again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import SMALL
from tiny_models import hf_model

import ane_llama
from ane_llama.coreml.lint import Finding
from ane_llama.exporting import judging, pipeline
from ane_llama.quantization import calibration, quantize

C4W = ("--coreml-quantize", "c4w", "--calibration_tokens", 256)
EARLIER = b"an earlier file"


@pytest.fixture
def export(cli, tiny, tmp_path, unlowered):
    (tmp_path / "m.pte").write_bytes(EARLIER)
    return lambda *flags: cli(
        "export", "-c", tiny.folder, "-n", tmp_path / "m.pte", "--json", *flags
    )


@pytest.fixture
def faulty(monkeypatch):
    """While `factor` is not 1, calibration computes wrongly, as a bad GPU might."""
    state, round_matrix = {"factor": -3.0}, calibration.round_matrix

    def wrong(*arguments, **options):
        matrix = round_matrix(*arguments, **options)
        return (
            replace(matrix, scales=matrix.scales * state["factor"]) if len(matrix) > 99 else matrix
        )

    monkeypatch.setattr(calibration, "round_matrix", wrong)
    return state


def assert_failed(result, folder, words):
    assert (result.status, result.out, result.err.count("error: ")) == (1, "", 1), result.err
    assert words in result.err and "--force" in result.err
    assert (folder / "m.pte").read_bytes() == EARLIER and not list(folder.glob(".*.partial"))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("factor", "words"), [(-3.0, "the limit is 0.35"), (torch.nan, "finite")])
def test_poor_weights_fail_and_a_retry_makes_new_ones(
    export, faulty, tmp_path, user_cache, named, factor, words
):
    flags = (*C4W, "--weights_dir", tmp_path / "w") if named else C4W
    faulty["factor"] = factor
    assert_failed(export(*flags), tmp_path, words)
    assert not [*user_cache.rglob("*.safetensors"), *tmp_path.rglob("*.safetensors")]
    faulty["factor"] = 1
    retry = export(*flags).json
    assert not retry["reused"] and retry["quality"]["kl"] < 0.1


def test_force_writes_it_and_only_force_uses_those_weights_again(export, faulty, tmp_path):
    forced = export(*C4W, "--force")
    assert forced.status == 0 and "warning: written because of --force" in forced.err
    (tmp_path / "m.pte").write_bytes(EARLIER)
    assert_failed(export("-c", forced.json["weights_dir"]), tmp_path, "far from the float model")
    assert export("-c", forced.json["weights_dir"], "--force").status == 0
    faulty["factor"] = 1
    again = export(*C4W).json
    assert not again["reused"] and again["quality"]["kl"] < 0.1 < forced.json["quality"]["kl"]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--coreml-quantize c4w --rounding nearest", 0),
        ("-E 4,0", 0),
        ("--coreml-quantize c8w -E 4,0", 0),
        ("--coreml-quantize c8w", 1),
        ("--coreml-quantize c4w --calibration_tokens 256 -E 4,0", 1),
    ],
)
def test_only_a_loss_that_was_asked_for_passes(export, monkeypatch, flags, status):
    monkeypatch.setattr(judging, "POOR_KL", -1)
    assert export(*flags.split()).status == status


def test_a_model_that_diverges_in_fp16_fails_there_and_passes_in_fp32(export, tmp_path):
    model = hf_model(tmp_path / "model")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 400
        layer.self_attn.k_proj.weight *= 400
    model.save_pretrained(tmp_path / "model")
    assert_failed(export("-c", tmp_path / "model"), tmp_path, "--dtype fp32")
    assert export("-c", tmp_path / "model", "--dtype", "fp32").status == 0


def test_a_lint_error_fails_unless_the_neural_engine_was_not_asked_for(
    export, tmp_path, monkeypatch
):
    finding = Finding("some-rule", "error", 1, "", "It is wrong.", "Put it right.")
    monkeypatch.setattr(judging, "lint_file", lambda path: [finding])
    assert_failed(export(), tmp_path, "It is wrong. Put it right. (some-rule)")
    for flags in ("--force", "--dtype fp32", "--compute_units cpu_only"):
        result = export(*flags.split())
        assert result.status == 0 and "It is wrong." in result.err


def test_a_file_over_the_size_that_was_asked_for_fails(export, tmp_path, monkeypatch):
    folder, lower = export(*C4W, "--max_size", 0.52).json["weights_dir"], pipeline.lower

    def with_a_large_graph(quantized, target, path):
        path.write_bytes(bytes(600_000))
        return lower(quantized, target, path)

    monkeypatch.setattr(pipeline, "lower", with_a_large_graph)
    (tmp_path / "m.pte").write_bytes(EARLIER)
    assert_failed(export("-c", folder, "--max_size", 0.52), tmp_path, "0.60 MB")
    assert export("-c", folder).status == 0


def test_the_library_raises_on_a_real_program(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ane_llama.coreml.lint.MAX_PIECE_BYTES", 100_000)
    with pytest.raises(ane_llama.AneLlamaError, match="breaks the Neural Engine's rules"):
        ane_llama.export(tiny.folder, tmp_path / "m.pte", **SMALL | {"compute_units": None})
    assert list(tmp_path.iterdir()) == []


def test_another_devices_weights_are_not_taken_for_this_ones(export, tmp_path, monkeypatch):
    made_from = quantize.Plan.made_from
    with monkeypatch.context() as patch:
        patch.setattr(quantize.Plan, "made_from", lambda *x: made_from(*x) | {"device": "cuda"})
        on_gpu = Path(export(*C4W).json["weights_dir"])
        export(*C4W, "--weights_dir", tmp_path / "w")
    on_cpu = export(*C4W, "--device", "cpu").json
    assert not on_cpu["reused"] and on_cpu["weights_dir"] != str(on_gpu)
    manifest = json.loads(Path(on_cpu["weights_dir"], "manifest.json").read_text())
    assert manifest["made_from"]["device"] == "cpu"

    # A finished folder that passed its checks may move between machines.
    assert export(*C4W, "--weights_dir", tmp_path / "w").json["reused"]
    named = export(*C4W, "--weights_dir", tmp_path / "w", "--device", "cpu")
    assert named.status == 2 and "--device cuda, not cpu" in named.err
