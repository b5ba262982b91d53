"""LoRA adapters as peft saves them, against peft's own forward pass."""

import json
import re
import shutil

import peft
import pytest
import torch
from references import eager_session, hf_logits, random_ids
from safetensors.torch import load_file, save_file
from tiny_models import hf_model, save_meta, save_tokenizer

import ane_llama
from ane_llama.checkpoints import open_checkpoint

IDS = [*random_ids(30), 7, 9]
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
TIED, BIASES = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}


def adapted(folder, base=None, rows=None, **lora):
    """Saves `base` and `adapter` in the folder, and returns the model as it was trained."""
    save_tokenizer(folder / "base")
    model = hf_model(folder / "base", **base or {})
    model.name_or_path = str(folder / "base")
    torch.manual_seed(0)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model.eval().requires_grad_(False)


def assert_equal(checkpoint, model):
    torch.testing.assert_close(
        eager_session(checkpoint, 8, 16, 2).logits(IDS),
        hf_logits(model, IDS, 16, 2),
        atol=1e-4,
        rtol=0,
    )


KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rslora": ALL | {"use_rslora": True},
    "patterns": ALL
    | {
        "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.up_proj": 7},
        "alpha_pattern": {"0.self_attn.o_proj": 20},
    },
    "some_layers": {
        "target_modules": ["o_proj", "up_proj"],
        "layers_to_transform": [1],
        "exclude_modules": ["up_proj"],
    },
    "dora": ALL | {"use_dora": True, "base": BIASES},
    "ends": ENDS,
    "ends_dora": ENDS | {"use_dora": True},
    "ends_tied": ENDS | {"base": TIED},
    "embedding_tied": {"target_modules": ["embed_tokens"], "base": TIED},
    "kept_tied": {"target_modules": ["embed_tokens"], "base": TIED, "ensure_weight_tying": True},
    "saved": ALL | {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "saved_linear": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["mlp", "k_proj"],
        "base": BIASES,
    },
    "saved_embedding_tied": ALL | {"modules_to_save": ["embed_tokens"], "base": TIED},
    "saved_and_kept_tied": ALL
    | {"modules_to_save": ["embed_tokens"], "base": TIED, "ensure_weight_tying": True},
    "grown": ALL | {"rows": 324},
    "grown_ends_tied": ENDS | {"rows": 324, "base": TIED},
    "grown_saved_tied": ALL | {"rows": 324, "modules_to_save": ["embed_tokens"], "base": TIED},
    "tokens": ALL | {"trainable_token_indices": [9, 7]},
    "tokens_grown_tied": ALL
    | {"trainable_token_indices": {"embed_tokens": [7, 323]}, "rows": 324, "base": TIED},
    "biases": {
        "target_modules": ["q_proj", "down_proj"],
        "bias": "all",
        "lora_bias": True,
        "base": BIASES,
    },
    "pissa": ALL | {"init_lora_weights": "pissa"},
    "olora": ALL | {"init_lora_weights": "olora"},
    "fused": ALL
    | {
        "use_dora": True,
        "base": {"family": "phi3", "rope_parameters": {"partial_rotary_factor": 0.5}},
    },
    "granite4": ENDS
    | {
        "target_modules": ["embed_tokens", "input_linear", "output_linear"],
        "base": {"family": "granitemoehybrid"},
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(tmp_path, kind, caplog):
    model = adapted(tmp_path, **KINDS[kind])
    assert_equal(open_checkpoint(tmp_path / "adapter"), model)
    assert not [record for record in caplog.records if record.name.startswith("ane_llama")]


@pytest.fixture
def model(tmp_path):
    return adapted(tmp_path, **ALL)


def configure(folder, **keys):
    path = folder / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_each_way_to_name_it(model, tmp_path, caplog):
    (tmp_path / "adapter" / "scaler.pt").touch()  # as in a trainer's checkpoint
    assert_equal(open_checkpoint(tmp_path / "adapter" / "adapter_model.safetensors"), model)
    configure(tmp_path, base_model_name_or_path="gone")
    assert_equal(open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter"), model)
    meta = save_meta(hf_model(tmp_path / "again"), tmp_path / "meta")
    assert_equal(open_checkpoint(*meta, adapter=tmp_path / "adapter"), model)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert_equal(open_checkpoint(tmp_path / "base"), model)
    assert (
        open_checkpoint(tmp_path / "base" / "model.safetensors").adapter is None
        and "without the LoRA" in caplog.text
    )


def test_its_own_tokenizer_and_template(model, tmp_path):
    (tmp_path / "adapter" / "chat_template.jinja").write_text("ab{{ messages[0].content }}")
    tokenizer = open_checkpoint(tmp_path / "adapter").tokenizer
    assert (
        tokenizer.decode(tokenizer.chat_template.user_prefix()) == "ab" and tokenizer.bos_id is None
    )
    save_tokenizer(tmp_path / "adapter", bos=True)
    assert open_checkpoint(tmp_path / "adapter").tokenizer.bos_id == 3


def test_export_and_verify(cli, tmp_path, unlowered, monkeypatch):
    model = adapted(tmp_path, **KINDS["grown_ends_tied"])
    both = ("-c", tmp_path / "base", "--adapter", tmp_path / "adapter")
    for source in (both[:2], both):
        assert not cli(
            "export", *source, "-n", tmp_path / "m.pte", "--dtype", "fp32", "--json"
        ).json["reused"]
    monkeypatch.undo()
    path = ane_llama.export(
        tmp_path / "adapter",
        tmp_path / "m.pte",
        dtype="fp32",
        seq_length=8,
        cache_size=40,
        no_cache=True,
    ).path
    logits = ane_llama.load(path, engine="emulator").session.logits(IDS)
    torch.testing.assert_close(logits, hf_logits(model, IDS), atol=1e-4, rtol=0)
    result = cli("verify", "-m", path, *both)
    assert result.status == 0 and "to transformers and peft" in result.out


def test_verify_notices_a_small_adapter_that_was_left_out(cli, tiny, fp32_pte, model, tmp_path):
    configure(tmp_path, lora_alpha=0.05)
    result = cli("verify", "-m", fp32_pte, "-c", tiny.folder, "--adapter", tmp_path / "adapter")
    assert result.status == 1 and "the base alone" in result.out


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"base_model_name_or_path": "unsloth/Llama-3.2-1B-bnb-4bit"},
            "copy, most likely of unsloth/Llama-3.2-1B. .*--adapter",
        ),
        ({"base_model_name_or_path": "/no/such/base"}, "does not exist.*--adapter"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"r": 8}, "rank 8"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"(": 2}}, "pattern"),
    ],
)
def test_refused_settings(refused, model, tmp_path, keys, words):
    configure(tmp_path, **keys)
    assert re.search(words, refused("run", "--use_eager", "-c", tmp_path / "adapter"))


def test_unused_tensors_and_other_bases_are_refused(refused, model, tmp_path):
    run = ("run", "--use_eager", "--adapter", tmp_path / "adapter", "-c", tmp_path / "other")
    for sizes, words in (
        ({"intermediate_size": 32}, "but the base needs"),
        ({"num_hidden_layers": 1}, "no such module"),
    ):
        hf_model(tmp_path / "other", **sizes)
        assert words in refused(*run)
    tensors = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    save_file(tensors | {"base_model.model.score.weight": torch.zeros(2, 64)}, path)
    assert "score.weight" in refused(*run)
    path.unlink()
    assert "lacks adapter_model.safetensors" in refused(*run)
