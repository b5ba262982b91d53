import pytest
import torch
from references import eager_session, hf_logits, random_ids
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.model.matrix import Matrix
from ane_llama.model.weights import Weights
from ane_llama.quantization.gptq import HessianFactor, _sweep, round_matrix
from ane_llama.quantization.headroom import Headroom
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.rotation import Rotation
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.samples import fixed, openings, sample
from ane_llama.quantization.scheme import Scheme
from ane_llama.quantization.sensitivity import measure_sensitivity, output_factor
from ane_llama.quantization.transforms import FloatWeights
from ane_llama.quantization.uncalibrated import (
    uncalibrated_embedding,
    uncalibrated_head,
    uncalibrated_layer,
)
from ane_llama.tokenizers import load_tokenizer


def correlated(size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, size, generator=generator) * torch.logspace(0, -1.5, size)
    return x @ x.T + 0.01 * torch.eye(size)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_rotation_and_headroom_leave_float_logits_unchanged(tmp_path, family, settings):
    model, ids = hf_model(tmp_path, family, **settings), random_ids(30)
    checkpoint = open_checkpoint(tmp_path)
    peaks = {
        (i, name): 1e5
        for i in range(2)
        for name in ("q", "k", "v", "gate", "up", "down.in", "residual")
    }
    source = FloatWeights(checkpoint, Headroom.of(peaks), Rotation.random(checkpoint.config, 0))
    recipe = Recipe(dtype="fp32")
    layers = [uncalibrated_layer(source, recipe, i) for i in range(2)]
    parts = (uncalibrated_embedding(source, recipe), layers, uncalibrated_head(source, recipe))
    weights = Weights(checkpoint.config, *parts, source.reference.residual_scale)
    assert weights.residual_scale == 1 / 16
    torch.testing.assert_close(
        eager_session(weights, 8, 32).logits(ids), hf_logits(model, ids), atol=1e-4, rtol=0
    )


