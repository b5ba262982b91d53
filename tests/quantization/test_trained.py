"""Weights from quantization-aware training keep their integers."""

import pytest
import torch
from references import eager_session, hf_logits, kl, random_ids
from tiny_models import hf_model

from ane_llama.model.matrix import Matrix
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import Scheme
from ane_llama.quantization.trained import with_own_integers


def train(model, spared=()):
    """Round the matrices as torchao does, and return their integers."""
    integers = {}
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and not any(word in name for word in spared):
            scales = weight.abs().amax(1, keepdim=True) / 7.5
            integers[name] = (weight / scales).round().clamp(-8, 7)
            weight.copy_((integers[name] * scales).bfloat16())
    return integers


@pytest.mark.parametrize(
    ("settings", "spared", "raised"),
    [
        ({"tie_word_embeddings": True}, (), ()),
        (
            {"family": "granite", "attention_bias": True},
            ("embed", "lm_head", "0.mlp.down"),
            ("layers.0.down", "head.0"),
        ),
    ],
)
def test_the_integers_are_kept(cli, tmp_path, unlowered, settings, spared, raised):
    integers = train(model := hf_model(tmp_path, **settings), spared)
    model.save_pretrained(tmp_path)
    for _ in ("made", "reused"):
        assert (
            "kept exactly"
            in cli(
                "export", "-c", tmp_path, "-n", tmp_path / "m.pte", "--coreml-quantize", "c4w"
            ).err
        )
    made, ids = unlowered[-1], random_ids(40)
    for name, module in {"q": "self_attn.q_proj", "down": "mlp.down_proj"}.items():
        assert torch.equal(
            made.weights.layers[1].matrices[name].values.float(),
            integers[f"model.layers.1.{module}.weight"],
        )
    assert (made.quantization.rounding, made.quantization.eight_bit) == ("kept", raised)
    logits, expected = (
        eager_session(made.weights.resident(), 8, 40).logits(ids),
        hf_logits(model, ids),
    )
    assert kl(expected, logits) < 1e-3
    torch.testing.assert_close(logits, expected, atol=0.15, rtol=0)


def test_what_only_looks_like_integers_is_not_taken_for_them():
    weight = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    outlier = weight.clone().index_fill_(1, torch.tensor([3]), 300)
    five_bit = nearest(Matrix(weight), Scheme(5)).dense()
    groups = nearest(Matrix(weight), Scheme(4, 32)).dense()
    for other in (weight, outlier, five_bit, groups):
        assert with_own_integers(Matrix(other), Scheme(4)) is None
