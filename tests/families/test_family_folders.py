"""Folders of the newer families load as they are published, and others are refused by name."""

import json

import pytest
import safetensors.torch
import torch
from new_families import FULL, SLIDING, WINDOW, WRAPPERS, YARN, new_model, plain_logits
from references import eager_session, random_ids
from tiny_models import hf_model

from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.errors import AneLlamaError
from ane_llama.model.reference import reference_logits

IDS = random_ids(40)


def assert_reads_as(folder, model):
    ours = reference_logits(read_weights(open_checkpoint(folder)), IDS)
    torch.testing.assert_close(ours, plain_logits(model, IDS), atol=1e-4, rtol=0)


def edit_config(folder, remove=(), **keys):
    path = folder / "config.json"
    values = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in remove} | keys))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path)


def in_transformers(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_text_model_inside_a_multimodal_one(tmp_path, name):
    model = new_model(tmp_path, name, multimodal=True)
    others = ("mtp.layers.0.mlp.up_proj.weight", "model.audio_tower.layers.7.norm.weight")
    edit_tensors(tmp_path, lambda tensors: tensors | {key: torch.ones(3) for key in others})
    edit_config(tmp_path, eos_token_id=[1, 2])
    assert_reads_as(tmp_path, model)
    assert open_checkpoint(tmp_path).config.stop_ids == (0, 1, 2)


# The keys that their makers published with, before transformers nested them.
PUBLISHED = {
    "gemma3": (
        ("layer_types", "rope_parameters", "tie_word_embeddings", "rms_norm_eps"),
        {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "final_logit_softcapping": 3.0,
        },
    ),
    "olmo3": (("rope_parameters",), {"rope_theta": 500000, "rope_scaling": YARN}),
    "lfm2": (
        ("layer_types", "rope_parameters", "intermediate_size"),
        {"full_attn_idxs": [1], "rope_theta": 300.0, "block_ff_dim": 130},
    ),
    "gemma4_k_is_v": (
        ("per_layer_config", "rope_parameters"),
        {"global_head_dim": 32, "num_global_key_value_heads": 1},
    ),
    "qwen3_5": (("layer_types",), {"full_attention_interval": 2, "attn_output_gate": True}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_keys_as_published(tmp_path, name):
    new_model(tmp_path, name)
    edit_config(tmp_path, PUBLISHED[name][0], **PUBLISHED[name][1])
    assert_reads_as(tmp_path, in_transformers(tmp_path))


def test_lfm2s_names_are_not_taken_for_metas(tmp_path):
    assert_reads_as(tmp_path, new_model(tmp_path, "lfm2", layer_types=["conv"] * 3))


def test_k_and_v_that_a_borrowing_layer_was_saved_with_are_not_used(tmp_path):
    model = new_model(tmp_path, "gemma4")
    names = (f"model.layers.4.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm"))
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(64, 64) for name in names})
    assert_reads_as(tmp_path, model)


@pytest.mark.parametrize("blocks", [(), (2, 4)], ids=["a scale", "blocks"])
def test_weights_in_8_bit_floats(tmp_path, blocks):
    model, stored = new_model(tmp_path, "ministral3"), {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scales = (1 + torch.rand(blocks, generator=torch.Generator().manual_seed(0))) / 300
            rows, columns = blocks or (1, 1)
            block = torch.ones(weight.shape[0] // rows, weight.shape[1] // columns)
            spread = torch.kron(scales.view(rows, columns), block)
            codes = (weight / spread).to(torch.float8_e4m3fn)
            weight.copy_(codes.float() * spread)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            stored[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
    edit_tensors(tmp_path, lambda tensors: tensors | stored)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    assert_reads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "settings", "slots"),
    [
        ("mistral", {}, {"global": 32}),
        (
            "qwen2",
            {"use_sliding_window": True, "max_window_layers": 1},
            {"global": 48, "local": 32},
        ),
        ("smollm3", {"use_sliding_window": True}, {"global": 48, "local": 32}),
    ],
)
def test_a_window_does_not_cap_the_cache(tmp_path, family, settings, slots):
    model = hf_model(tmp_path, family, sliding_window=WINDOW, **settings)
    edit_config(tmp_path, remove=["layer_types"])
    session = eager_session(open_checkpoint(tmp_path), 8, 48)
    torch.testing.assert_close(session.logits(IDS), plain_logits(model, IDS), atol=1e-4, rtol=0)
    assert {name: g.slots for name, g in session.signature.interface.groups.items()} == slots


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"num_kv_shared_layers": 5}, "from another model"),
        ("gemma4", {"per_layer_config": {"2": {"skip": True}}}, "per_layer_config"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": [SLIDING, FULL]}, "each of 3 layers"),
        ("gemma3", {"rope_parameters": {"chunked_attention": {}}}, "chunked_attention"),
        ("lfm2", {"model_type": "lfm2_moe", "num_experts": 32}, r"lfm2_moe.*experts"),
        ("lfm2", {"conv_L_cache": 4}, r"conv\.conv\.weight.*conv_L_cache"),
        (
            "qwen3_5",
            {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}},
            r"qwen3_5_moe.*experts",
        ),
        ("qwen3_5", {"layer_types": ["mamba", FULL, "conv"]}, '"mamba"'),
        ("qwen3_5", {"linear_num_key_heads": 3}, "a multiple of"),
        ("olmo2", {"model_type": "gemma3n"}, "gemma3n"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, tmp_path, name, keys, words):
    for file in family(name).folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_config(tmp_path, **keys)
    with pytest.raises(AneLlamaError, match=words):
        open_checkpoint(tmp_path)
