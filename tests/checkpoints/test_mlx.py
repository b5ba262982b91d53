"""The folders that mlx-lm saves: some that it wrote, and others by a plain model of its format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from new_families import new_model
from references import random_ids
from safetensors.torch import load_file, save_file
from tiny_models import hf_model

from ane_llama.analysis.stages.in_transformers import NotLoaded, their_logits
from ane_llama.checkpoints import mlx_quantization, open_checkpoint, read_weights
from ane_llama.errors import AneLlamaError
from ane_llama.model.reference import reference_logits

GOLDEN = Path(__file__).parents[1] / "mlx_folders"
IDS = random_ids(12)


def logits(checkpoint, ids=IDS):
    return reference_logits(read_weights(checkpoint), ids)


def assert_as_in_mlx(checkpoint, name):
    recorded = load_file(GOLDEN / "logits.safetensors")
    ours = logits(checkpoint, recorded["ids"].tolist())
    torch.testing.assert_close(ours, recorded[name], atol=2e-4, rtol=0)


def assert_as_in_transformers(checkpoint, model):
    expected = model(input_ids=torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits(checkpoint), expected, atol=2e-4, rtol=0)


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "golden")


@pytest.mark.parametrize("name", ["llama", "llama-lora", "qwen3_5", "qwen3_5-dora"])
def test_what_mlx_lm_wrote_gives_its_logits(name, caplog):
    checkpoint = open_checkpoint(GOLDEN / name)
    assert_as_in_mlx(checkpoint, name)
    assert checkpoint.quantized_as.startswith("MLX ") and not caplog.records
    with pytest.raises(NotLoaded, match=r"MLX|mlx-lm"):
        their_logits(checkpoint, [IDS])


def packed(codes, bits):
    """A row is one long number, with its first code lowest, cut into words of 32 bits."""
    numbers = [sum(code << bits * i for i, code in enumerate(row)) for row in codes.tolist()]
    starts = range(0, codes.shape[1] * bits, 32)
    words = [[number >> start & 0xFFFFFFFF for start in starts] for number in numbers]
    return torch.tensor(words, dtype=torch.uint32)


def quantize(folder, bits, group_size, only=""):
    """Rewrites the folder's matrices as MLX's, and returns what they then stand for."""
    tensors, floats = load_file(folder / "model.safetensors"), {}
    for name, weight in list(tensors.items()):
        if weight.ndim != 2 or weight.shape[1] % group_size or only not in name:
            continue
        groups = weight.unflatten(1, (-1, group_size))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales, biases = ((high - low) / (2**bits - 1)).half(), low.half()
        codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
        floats[name] = (codes * scales.float() + biases).flatten(1)
        tensors[name] = packed(codes.flatten(1).long(), bits)
        tensors[name.replace(".weight", ".scales")] = scales[..., 0]
        tensors[name.replace(".weight", ".biases")] = biases[..., 0]
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization={"bits": bits, "group_size": group_size})
    return floats


@pytest.mark.parametrize(
    ("bits", "group_size"), [(1, 32), (2, 64), (3, 128), (4, 64), (5, 32), (6, 128), (8, 32)]
)
def test_each_width_against_the_plain_packing(tmp_path, monkeypatch, bits, group_size):
    monkeypatch.setattr(mlx_quantization, "_BLOCK_VALUES", 3000)
    model = hf_model(tmp_path, intermediate_size=128, attention_bias=True, num_hidden_layers=1)
    model.load_state_dict(quantize(tmp_path, bits, group_size), strict=False)
    checkpoint = open_checkpoint(tmp_path)
    assert_as_in_transformers(checkpoint, model)
    assert checkpoint.quantized_as == f"MLX {bits}-bit"


def test_a_huge_matrix_is_read_in_its_scales_type(tmp_path, monkeypatch):
    monkeypatch.setattr(mlx_quantization, "_MOST_FP32_VALUES", 320 * 64 - 1)
    hf_model(tmp_path)
    expected = quantize(tmp_path, 4, 32, "embed")["model.embed_tokens.weight"].half()
    torch.testing.assert_close(
        open_checkpoint(tmp_path).read("embedding"), expected, atol=0, rtol=0
    )


def test_scales_may_lie_in_another_shard_and_widths_may_be_unlisted(golden):
    folder = golden / "qwen3_5"
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for number in (1, 2):
        shard = {name: x for name, x in tensors.items() if name.endswith("scales") == (number == 1)}
        save_file(shard, folder / f"model-0000{number}-of-00002.safetensors")
    stale = {"weight_map": {"a": "model-00001-of-00005.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    edit(folder / "config.json", quantization={"bits": 8, "group_size": 32})
    assert_as_in_mlx(open_checkpoint(folder), "qwen3_5")


def test_a_quantized_vision_tower_is_not_looked_at(golden):
    path = golden / "qwen3_5/model.safetensors"
    tower = {
        "vision_tower.proj.weight": torch.zeros(2, 4, 3, dtype=torch.uint32),
        "vision_tower.proj.scales": torch.zeros(2, 4, 1),
    }
    save_file(load_file(path) | tower, path)
    assert_as_in_mlx(open_checkpoint(golden / "qwen3_5"), "qwen3_5")


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (None, 'has no "quantization"'),
        ({"bits": 4, "group_size": 32, "mode": "ternary"}, "ternary"),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "not a matrix in MLX's mxfp4 mode"),
        ({"bits": 4, "group_size": 24}, "groups of 24"),
        ({"bits": 2, "group_size": 64}, "has shape"),
    ],
)
def test_a_config_that_does_not_fit_the_packing(golden, stated, words):
    edit(golden / "qwen3_5/config.json", quantization=stated, quantization_config=stated)
    with pytest.raises(AneLlamaError, match=words):
        open_checkpoint(golden / "qwen3_5")


def in_mlx_layout(model, family, prefix):
    tensors = {}
    for name, weight in model.state_dict().items():
        if weight.ndim == 3:
            weight = weight.transpose(1, 2)
        if family == "qwen3_5" and "norm" in name and "linear_attn" not in name:
            weight = weight + 1
        tensors[prefix + name] = weight.clone(memory_format=torch.contiguous_format)
    return tensors


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "gemma3", "gemma4"])
def test_a_float_model_and_a_full_fine_tune_of_one_layer(tmp_path, family):
    model, tuned = (new_model(tmp_path / str(seed), family, seed) for seed in (0, 1))
    prefix = "" if family == "lfm2" else "language_model."
    shutil.copytree(tmp_path / "0", tmp_path / "mlx")
    save_file(in_mlx_layout(model, family, prefix), tmp_path / "mlx/model.safetensors")
    assert_as_in_transformers(open_checkpoint(tmp_path / "mlx"), model)

    # In a Qwen3.5 the second has no convolution to show whose gains it holds.
    for layer in (0, 1):
        tensors = in_mlx_layout(tuned, family, prefix)
        own = {name: x for name, x in tensors.items() if f"layers.{layer}." in name}
        folder = save_adapter(tmp_path / f"full{layer}", own, fine_tune_type="full")
        layers = model.model.layers
        layers[layer], untuned = tuned.model.layers[layer], layers[layer]
        for base in ("0", "mlx"):
            assert_as_in_transformers(open_checkpoint(tmp_path / base, adapter=folder), model)
        layers[layer] = untuned


def save_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapters.safetensors")
    usual = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 20.0}}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


def lora(model, paths, size):
    """Merges a random one into the model, and returns its tensors."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for path in paths:
        weight = model.get_submodule(path).weight
        inputs_first = weight if "embed" in path else weight.T
        a, b = (size * torch.randn(4, n, generator=generator) for n in inputs_first.shape)
        inputs_first += 20 * a.T @ b
        tensors |= {f"{path}.lora_a": a.T.contiguous(), f"{path}.lora_b": b}
    return tensors


