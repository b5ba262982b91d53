import io
import json
import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
from native.probe import BUILD, Probe
from new_families import new_model
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.cli import main
from ane_llama.coreml.program import read_programs
from ane_llama.exporting import lowering, pipeline
from ane_llama.runtime import engines
from ane_llama.tokenizers.text import PASSAGE

ROOT = Path(__file__).resolve().parents[1]
RELEASED = ROOT / "tests" / "released"
SHARED = ROOT.parent / "shared" / "data"
COMMAND = [sys.executable, "-c", "import sys, ane_llama.cli as c; sys.exit(c.main())"]
# On the CPU, for the tests that run a file in a process of its own.
SMALL = {"seq_length": 8, "max_seq_length": 64, "compute_units": "cpu_only"}
torch.set_num_threads(1)  # the tests run in two processes


def all_pieces(path):
    """The body's, then the head's."""
    return [piece for program in read_programs(path) for piece in program.pieces]


@pytest.fixture(autouse=True)
def no_core_ml(monkeypatch):
    """Hosted Macs have no Neural Engine, and asking for it can hang. See `make device-check`."""
    monkeypatch.setattr(engines, "platform", SimpleNamespace(system=lambda: "Linux"))


@pytest.fixture(scope="session", autouse=True)
def apart_from_this_machine(tmp_path_factory):
    """Not the user's cache, and no GPU: hosted Macs offer one that cannot allocate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANE_LLAMA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.backends.mps, "is_available", lambda: False)
        yield


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ANE_LLAMA_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random two-layer Llama with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tokenizer(folder)
    return SimpleNamespace(folder=folder, model=hf_model(folder))


@pytest.fixture(scope="session")
def fp32_pte(tiny, tmp_path_factory):
    return ane_llama.export(
        tiny.folder, tmp_path_factory.mktemp("pte") / "fp32.pte", dtype="fp32", **SMALL
    ).path


@pytest.fixture(scope="session")
def c4w_pte(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("pte") / "c4w.pte"
    return ane_llama.export(
        tiny.folder, path, coreml_quantize="c4w", calibration_tokens=1024, **SMALL
    ).path


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a name in `new_families.FAMILIES` to its model, made once, with a tokenizer."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp(name)
        save_tokenizer(folder)
        return SimpleNamespace(folder=folder, model=new_model(folder, name))

    return made


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join([PASSAGE] * 4))
    return path


@pytest.fixture
def cli(capsys):
    """Run a command in this process. The result has status, out, err, and json if asked for."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=data)

    return run


@pytest.fixture
def refused(cli):
    """Run a command that must end in one message and status 2, and return the message."""

    def run(*arguments):
        result = cli(*arguments)
        assert (result.status, result.out, result.err.count("error: ")) == (2, "", 1), result.err
        return result.err

    return run


@pytest.fixture
def unlowered(monkeypatch):
    """Exports stop short of the slow lowering. The list gains what each would have lowered."""
    calls = []

    def record(quantized, target, path):
        signature = lowering._signature(quantized, target)
        made = vars(quantized) | vars(signature)
        made["weights"] = replace(quantized.weights, layers=tuple(quantized.weights.layers))
        calls.append(SimpleNamespace(**made, config=quantized.config, splitting=target.splitting))
        path.touch()
        return signature

    monkeypatch.setattr(pipeline, "lower", record)
    monkeypatch.setattr("ane_llama.exporting.judging.lint_file", lambda path: [])
    return calls


@pytest.fixture(scope="session")
def probe():
    """The C++ runner's parts. Tests of its programs ask for this too."""
    if not (BUILD / "probe" / "libprobe.so").exists():
        assert not os.environ.get("CI"), "CI must build the C++ runner"
        pytest.skip("needs a C++ compiler and `make native-tests`")
    return Probe()


@pytest.fixture(scope="session")
def spm():
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    like_llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.split(". ")), model_writer=model, **options, **like_llama
    )
    return model.getvalue()
