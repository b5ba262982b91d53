"""Q and K biases like Qwen2's, whose product is far larger than the differences between scores."""

import pytest
import torch
from conftest import SMALL
from references import hf_logits, kl, random_ids
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.coreml.lint import lint
from ane_llama.coreml.program import read_program
from ane_llama.model.scoring import Score
from ane_llama.quantization.quality import FP16_KL, FP16_UPSETS


def biased(folder, size, channel, zero_rows=True, trained_length=64):
    model = hf_model(
        folder,
        "qwen2",
        hidden_size=32,
        num_attention_heads=2,
        num_hidden_layers=1,
        rope_theta=1e6,
        max_position_embeddings=trained_length,
    )
    for linear in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        linear.bias[channel] = size
        if zero_rows:
            linear.weight[[channel, channel + 8]] = 0
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


@pytest.mark.parametrize(("size", "zero_rows"), [(64, True), (256, True), (512, True), (48, False)])
def test_the_shift_is_taken_out_exactly_also_when_the_sinks_move(tmp_path, size, zero_rows):
    biased(tmp_path, size, 7, zero_rows)
    checkpoint, ids = open_checkpoint(tmp_path), random_ids(1200)
    exact, half = (
        from_checkpoint(checkpoint, dtype).resized(32, 16).session for dtype in ("fp32", "fp16")
    )
    assert kl(exact.logits(ids), half.logits(ids)) < 1e-4 and half.manager.sink_shift > 1000


@pytest.mark.parametrize(("size", "channel"), [(512, 7), (48, 5)])
def test_the_shift_stays_out_far_into_a_text(tmp_path, size, channel):
    """By position 20,000, RoPE has rotated these channels by 0.1 and 3.6 radians."""
    biased(tmp_path, size, channel, trained_length=512)
    checkpoint, ids = open_checkpoint(tmp_path), random_ids(20_500)
    exact, half = (
        from_checkpoint(checkpoint, dtype).resized(128, 256).session.logits_after(ids, 20_000)
        for dtype in ("fp32", "fp16")
    )
    assert kl(exact, half) < 1e-4


def test_the_file_gives_transformers_logits_and_passes_verify(cli, tmp_path):
    model, ids = biased(tmp_path, 512, 7), random_ids(50)
    result = ane_llama.export(tmp_path, tmp_path / "m.pte", **SMALL | {"cache_size": 56})
    assert kl(hf_logits(model, ids), ane_llama.load(result.path).session.logits(ids)) < 1e-4
    assert result.signature.interface.states[0].key_offset and not result.signature.fp16_loss
    assert cli("verify", "-m", result.path, "-c", tmp_path).status == 0
    findings = lint(read_program(result.path))
    assert [finding.rule for finding in findings if finding.severity != "note"] == []


def test_a_shift_that_must_stay_fails_the_export_and_verify(cli, tmp_path):
    model = biased(tmp_path, 300, 4)  # this channel turns too quickly for its bias to be a constant
    for linear in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
        linear.weight *= 3
    model.save_pretrained(tmp_path)
    path = tmp_path / "m.pte"
    refusal = cli("export", "-c", tmp_path, "-n", path)
    assert refusal.status == 1 and "--dtype fp32" in refusal.err and not path.exists()
    cli("export", "-c", tmp_path, "-n", path, "--force")
    stages = cli("verify", "-m", path, "-c", tmp_path, "--json").json["stages"]
    failed = next(stage for stage in stages if stage["status"] == "failed")
    assert failed["name"] == "lowered_program" and "--dtype fp32" in failed["detail"]


def test_a_flat_model_cannot_hide_changed_favourites_behind_a_small_kl():
    logits, noise = (
        0.1 * torch.randn(200, 320, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 1)
    )
    rough, rounded = (
        Score().add(ours, reference=logits) for ours in (logits + noise / 4, logits.half().float())
    )
    assert rough.kl < FP16_KL and rough.upsets > FP16_UPSETS > rounded.upsets == 0
