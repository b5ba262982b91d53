"""Each way of storing stories260K writes the golden story, and a broken file is named."""

import argparse
import json
import shutil

import pytest
import torch
from references import eager_session
from safetensors.torch import load_file, save_file
from tiny_models import META_NAMES, hf_model, meta_state, save_meta, save_tokenizer

from ane_llama.checkpoints import open_checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import load_tokenizer

TORCHTUNE = {
    "attention_norm.weight": "sa_norm.scale",
    "ffn_norm.weight": "mlp_norm.scale",
    "norm.weight": "norm.scale",
    "attention.wo": "attn.output_proj",
    **{f"attention.w{x}": f"attn.{x}_proj" for x in "qkv"},
    "feed_forward": "mlp",
}
PLACEHOLDERS = {
    "empty": b"",
    "web page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
}


def renamed(state, names):
    for old, new in names.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def save_shards(state, folder, embedding_axis, count=2):
    for i in range(count):
        shard = {}
        for name, tensor in state.items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            shard[name] = tensor.chunk(count, axis)[i].clone() if tensor.ndim == 2 else tensor
        torch.save(shard, folder / f"consolidated.{i:02}.pth")


def save_bin(state, folder):
    hf = {}
    for name, tensor in state.items():
        if ".wq." in name or ".wk." in name:
            tensor = torch.cat([torch.cat([head[0::2], head[1::2]]) for head in tensor.split(8)])
        words = {new: old for old, new in META_NAMES.items()}
        prefix = "" if "output" in name else "model."
        hf[prefix + ".".join(words.get(word, word) for word in name.split("."))] = tensor
    torch.save(
        hf | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        folder / "pytorch_model.bin",
    )


WRITERS = {
    "bare": lambda s, f: torch.save(s | {"rope.freqs": torch.ones(4)}, f / "model.pth"),
    "legacy_pickle": lambda s, f: torch.save(
        s, f / "model.pth", _use_new_zipfile_serialization=False
    ),
    "compiled": lambda s, f: torch.save(
        {"model": {f"_orig_mod.{k}": v for k, v in s.items()}}, f / "a.pt"
    ),
    "torchtune": lambda s, f: torch.save(renamed(s, TORCHTUNE), f / "model.pth"),
    "llama2_shards": lambda s, f: save_shards(s, f, embedding_axis=1),
    "llama3_shards": lambda s, f: save_shards(s, f, embedding_axis=0),
    "pytorch_model_bin": save_bin,
}


def assert_golden(checkpoint, shared):
    """Greedy decoding writes a text exactly when each token is the best after those before it."""
    tokenizer = load_tokenizer(shared / "stories260K")
    ids = tokenizer.encode_prompt((shared / "stories260K/greedy_200.txt").read_text())
    logits = eager_session(checkpoint, seq_length=64, cache_size=256, n_sinks=0).logits(ids[:-1])
    assert logits.argmax(-1).tolist() == ids[1:]
    assert len(ids) == 201


@pytest.mark.parametrize("form", WRITERS)
def test_golden_story(shared, tmp_path, form):
    WRITERS[form](torch.load(shared / "stories260K/stories260K.pt")["model"], tmp_path)
    params = json.loads((shared / "stories260K/params.json").read_text()) | {"vocab_size": -1}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert_golden(open_checkpoint(tmp_path), shared)


def test_llama2c_with_and_without_params(shared, tmp_path):
    alone = open_checkpoint(shutil.copy(shared / "stories260K/stories260K.pt", tmp_path))
    assert_golden(alone, shared)
    assert alone.config == open_checkpoint(shared / "stories260K").config
    assert (alone.config.stop_ids, alone.config.trained_length) == ((1,), 512)
    (tmp_path / "params.json").write_text('{"n_heads": 4, "n_kv_heads": 2}')
    with pytest.raises(AneLlamaError, match=r'"n_heads": 4.*"n_heads": 8'):
        open_checkpoint(tmp_path)


