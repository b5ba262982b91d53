"""Calibration where norms follow the sublayers, and where layers share K and V."""

import pytest
import torch
from new_families import FAMILIES, new_model, plain_logits
from references import eager_session, kl, random_ids
from tiny_models import save_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint
from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.reference import reference_logits
from ane_llama.model.weights import Weights
from ane_llama.quantization.calibration import Calibration
from ane_llama.quantization.headroom import Headroom, bounded_activations
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.rotation import Rotation
from ane_llama.quantization.transforms import FloatWeights
from ane_llama.quantization.uncalibrated import (
    uncalibrated_embedding,
    uncalibrated_head,
    uncalibrated_layer,
)

IDS = random_ids(40)
C4W = {"coreml_quantize": "c4w", "calibration_tokens": 1024}


@pytest.mark.parametrize("name", FAMILIES)
def test_rotation_and_headroom_leave_float_logits_unchanged(family, name):
    checkpoint = open_checkpoint(family(name).folder)
    config, recipe = checkpoint.config, Recipe(dtype="fp32")
    headroom = Headroom.of(dict.fromkeys(bounded_activations(config), 1e5))
    source = FloatWeights(checkpoint, headroom, Rotation.random(config, 0))
    layers = [uncalibrated_layer(source, recipe, index) for index in range(config.n_layers)]
    parts = (uncalibrated_embedding(source, recipe), layers, uncalibrated_head(source, recipe))
    weights = Weights(config, *parts, headroom.residual_scale, checkpoint.table)
    for logits in (eager_session(weights, 8, 48).logits(IDS), reference_logits(weights, IDS)):
        torch.testing.assert_close(logits, plain_logits(family(name).model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["olmo2", "gemma4_k_is_v", "lfm2", "qwen3_5"])
def test_calibrated_to_8_bits_next_to_nothing_is_lost(family, unlowered, tmp_path, name):
    options = C4W | {"coreml_quantize": "c8w", "rounding": "calibrated"}
    ane_llama.export(family(name).folder, tmp_path / "m.pte", **options)
    logits = eager_session(unlowered[0].weights, 8, 48).logits(IDS)
    assert kl(plain_logits(family(name).model, IDS), logits) < 0.002


@pytest.mark.parametrize(("name", "embedding"), [("gemma3", "4,32"), ("lfm2", "4,0")])
def test_an_embedding_that_is_not_rotated_gets_groups(
    family, unlowered, tmp_path, monkeypatch, name, embedding
):
    monkeypatch.setattr("ane_llama.quantization.budget.choose", lambda *_: {})
    exported = ane_llama.export(family(name).folder, tmp_path / "m.pte", **C4W)
    assert exported.signature.quantization.embedding == embedding
    assert unlowered[0].weights.embedding.scales.shape[1] == (2 if embedding == "4,32" else 1)


def outlier_channels(model):
    """Large in the weights where they are small in the stream, and the other way round."""
    sizes = torch.ones(64)
    sizes[:3], sizes[3:6] = 30, 1 / 30
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or name.endswith("layernorm.weight"):
            weight *= sizes
        elif name.endswith(
            (
                "q_proj.weight",
                "k_proj.weight",
                "v_proj.weight",
                "gate_proj.weight",
                "up_proj.weight",
            )
        ):
            weight /= sizes
        elif name == "model.norm.weight":
            weight *= 6 / sizes


def test_the_graphs_own_rotation_tames_outliers(unlowered, tmp_path, monkeypatch):
    save_tokenizer(tmp_path)
    model = new_model(tmp_path, "olmo2", change=outlier_channels, attention_bias=False)
    options = C4W | {"embedding_quantize": "8,0", "no_cache": True, "force": True}
    ane_llama.export(tmp_path, tmp_path / "m.pte", **options)
    monkeypatch.setattr(InputRotation, "of", lambda scales: InputRotation(scales[:, None] * 0 + 1))
    ane_llama.export(tmp_path, tmp_path / "m.pte", **options)
    rotated, plain = (
        kl(plain_logits(model, IDS), reference_logits(each.weights, IDS)) for each in unlowered
    )
    assert rotated < 0.6 * plain


def test_an_export_goes_on_with_the_k_and_v_that_later_layers_borrow(
    family, unlowered, tmp_path, monkeypatch
):
    def export(name):
        folder = tmp_path / name
        ane_llama.export(family("gemma4").folder, tmp_path / "m.pte", weights_dir=folder, **C4W)
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "lock"}

    whole, layer = export("whole"), Calibration.layer

    def stops_at_a_borrower(self, index, gradients):
        if index == 3:
            raise KeyboardInterrupt
        return layer(self, index, gradients)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Calibration, "layer", stops_at_a_borrower)
        export("resumed")
    assert export("resumed") == whole