@pytest.mark.parametrize(("family", "follows"), [("olmo2", True), ("gemma3", False)])
def test_lora_on_an_embedding_whose_tied_head_is_stored_too(tmp_path, family, follows):
    model = new_model(tmp_path / "base", family, tie_word_embeddings=True)
    stored = {name: weight.clone() for name, weight in model.state_dict().items()}
    save_file(stored, tmp_path / "base/model.safetensors")
    folder = save_adapter(tmp_path / "adapter", lora(model, ["model.embed_tokens"], 0.03))
    expected = (model.state_dict() if follows else stored)["lm_head.weight"]
    head = open_checkpoint(tmp_path / "base", adapter=folder).read("head")
    torch.testing.assert_close(head, expected)


def test_a_numbered_checkpoint_is_used_only_when_named(golden):
    folder, base = golden / "llama-lora", golden / "llama"
    last, early = folder / "adapters.safetensors", folder / "0000100_adapters.safetensors"
    save_file({name: 0 * weight for name, weight in load_file(last).items()}, early)
    for source, name in ((folder, "llama-lora"), (last, "llama-lora"), (early, "llama")):
        assert_as_in_mlx(open_checkpoint(source), name)
        assert_as_in_mlx(open_checkpoint(base, adapter=source), name)
    with pytest.raises(AneLlamaError, match="not named as an adapter"):
        open_checkpoint(base, adapter=shutil.copy(early, folder / "best.safetensors"))
    last.unlink()
    with pytest.raises(AneLlamaError, match=f"such as {early.name}"):
        open_checkpoint(folder)