@pytest.fixture
def model(tmp_path):
    return hf_model(tmp_path)


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, None, "missing"),
        ("lm_head.weight", None, "tie_word_embeddings"),
        (UP, torch.ones(95, 64), r"\[95, 64\].*96"),
        (UP, torch.ones(96, 64, dtype=torch.int8), "quantized"),
        (UP, torch.full((96, 64), torch.nan), "nan"),
        (UP, torch.full((96, 64), -1e5), "65504"),
        ("model.layers.0.mlp.router.weight", torch.ones(2), "unknown"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "does not provide"),
    ],
)
def test_bad_tensor(model, tmp_path, name, tensor, cause):
    state = model.state_dict() | {name: tensor}
    save_file({k: v for k, v in state.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(AneLlamaError, match=f"{name}.*{cause}"):
        open_checkpoint(tmp_path).read("layers.1.up")


def test_tied_embedding_stored_as_the_head(tmp_path):
    model = hf_model(tmp_path, tie_word_embeddings=True)
    state = renamed(load_file(tmp_path / "model.safetensors"), {"model.embed_tokens": "lm_head"})
    save_file(state, tmp_path / "other.safetensors")
    checkpoint = open_checkpoint(tmp_path / "other.safetensors")
    assert torch.equal(checkpoint.read("embedding"), model.lm_head.weight)
    assert checkpoint.hf_folder is None


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"vocab_size": 32000}, r'\[320, 64\].*"vocab_size": 32000'),
        ({"n_layers": 3}, '"n_layers": 3.*2 layers'),
        ({"n_kv_heads": 4}, r'\[32, 64\].*"n_kv_heads": 4'),
        ({"hidden_dim": None, "multiple_of": 256}, r'\[96, 64\].*"multiple_of": 256'),
        ({"use_scaled_rope": True}, "`rope_scale_factor`"),
        ({"attention_qkv_bias": True}, "wq.bias is missing"),
    ],
)
def test_params_against_tensors(model, tmp_path, params, message):
    with pytest.raises(AneLlamaError, match=message):
        open_checkpoint(*save_meta(model, tmp_path / "meta", **params))


def test_factor_with_no_effect(model, tmp_path):
    with pytest.raises(AneLlamaError, match="no effect"):
        open_checkpoint(tmp_path, rope_scale_factor=8)


@pytest.mark.parametrize("missing", [0, 1, 3])
def test_missing_meta_shard(model, tmp_path, missing):
    weights, _ = save_meta(model, tmp_path / "meta", vocab_size=-1)
    weights.unlink()
    save_shards(meta_state(model), weights.parent, embedding_axis=0, count=4)
    (weights.parent / f"consolidated.0{missing}.pth").unlink()
    with pytest.raises(AneLlamaError, match=f"consolidated.0{missing}.pth is missing"):
        open_checkpoint(weights.parent)


def test_missing_safetensors_shard(model, tmp_path):
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    lost = max((tmp_path / "shards").glob("*.safetensors"))
    lost.unlink()
    with pytest.raises(AneLlamaError, match=f"{lost.name} is missing"):
        open_checkpoint(tmp_path / "shards")


def test_two_sets_in_one_folder(model, tmp_path, caplog):
    save_meta(hf_model(tmp_path / "other", seed=1), tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    checkpoint.read("head").zero_()
    assert torch.equal(checkpoint.read("head"), model.lm_head.weight)
    assert "Using model.safetensors, not model.pth" in caplog.text


@pytest.mark.parametrize("cause", [*PLACEHOLDERS, "cut off"])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "meta/model.pth", "meta/params.json"]
)
def test_failed_download(model, tmp_path, name, cause):
    save_meta(model, tmp_path / "meta")
    file = tmp_path / name
    file.write_bytes(PLACEHOLDERS.get(cause, file.read_bytes()[:-30]))
    with pytest.raises(AneLlamaError, match=f"{name}.*{cause}"):
        open_checkpoint(file.parent)


def test_pickle_that_needs_code(tmp_path):
    torch.save({"args": argparse.Namespace()}, tmp_path / "model.pth")
    with pytest.raises(AneLlamaError, match=r"run code \(argparse.Namespace"):
        open_checkpoint(tmp_path)


def test_names_in_any_case(model, tmp_path):
    save_tokenizer(tmp_path)
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_suffix(file.suffix.upper()))
    checkpoint = open_checkpoint(tmp_path)
    assert torch.equal(checkpoint.read("head"), model.lm_head.weight)
    assert checkpoint.tokenizer.chat_template