def test_the_sweep_equals_solving_for_the_remaining_weights_after_each_rounding(monkeypatch):
    monkeypatch.setattr("ane_llama.quantization.gptq._BLOCK", 6)
    monkeypatch.setattr("ane_llama.quantization.gptq._PANEL", 16)
    moment, weight = (
        correlated(40, 0),
        torch.randn(40, 5, generator=torch.Generator().manual_seed(1)),
    )
    hessian = HessianFactor.of(moment)
    codes, losses = _sweep(weight, hessian, Scheme(4), torch.full((40, 5), 0.3), None)
    h, expected = moment[hessian.order][:, hessian.order].double(), torch.zeros(40, 5).double()
    for j in range(40):
        best = weight[j:] + torch.linalg.solve(
            h[j:, j:], h[j:, :j] @ (weight[:j] - 0.3 * expected[:j])
        )
        expected[j] = (best[0] / 0.3).round().clamp(-8, 7)
    assert torch.equal(codes.double(), expected)
    error = weight - 0.3 * expected
    torch.testing.assert_close(losses.double(), (error * (h @ error)).sum(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "scheme", [Scheme(4), Scheme(4, 32), Scheme(8), Scheme(4, 32, True), Scheme(4, tabled=True)]
)
def test_each_kind_of_feedback_lowers_the_loss(scheme):
    matrix = Matrix(torch.randn(96, 64, generator=torch.Generator().manual_seed(0)))
    inputs, outputs = correlated(64, 1), correlated(96, 2)

    def loss(rounded):
        assert torch.equal(rounded.scales, rounded.scales.half().float())
        assert -scheme.top <= int(rounded.values.min()) < int(rounded.values.max()) < scheme.top
        error = rounded.dense() - matrix.values
        return torch.trace(outputs @ error @ inputs @ error.T)

    one_side, two_sides = (
        round_matrix(matrix, HessianFactor.of(inputs), scheme, 4, g)
        for g in (None, HessianFactor.of(outputs))
    )
    assert loss(two_sides) < 0.8 * loss(one_side) < 0.4 * loss(nearest(matrix, scheme))


@pytest.mark.parametrize("dead_size", [0.02, 0])
def test_other_rows_errors_do_not_bring_dead_heads_alive(dead_size):
    """As in Q of OLMo 2's first layer, where most rows are tiny and have next to no gradient."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(256, 64, generator=generator)
    gradients = torch.randn(300, 256, generator=generator)
    weight[64:] *= dead_size
    gradients[:, 64:] *= 1e-3
    outputs = output_factor(gradients.T @ gradients, weight)
    inputs = HessianFactor.of(torch.eye(64))
    errors = round_matrix(Matrix(weight), inputs, Scheme(4), 1, outputs).dense() - weight
    # Alone, a row loses about a ninth of its length in 4 bits.
    assert (errors.norm(dim=1) <= 0.25 * weight.norm(dim=1) + 1e-5).all()


def test_a_row_of_zeros_stays_zero():
    matrix = Matrix(torch.zeros(2, 8))
    for rounded in (
        nearest(matrix, Scheme(4)),
        round_matrix(matrix, HessianFactor.of(torch.eye(8)), Scheme(4), 2),
    ):
        assert torch.equal(rounded.dense(), matrix.values)


def test_samples_follow_their_scripts_and_record_the_models_predictions(tiny):
    checkpoint, tokenizer = open_checkpoint(tiny.folder), load_tokenizer(tiny.folder)
    samples = sample(
        read_weights(checkpoint),
        [fixed([5, 6, 7]), *openings(checkpoint.config, tokenizer, 2, 0)],
        64,
        0,
    )
    plain, _, dialogue = samples.tokens.tolist()
    assert plain[:3] == [5, 6, 7]
    assert tokenizer.decode(dialogue).startswith("user\n") and "\nassistant\n" in tokenizer.decode(
        dialogue
    )
    torch.testing.assert_close(
        samples.top_logits[0], hf_logits(tiny.model, plain).topk(8).values, atol=0.1, rtol=0
    )


def test_sensitivity_finds_the_matrices_that_matter(tmp_path):
    model = hf_model(tmp_path)
    model.model.layers[0].mlp.down_proj.weight *= 1e-3  # this MLP now adds nothing
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    source = FloatWeights(checkpoint, None, Rotation.random(checkpoint.config, 0))
    costs = measure_sensitivity(
        source, torch.tensor(random_ids(256)).view(8, 32), 0, lambda *_: None
    ).costs
    assert len(costs) == 2 * 7 + 2  # the head and the embedding
    assert set(sorted(costs, key=costs.get)[:3]) == {
        f"layers.0.{name}" for name in ("gate", "up", "down")
    }


def test_each_scheme_suits_its_own_weights():
    def error(scheme, weight):
        return (
            (
                round_matrix(Matrix(weight), HessianFactor.of(torch.eye(2048)), scheme, 4).dense()
                - weight
            )
            .square()
            .mean()
        )

    normal = torch.randn(8, 2048, generator=torch.Generator().manual_seed(0))
    # Max's 1960 figures for 16 levels on a normal distribution: free, and evenly spaced.
    assert error(Scheme(4, tabled=True), normal) == pytest.approx(0.009497, rel=0.06)
    assert error(Scheme(3, tabled=True), normal) == pytest.approx(0.03454, rel=0.06)  # 8 levels
    assert error(Scheme(4), normal) == pytest.approx(0.01154, rel=0.08)
    assert error(Scheme(4, zero_points=True), normal + 3) < 0.4 * error(Scheme(4), normal + 3)


def test_a_massive_activation_does_not_drown_out_the_other_tokens(tmp_path, unlowered, monkeypatch):
    """As in Granite: on a few tokens one hidden unit is enormous, and it writes to the stream."""
    save_tokenizer(tmp_path)
    model = hf_model(tmp_path, num_hidden_layers=3, mlp_bias=True)
    table, mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
    table[:, 0], table[::40, 0] = 0, 30
    model.model.layers[0].self_attn.o_proj.weight[0] = 0
    for matrix in (mlp.gate_proj, mlp.up_proj):
        matrix.weight[5], matrix.weight[5, 0] = 0, 200
    mlp.gate_proj.bias[5] = -600  # so that it is shut for all other tokens
    model.save_pretrained(tmp_path)

    def kl():
        options = {
            "coreml_quantize": "c4w",
            "calibration_tokens": 2048,
            "embedding_quantize": "8,0",
            "no_cache": True,
            "force": True,
        }
        return ane_llama.export(
            tmp_path, tmp_path / "m.pte", dtype="fp32", **options
        ).signature.quality.kl

    weighed = kl()
    monkeypatch.setattr(
        "ane_llama.quantization.emphasis.token_weights", lambda x: torch.ones_like(x[..., :1])
    )
    assert weighed < 0.2 * kl() and weighed < 0.04


def test_the_integer_sampler_with_an_fp16_cache_follows_the_model_despite_outliers(
    tmp_path, monkeypatch
):
    model = hf_model(tmp_path, hidden_size=320, intermediate_size=320, mlp_bias=True)
    model.model.layers[0].input_layernorm.weight[7] = 8
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("ane_llama.quantization.samples.CACHE_BYTES", 1)
    samples = sample(read_weights(open_checkpoint(tmp_path)), [fixed([i]) for i in range(9)], 16, 0)
    for row in (0, 8):
        expected = hf_logits(model, samples.tokens[row].tolist()).gather(1, samples.top_ids[row])
        assert (samples.top_logits[row] - expected).abs().mean() < 0.05
