"""What was released keeps working: flags, documented Python names, and files. Only add to this."""

import inspect
import json
from dataclasses import fields

import pytest
import torch
from conftest import RELEASED

import ane_llama
from ane_llama.cli.parsing import parse
from ane_llama.exporting.options import ExportOptions
from ane_llama.exporting.pipeline import Exported

# By command: a flag's spellings, and values that it takes.
FLAGS = json.loads((RELEASED / "flags.json").read_text())
REQUIRED = {
    "export": "-c x",
    "verify": "-m x -c x",
    "eval": "--text x",
    "sweep": "--text x",
    "inspect": "-m x",
}


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_parses(command):
    base = [command, *REQUIRED.get(command, "").split()]
    for spellings, values in FLAGS[command].items():
        *short, long = spellings.split()
        for flag in (*short, *("--" + long[2:].replace(a, b) for a, b in ("_-", "-_"))):
            for words in [[flag, value] for value in values] or [[flag]]:
                given = getattr(parse(base + words), long[2:].replace("-", "_"))
                assert (words[-1] in str(given)) if values else (given is True), words


def test_the_public_names():
    assert sorted(ane_llama.__all__) == [
        "AneLlamaError",
        "InputManager",
        "evaluate",
        "export",
        "load",
        "sweep",
        "upgrade",
        "verify",
    ]
    assert all(callable(getattr(ane_llama, name)) for name in ane_llama.__all__)


def test_the_documented_arguments_and_results(tiny, fp32_pte, tmp_path):
    def defaults(function):
        return {
            name: p.default for name, p in inspect.signature(function).parameters.items()
        }.items()

    assert list(inspect.signature(ane_llama.export).parameters)[:2] == ["checkpoint", "output_name"]
    assert defaults(ane_llama.export) >= {("output_name", "model.pte")}
    assert defaults(ane_llama.load) >= {
        ("path", inspect.Parameter.empty),
        *dict.fromkeys(("tokenizer", "engine", "n_sinks")).items(),
    }
    options = {flag.split()[-1][2:].replace("-", "_") for flag in FLAGS["export"]}
    assert (
        options - {"checkpoint", "output_name", "use_cache_list", "json", "verbose"}
        <= vars(ExportOptions()).keys()
    )
    assert {"path", "bytes", "seconds", "signature"} <= {field.name for field in fields(Exported)}

    model = ane_llama.load(path=fp32_pte, tokenizer=tiny.folder, engine="emulator", n_sinks=2)
    options = dict.fromkeys(("n_steps", "seed", "max_seq_length"))
    options |= {"temperature": 0.6, "top_p": 0.9, "top_k": 0, "speculation": True}
    assert model.last is None
    assert model.generate(prompt="a", **options | {"n_steps": 2}) == model.last.text
    keys = "text prompt_token_ids token_ids stop_reason engine decode_calls prefill_seconds"
    keys += " decode_seconds reused_tokens tool_calls"
    assert set(keys.split()) <= vars(model.last).keys()

    manager = ane_llama.InputManager(signature=model.signature, n_sinks=1, cache_size=9)
    manager.prepare(tokens=[5, 6], parents=None)
    manager.commit(new_kv=[torch.zeros(model.signature.cache_shape(8))] * 4, rows=None)
    assert (manager.position, manager.room, manager.sink_shift, manager.slot_positions[1]) == (
        2,
        8,
        0,
        1,
    )
    manager.reset()
    assert manager.position == 0


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pte")), ids=lambda path: path.name)
def test_files_of_released_formats_still_run(path):
    expected, model = (
        json.loads(path.with_suffix(".json").read_text()),
        ane_llama.load(path, engine="emulator"),
    )
    model.generate(expected["prompt"], temperature=0, n_steps=len(expected["token_ids"]))
    assert model.last.token_ids == expected["token_ids"]


def test_released_files_of_a_trained_model_give_their_recorded_ids(shared):
    for name, expected in json.loads((shared / "released/expected.json").read_text()).items():
        model = ane_llama.load(
            shared / "released" / name, engine="emulator" if "coreml" in name else None
        )
        for key, options in {
            "token_ids": {"temperature": 0},
            "seed_5_token_ids": {"seed": 5},
        }.items():
            if key in expected:
                model.generate(expected["prompt"], n_steps=len(expected[key]), **options)
                assert model.last.token_ids == expected[key], (name, key)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("weights*/")), ids=lambda path: path.name)
def test_weights_folders_of_released_formats_still_export(path, tmp_path):
    expected = json.loads(path.with_suffix(".json").read_text())
    model = ane_llama.load(
        ane_llama.export(path, tmp_path / "m.pte", seq_length=4, cache_size=28).path
    )
    model.generate(expected["prompt"], temperature=0, n_steps=len(expected["token_ids"]))
    assert model.last.token_ids == expected["token_ids"]


def test_a_released_weights_folder_of_a_trained_model_gives_its_files_ids(shared, tmp_path):
    released = ane_llama.load(shared / "released/1411e7d-coreml-lut4.pte", engine="emulator")
    shapes = {key: getattr(released.signature, key) for key in ("seq_length", "cache_size")}
    path = ane_llama.export(shared / "released/1411e7d-weights", tmp_path / "m.pte", **shapes).path
    texts = {
        model.generate("Once upon a time,", temperature=0, n_steps=40)
        for model in (released, ane_llama.load(path))
    }
    assert len(texts) == 1
