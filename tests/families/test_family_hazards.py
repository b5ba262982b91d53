"""What is reported to break real weights in fp16, planted in random ones."""

import pytest
import torch
from new_families import new_model, plain_logits
from references import kl, random_ids
from tiny_models import save_tokenizer

import ane_llama
from ane_llama.model.activations import static, static_softplus

FP16_MAX, IDS = 65504, random_ids(70)


def scaled(model, ending, factor, where=slice(None)):
    for name, weight in model.named_parameters():
        if name.endswith(ending):
            weight[where] *= factor


def huge_stream(model):
    """Two channels of the stream grow, through gains after the sublayers. Later gains hide them."""
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight[:2] = 60000
        layer.post_attention_layernorm.weight[2:] *= 3000
        layer.post_feedforward_layernorm.weight[2:] *= 3000


def large_gains(model):
    """So that Q, K and the MLP pass fp16's range before the norms that follow them."""
    for layer in model.model.layers:
        layer.input_layernorm.weight.fill_(300)
        layer.pre_feedforward_layernorm.weight.fill_(300)
    scaled(model, ("q_proj.weight", "k_proj.weight", "o_proj.weight"), 100)


def gemma(model):
    huge_stream(model)
    large_gains(model)


def raw_stream(model):
    """With no norm in front, the projections read a stream that needs headroom itself."""
    scaled(model, "embed_tokens.weight", 1e4)
    scaled(model, "layernorm.weight", 3e4)


def large_products(model):
    scaled(model, "in_proj.weight", 100)
    scaled(model, "conv.out_proj.weight", 1e-3)


def nearly_equal_keys(model):
    """Every token writes all of its value, under almost one key, and nothing decays."""
    model.model.embed_tokens.weight[:, 0] = 1
    for layer in model.model.layers[::2]:
        net = layer.linear_attn
        net.in_proj_qkv.weight[net.key_dim : 2 * net.key_dim, 1:] *= 0.02
        net.in_proj_b.weight[:, 0] = 1
        net.A_log.fill_(-9)


def tiny_values_and_wild_decays(model):
    """Values are near fp16's subnormals, and some tokens' decays pass its range."""
    for layer in model.model.layers[::2]:
        net = layer.linear_attn
        net.conv1d.weight[2 * net.key_dim :] *= 1e-3
        net.norm.weight *= 10
        net.in_proj_a.weight *= 20
        net.A_log.copy_(torch.tensor([-3.0, 0, 2.7, 5]))


def huge_values(model):
    for layer in model.model.layers[::2]:
        layer.linear_attn.conv1d.weight[2 * layer.linear_attn.key_dim :] *= 400


def largest_activation(model):
    peaks = []
    hooks = [
        module.register_forward_hook(lambda _, inputs, output: peaks.append(inputs[0].abs().max()))
        for name, module in model.named_modules()
        if name.endswith(("norm", "_proj"))
    ]
    plain_logits(model, IDS)
    for hook in hooks:
        hook.remove()
    return max(peaks)


@pytest.mark.parametrize(
    ("name", "hazard", "overflows", "settings"),
    [
        ("gemma3", gemma, True, {}),
        ("gemma4", gemma, True, {}),
        ("olmo2", raw_stream, True, {}),
        ("lfm2", large_products, True, {"conv_bias": False}),
        ("qwen3_5", nearly_equal_keys, False, {}),
        ("qwen3_5", tiny_values_and_wild_decays, False, {}),
        ("qwen3_5", huge_values, False, {}),
        ("ministral3", lambda model: scaled(model, "o_proj.weight", 3e4), True, {}),
    ],
)
def test_fp16_on_the_emulator(tmp_path, name, hazard, overflows, settings):
    save_tokenizer(tmp_path)
    model = new_model(tmp_path, name, change=hazard, **settings)
    assert (largest_activation(model) > FP16_MAX) == overflows
    path = ane_llama.export(tmp_path, tmp_path / "m.pte", seq_length=32, cache_size=96).path
    expected = plain_logits(model, IDS)
    assert kl(expected, expected.roll(1, 0)) > 0.1  # the hazard has left a model to get wrong
    assert kl(expected, ane_llama.load(path).session.logits(IDS)) < 0.002


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (static("silu"), torch.nn.functional.silu),
        (static("gelu_tanh"), lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        (static_softplus, torch.nn.functional.softplus),
    ],
)
def test_activations_over_all_of_fp16(ours, exact):
    x = torch.arange(2**16).short().view(torch.float16)
    x = x[x.isfinite()]
    expected = exact(x.double())
    torch.testing.assert_close(ours(x.float()).double(), expected, rtol=1e-6, atol=1e-6)
    tolerance = 1e-7 if ours is static_softplus else 2e-3  # a small decay needs all its digits
    torch.testing.assert_close(ours(x).double(), expected, rtol=3e-3, atol=tolerance)
