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
from ane_llama.checkpoints.adapter import Adapter
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError

IDS = [*random_ids(30), 7, 9]
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
TIED, BIASES = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}


def adapted(folder, base=None, rows=None, seed=0, size=0.1, **lora):
    """Saves `base` and `adapter` in the folder, and returns the model as it was trained."""
    save_tokenizer(folder / "base")
    model = hf_model(folder / "base", **base or {})
    model.name_or_path = str(folder / "base")
    torch.manual_seed(seed)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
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
    "mica": ALL | {"init_lora_weights": "mica"},
    "nora": ALL | {"init_lora_weights": "nora"},
    "for_training_only": ALL | {"lora_dropout": 0.1, "task_type": "CAUSAL_LM", "velora_config": {}},
    "monteclora": ALL | {"monteclora_config": {"num_samples": 2}},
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
    assert_equal(open_checkpoint(tmp_path / "adapter" / "adapter_model.safetensors"), model)
    configure(tmp_path, base_model_name_or_path="gone")
    assert_equal(open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter"), model)
    meta = save_meta(hf_model(tmp_path / "again"), tmp_path / "meta")
    assert_equal(open_checkpoint(*meta, adapter=tmp_path / "adapter"), model)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert_equal(open_checkpoint(tmp_path / "base"), model)
    assert open_checkpoint(tmp_path / "base" / "model.safetensors").adapter is None
    assert "without the LoRA" in caplog.text


def test_a_trainers_spare_files_are_passed_over(model, tmp_path):
    folder = tmp_path / "adapter"
    for name in ("scaler.pt", "optimizer.bin", "pytorch_model_fsdp.bin", "mp_rank_00_states.pt"):
        (folder / name).touch()
    value_head = {"v_head.summary.weight": torch.ones(1, 64)}
    save_file(value_head, folder / "value_head.safetensors")
    assert_equal(open_checkpoint(folder), model)
    shutil.copy(tmp_path / "base" / "config.json", folder)
    for state in (value_head, model.state_dict()):
        torch.save(state, folder / "pytorch_model.bin")
        assert_equal(open_checkpoint(folder), model)


def save_beside_adapter(model, tmp_path, merged, dtype=torch.float32):
    """Puts the base or the merged model into the adapter's folder."""
    weights = model.merge_and_unload() if merged else hf_model(tmp_path / "again")
    weights.to(dtype).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("base_at_hand", [False, True])
@pytest.mark.parametrize(
    ("lora", "dtype"),
    [
        (ALL | {"r": 1, "seed": 1}, torch.float32),
        (ALL | {"r": 32, "seed": 2, "lora_alpha": 32, "size": 0.03}, torch.bfloat16),
        (ALL | {"use_dora": True, "seed": 3}, torch.bfloat16),
        (KINDS["plain"] | {"seed": 4, "size": 1.0}, torch.float16),
        (ENDS | {"seed": 5}, torch.float32),
    ],
)
def test_weights_beside_an_adapter_get_it_once(tmp_path, lora, dtype, base_at_hand, merged):
    folder = save_beside_adapter(adapted(tmp_path, **lora), tmp_path, merged, dtype)
    if not base_at_hand:
        shutil.rmtree(tmp_path / "base")
    for adapter in (None, folder):
        assert (open_checkpoint(folder, adapter=adapter).adapter is None) == merged


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("lora", [ALL | {"size": 1e-3}, KINDS["pissa"]])
def test_an_adapter_that_does_not_show_needs_its_base_or_the_users_word(tmp_path, lora, merged):
    model = adapted(tmp_path, **lora)
    folder = save_beside_adapter(model, tmp_path, merged)
    assert_equal(open_checkpoint(folder), model)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(AneLlamaError, match=r"model.safetensors as `checkpoint`.* as `adapter`"):
        open_checkpoint(folder)
    if merged:
        assert_equal(open_checkpoint(folder / "model.safetensors"), model)
    else:
        assert_equal(open_checkpoint(folder, adapter=folder), model)


def test_a_merged_model_that_was_saved_over_its_base(model, tmp_path):
    model.save_pretrained(tmp_path / "base")
    model.merge_and_unload().save_pretrained(tmp_path / "base")
    assert_equal(open_checkpoint(tmp_path / "base"), model)


def test_its_own_generation_config_replaces_the_bases(model, tmp_path):
    folder, base = tmp_path / "adapter", GenerationDefaults(temperature=0.9, top_k=5)
    assert Adapter(folder).generation(base) == base
    (folder / "generation_config.json").write_text('{"temperature": 0.2, "eos_token_id": 7}')
    assert Adapter(folder).generation(base) == GenerationDefaults(temperature=0.2)
    assert open_checkpoint(folder).config.stop_ids == (0, 7)


def test_its_own_tokenizer_and_template(model, tmp_path):
    (tmp_path / "adapter" / "chat_template.jinja").write_text("ab{{ messages[0].content }}")
    tokenizer = open_checkpoint(tmp_path / "adapter").tokenizer
    assert tokenizer.decode(tokenizer.chat_template.user_prefix()) == "ab"
    assert tokenizer.bos_id is None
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
        ({"novel_switch": False, "novel_scale": 2}, "novel_scale.*merge_and_unload"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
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
