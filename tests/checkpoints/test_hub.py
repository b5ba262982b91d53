"""Hugging Face ids through the real client, whose requests a function here answers."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
import torch
from gguf_files import save_gguf
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import save_file
from tiny_models import hf_model, save_tokenizer

from ane_llama.checkpoints import open_checkpoint, open_tokenizer
from ane_llama.errors import AneLlamaError

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(failure=None, listings=0, downloaded=[], folder=tmp_path / "remote")
    state.model = hf_model(state.folder / COMMITS["main"])
    save_tokenizer(state.folder / COMMITS["main"])

    def answer(request):
        if isinstance(state.failure, Exception):
            raise state.failure
        if state.failure:
            return httpx2.Response(state.failure[0], headers={"X-Error-Code": state.failure[1]})
        verb, revision, name = re.search(
            r"owner/name/?(\w*)/?(\w*)/?(.*)", request.url.path
        ).groups()
        commit = COMMITS.get(revision or "main", revision)
        root = state.folder / commit
        if not root.exists():
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb != "resolve":
            state.listings += revision == commit
            files = [
                {"rfilename": str(file.relative_to(root))}
                for file in root.rglob("*")
                if file.is_file()
            ]
            return httpx2.Response(200, json={"id": "owner/name", "sha": commit, "siblings": files})
        data = (root / name).read_bytes()
        if request.method == "GET":
            state.downloaded.append(name)
        headers = {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha256(data).hexdigest(),
            "Content-Length": str(len(data)),
        }
        return httpx2.Response(200, headers=headers, content=data)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    yield state
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_one_listing_and_one_set_of_weights(hub):
    remote = hub.folder / COMMITS["main"]
    (remote / "model.safetensors").unlink()
    hub.model.save_pretrained(remote, max_shard_size="100KB")
    wanted = {file.name for file in remote.iterdir()}
    duplicates = ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.model", "tekken.json")
    for name in (*duplicates, "vocab.json", "merges.txt", "README.md"):
        (remote / name).touch()
    checkpoint = open_checkpoint("owner/name")
    assert checkpoint.hf_folder == checkpoint.folder
    assert torch.equal(checkpoint.read("head"), hub.model.lm_head.weight)
    assert (hub.listings, sorted(hub.downloaded)) == (1, sorted(wanted))


@pytest.mark.parametrize("failure", [httpx2.ConnectError("no route"), (403, ""), (503, "")])
def test_a_cached_model_needs_no_hub_and_shows_no_bar(cli, hub, failure):
    flags = ("run", "--use_eager", "-c", "owner/name", "--n_steps", 2, "--seed", 0)
    first, again = cli(*flags), cli(*flags)
    hub.failure = failure
    assert first.out == again.out == cli(*flags).out != "" and "%" not in again.err


def test_a_revision_a_folder_and_a_file(hub):
    other = hf_model(hub.folder / COMMITS["v2"] / "runs" / "last", seed=1)
    for source in (
        "owner/name/runs/last@v2",
        f"owner/name/runs/last/model.safetensors@{COMMITS['v2']}",
    ):
        for hub.failure in (None, httpx2.ConnectError("no route")):
            assert torch.equal(open_checkpoint(source).read("head"), other.lm_head.weight)
    hub.failure = None
    assert open_tokenizer("owner/name").chat_template and "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("source", "failure", "advice"),
    [
        ("owner/name", (403, "GatedRepo"), "Accept its licence"),
        ("owner/name", (404, "RepoNotFound"), "Check the spelling"),
        ("owner/name", (403, ""), "refused access.*403"),
        ("owner/name", httpx2.ConnectError("no route"), "offline"),
        ("owner/name@v9", None, "no revision v9"),
        ("owner/name/other", None, "no file or folder other"),
        ("out/model.pth", AssertionError(), "does not exist"),
    ],
)
def test_hub_failures(hub, source, failure, advice):
    hub.failure = failure
    with pytest.raises(AneLlamaError, match=advice):
        open_checkpoint(source)


def save_head_adapter(folder, base, alpha):
    """It adds `alpha` to every weight of the head."""
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": alpha, "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    lora = {
        "base_model.model.lm_head.lora_A.weight": torch.ones(1, 64),
        "base_model.model.lm_head.lora_B.weight": torch.ones(320, 1),
    }
    save_file(lora, folder / "adapter_model.safetensors")


def test_an_adapter_whose_base_is_a_gguf(hub, tmp_path):
    remote = hub.folder / COMMITS["v2"] / "lora"
    remote.mkdir(parents=True)
    save_gguf(hub.folder / COMMITS["main"], hub.folder / COMMITS["main"] / "m.gguf")
    save_head_adapter(remote, "owner/name/m.gguf", alpha=2)
    (remote / "pytorch_model_fsdp.bin").touch()
    checkpoint = open_checkpoint("owner/name/lora@v2")
    assert torch.equal(checkpoint.read("head"), hub.model.lm_head.weight + 2)
    assert checkpoint.tokenizer.chat_template
    assert not {"model.safetensors", "lora/pytorch_model_fsdp.bin"} & set(hub.downloaded)


def test_a_cached_base_tells_whether_an_adapter_is_merged(hub, tmp_path):
    folder = tmp_path / "both"
    hub.model.lm_head.weight += 1e-4
    hub.model.save_pretrained(folder)
    save_head_adapter(folder, "owner/name", alpha=1e-4)
    with pytest.raises(AneLlamaError, match="cannot be told"):
        open_checkpoint(folder)
    assert not hub.downloaded
    open_checkpoint("owner/name")
    assert torch.equal(open_checkpoint(folder).read("head"), hub.model.lm_head.weight)


def test_an_index_of_shards_that_the_repository_lacks_is_passed_over(hub):
    remote = hub.folder / COMMITS["main"]
    (remote / "model.safetensors").unlink()
    hub.model.save_pretrained(remote, max_shard_size="300KB")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(open_checkpoint("owner/name").read("head"), hub.model.lm_head.weight)


@pytest.mark.parametrize("file", ["adapters.safetensors", "0000100_adapters.safetensors"])
def test_an_mlx_adapter_and_the_quantized_base_that_it_names(hub, file):
    golden, remote = Path(__file__).parents[1] / "mlx_folders", hub.folder / COMMITS["v2"]
    shutil.copytree(golden / "llama", remote / "llama-4bit")
    shutil.copytree(golden / "llama-lora", remote / "lora")
    shutil.copy(remote / "lora/adapters.safetensors", remote / "lora/0000100_adapters.safetensors")
    path = remote / "lora/adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"model": "owner/name/llama-4bit@v2"})
    )
    inside = "lora" if file == "adapters.safetensors" else f"lora/{file}"
    head = open_checkpoint(f"owner/name/{inside}@v2").read("head")
    assert torch.equal(head, open_checkpoint(golden / "llama-lora").read("head"))
    weights = [name for name in hub.downloaded if name.endswith(".safetensors")]
    assert weights == [f"lora/{file}", "llama-4bit/model.safetensors"]


def test_the_template_for_tools_is_downloaded(hub):
    folder = hub.folder / COMMITS["main"] / "additional_chat_templates"
    folder.mkdir()
    (folder / "tool_use.jinja").write_text("{{ tools }}")
    assert "tool_use.jinja" in [file.name for file in open_tokenizer("owner/name").files]
