"""peft's adapters on convolutions, recurrences and multimodal models, against its forward pass."""

import peft
import pytest
import torch
import transformers
from new_families import new_model
from references import random_ids
from safetensors.torch import load_file, save_file

from ane_llama.analysis.stages.in_transformers import their_logits
from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.model.reference import reference_logits

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = [*random_ids(12), 7]
ALL = {"target_modules": "all-linear"}
# By name: the family, whether it is inside a multimodal model, and the adapter's settings.
KINDS = {
    "olmo2": ("olmo2", False, ALL | {"modules_to_save": ["q_norm"]}),
    "lfm2": ("lfm2", False, ALL | {"use_dora": True}),
    "lfm2_biases": ("lfm2", False, {"target_modules": ["in_proj"], "bias": "all"}),
    "qwen3_5": ("qwen3_5", True, ALL | {"use_dora": True}),
    "qwen3_5_saved": (
        "qwen3_5",
        False,
        {"target_modules": ["q_proj"], "modules_to_save": ["linear_attn", "input_layernorm"]},
    ),
    "ministral3": ("ministral3", True, {"target_modules": ["q_proj", "lm_head", "linear_1"]}),
    "gemma3": ("gemma3", True, {"target_modules": ["q_proj", "embed_tokens", "fc1"]}),
    "gemma3_tokens": ("gemma3", True, ALL | {"trainable_token_indices": [7]}),
    "gemma4": ("gemma4", True, {"target_modules": r".*language_model.*(proj|gate|projection)"}),
    "gemma4_table": ("gemma4", False, {"target_modules": ["embed_tokens_per_layer"]}),
}


def trained(model, folder, **lora):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval().requires_grad_(False)(input_ids=torch.tensor([IDS])).logits[0]


def assert_equal(tmp_path, expected):
    checkpoint = open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter")
    ours = reference_logits(read_weights(checkpoint), IDS)
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)
    return checkpoint


def assert_verify_compares_with(checkpoint, expected):
    torch.testing.assert_close(their_logits(checkpoint, [IDS])[0], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(tmp_path, kind):
    family, multimodal, lora = KINDS[kind]
    model = new_model(tmp_path / "base", family, multimodal=multimodal)
    expected = trained(model, tmp_path / "adapter", **lora)
    assert_verify_compares_with(assert_equal(tmp_path, expected), expected)


def test_one_trained_on_the_text_model_of_a_multimodal_folder(tmp_path):
    new_model(tmp_path / "base", "qwen3_5", multimodal=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = trained(model, tmp_path / "adapter", **ALL)
    assert_verify_compares_with(assert_equal(tmp_path, expected), expected)


def test_the_names_that_transformers_4_gave_a_multimodal_model(tmp_path):
    model = new_model(tmp_path / "base", "gemma3", multimodal=True)
    expected = trained(model, tmp_path / "adapter", target_modules=["q_proj"])
    path = tmp_path / "adapter/adapter_model.safetensors"
    older = {
        name.replace("model.language_model", "language_model.model"): weight
        for name, weight in load_file(path).items()
    }
    assert any("model.language_model.model.layers" in name for name in older)
    save_file(older, path)
    assert_verify_compares_with(assert_equal(tmp_path, expected), expected)


def test_lora_on_k_and_v_that_a_layer_borrows_changes_nothing(tmp_path):
    model = new_model(tmp_path / "base", "gemma4")
    expected = trained(model, tmp_path / "adapter", target_modules=["k_proj"])
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    unread = {name.replace(".0.", ".3."): x.clone() for name, x in tensors.items() if ".0." in name}
    assert not unread.keys() & tensors.keys()
    save_file(tensors | unread, path)
    assert_equal(tmp_path, expected)
