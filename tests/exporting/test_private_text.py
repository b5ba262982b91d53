"""A user's calibration text shapes the weights, and is stored nowhere."""

import json
import shutil

import pytest
import safetensors.torch
from conftest import RELEASED

import ane_llama
from ane_llama.pte.container import read_contents
from ane_llama.pte.ngram_table import NgramTable
from ane_llama.quantization.folder import digest
from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers.text import PASSAGE

SECRET = "Order 7731 was paid with card 4000 1234 5678 9010."
BITS = 20  # of each token in a context's key
SHAPES = {"seq_length": 4, "cache_size": 12, "compute_units": "cpu_only"}


def trigrams(ids):
    return set(zip(ids, ids[1:], ids[2:], strict=False))


def table_trigrams(packed):
    contexts = NgramTable.unpack(packed).contexts.tolist()
    mask = 2**BITS - 1
    return {tuple((key >> BITS * back & mask) - 1 for back in (2, 1, 0)) for key in contexts}


@pytest.mark.parametrize("tokens", [256, 2048], ids=["enough text", "made up with samples"])
def test_no_run_of_its_ids_is_in_the_file_or_the_folder(tiny, tmp_path, tokens):
    (tmp_path / "own.txt").write_text(f"{SECRET} {PASSAGE} {SECRET}")
    options = {"coreml_quantize": "c4w", "calibration_tokens": tokens, **SHAPES}
    result = ane_llama.export(
        tiny.folder, tmp_path / "m.pte", calibration=tmp_path / "own.txt", **options
    )
    secret = trigrams(load_tokenizer(tiny.folder).encode(SECRET))

    in_table = table_trigrams(read_contents(result.path).ngram_table)
    assert len(in_table) > 1000 and not secret & in_table
    assert not secret & table_trigrams((result.weights_dir / "ngram_table.npz").read_bytes())
    for file in result.weights_dir.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(file).items():
            if not tensor.is_floating_point() and tensor.element_size() > 1:
                assert not secret & trigrams(tensor.flatten().tolist()), (file, name)


@pytest.mark.parametrize("name", ["weights1", "weights2"])
def test_an_older_folder_that_was_made_from_a_text_passes_on_no_table(tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / "w")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    manifest["made_from"]["calibration"] = digest([[1, 2, 3]])
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest(manifest)}))

    path = ane_llama.export(folder, tmp_path / "m.pte", seq_length=4, cache_size=28).path
    assert not table_trigrams(read_contents(path).ngram_table)
    expected, model = json.loads((RELEASED / f"{name}.json").read_text()), ane_llama.load(path)
    model.generate(expected["prompt"], temperature=0, n_steps=len(expected["token_ids"]))
    assert model.last.token_ids == expected["token_ids"]