def test_the_base_is_looked_for_from_where_it_was_trained(golden, tmp_path, monkeypatch):
    hf_model(tmp_path / "llama")
    monkeypatch.chdir(tmp_path)
    assert_as_in_mlx(open_checkpoint("golden/llama-lora"), "llama-lora")
    monkeypatch.chdir(golden)
    assert_as_in_mlx(open_checkpoint(Path("llama-lora").rename(tmp_path / "moved")), "llama-lora")


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("base_bits", "bits", "size"),
    [(None, None, 0.02), (4, 4, 0.005), (4, 4, 0.03), (4, None, 0.005), (None, 4, 0.02)],
)
def test_a_fused_model_does_not_get_its_adapter_again(
    tmp_path, base_bits, bits, size, fused, beside
):
    model = hf_model(tmp_path / "base")
    rounded = quantize(tmp_path / "base", base_bits, 32, "proj") if base_bits else {}
    if fused:
        model.load_state_dict(rounded, strict=False)
    paths = [name for name, _ in model.named_modules() if name.endswith("proj")]
    tensors = lora(model, paths, size)
    adapter = save_adapter(tmp_path / "adapter", tensors, model=str(tmp_path / "base"))
    folder = adapter if beside else tmp_path / "weights"
    if fused:
        model.save_pretrained(folder)
    else:
        hf_model(folder)
    if bits:
        quantize(folder, bits, 32, "proj")
    assert (open_checkpoint(folder, adapter=adapter).adapter is None) == fused


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"fine_tune_type": "ia3"}, "ia3"),
        ({"fine_tune_type": "dora"}, "lacks DoRA's magnitudes"),
        ({"fine_tune_type": "full"}, 'lora_a .* does not go with "fine_tune_type": "full"'),
        ({"lora_parameters": {"rank": 2, "alpha": 16}}, 'lacks "scale"'),
        ({"lora_parameters": {"rank": 8, "scale": 20}}, "rank 8"),
        ({"lora_parameters": None, "rank": 2, "alpha": 16}, "Fuse it"),
        ({"model": None}, "names no base"),
        ({"model": "qwen3_5"}, "base needs"),
    ],
)
def test_refused_adapters(golden, keys, words):
    edit(golden / "llama-lora/adapter_config.json", **keys)
    with pytest.raises(AneLlamaError, match=words):
        open_checkpoint(golden / "llama-lora")


def test_verify_says_why_transformers_has_no_word_on_renamed_tensors(tmp_path):
    hf_model(tmp_path, "granitemoehybrid")
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {
        name.replace("shared_mlp.output_linear", "mlp.down_proj"): weight
        for name, weight in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors", {"format": "mlx"})
    with pytest.raises(NotLoaded, match=r"does not find .*output_linear"):
        their_logits(open_checkpoint(tmp_path), [IDS])


def test_verify_says_that_it_cannot_compare_an_adapter(cli, tiny, fp32_pte, tmp_path):
    untrained = {"lm_head.lora_a": torch.ones(64, 4), "lm_head.lora_b": torch.zeros(4, 320)}
    folder = save_adapter(tmp_path / "adapter", untrained, model=str(tiny.folder))
    result = cli("verify", "-m", fp32_pte, "-c", folder)
    assert result.status == 0 and "does not read mlx-lm's adapters" in result.out
