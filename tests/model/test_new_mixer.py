"""A mixer from outside the package exports, and equals its plain form inside transformers."""

import json
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from references import hf_logits, kl, random_ids
from shift_mixer import FAMILY, LastRow
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.checkpoints.families import FAMILIES
from ane_llama.runtime.state import KINDS

DIM, CACHE, SINKS = 64, 16, 4


def add_shift(layer, generator):
    """Run the sublayer a token at a time after attention, and return its weights."""
    weights = {
        name: torch.randn(DIM, DIM, generator=generator) / 8 for name in ("carried", "now", "out")
    }
    weights["norm"] = 1 + 0.3 * torch.randn(DIM, generator=generator)
    seen = {}

    def after_attention(module, inputs, outputs):
        attended, *rest = outputs
        before, added = torch.zeros(DIM), []
        for x in (seen["x"] + attended)[0]:
            normed = torch.nn.functional.rms_norm(x, (DIM,), weights["norm"], 1e-5)
            added.append(weights["out"] @ (before * (weights["now"] @ normed)))
            before = weights["carried"] @ normed
        return (attended + torch.stack(added), *rest)

    layer.input_layernorm.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0]))
    layer.self_attn.register_forward_hook(after_attention)
    return weights


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "shifty", FAMILY)
    monkeypatch.setitem(KINDS, "last_row", LastRow)
    folder, generator = tmp_path / "model", torch.Generator().manual_seed(1)
    save_tokenizer(folder)
    model = hf_model(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for index, layer in enumerate(model.model.layers):
        for name, weight in add_shift(layer, generator).items():
            tensors[f"model.layers.{index}.shift.{name}.weight"] = weight
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "shifty"}))
    return SimpleNamespace(folder=folder, model=model)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "fp32"}, 1e-6),
        ({"backend": "xnnpack"}, 1e-6),
        ({"coreml_quantize": "c4w", "calibration_tokens": 1024}, 0.15),
    ],
    ids=["coreml", "xnnpack", "c4w"],
)
def test_it_equals_its_plain_form(toy, tmp_path, options, limit):
    exported = ane_llama.export(
        toy.folder, tmp_path / "m.pte", seq_length=8, cache_size=CACHE, **options
    )
    model, ids = ane_llama.load(exported.path), random_ids(45)
    assert kl(hf_logits(toy.model, ids, CACHE, SINKS), model.session.logits(ids)) < limit
    if "coreml_quantize" in options:
        return

    # Through trees of draft tokens, and then from a prompt that it must go back for.
    for prompt in ("the dog, the dog, the", "the dog ran"):
        model.generate(prompt, temperature=0, n_steps=40)
        result = model.last
        logits = hf_logits(toy.model, result.prompt_token_ids + result.token_ids, CACHE, SINKS)
        assert logits.argmax(1)[len(result.prompt_token_ids) - 1 : -1].tolist() == result.token_ids
        assert len(result.token_ids) > result.decode_calls + 1

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(ane_llama.AneLlamaError, match="last_row"),
    ):
        patch.delitem(KINDS, "last_row")
        ane_llama.load(exported.path)
