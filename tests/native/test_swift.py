"""The Swift package on ExecuTorch's runtime, against Python, and what Apple's frameworks lack."""

import os
import re
import subprocess

import pytest
from conftest import ROOT
from native.swift import PRODUCTS, is_built, run_swift_tests
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.pte.container import map_file
from ane_llama.pte.flatbuffer import Table

PROMPT = "the dog, the dog, the dog ran"
# Those that extension/module exports, by ExecuTorch's targets.bzl. The frameworks hold no others.
SHIPPED_HEADERS = {
    "runtime/backend/backend_options_map.h",
    "runtime/backend/interface.h",
    "runtime/core/data_loader.h",
    "runtime/core/memory_allocator.h",
    "runtime/core/portable_type/half.h",
    "runtime/executor/program.h",
    "runtime/platform/platform.h",
    "runtime/platform/runtime.h",
}


@pytest.fixture(scope="module")
def roomy_pte(tmp_path_factory):
    """Its cache holds a tool's description, letter by letter."""
    if not is_built():
        assert not os.environ.get("CI"), "CI must build the Swift package"
        pytest.skip("needs Swift 6 and `make swift-tests`")
    folder = tmp_path_factory.mktemp("swift")
    model = hf_model(folder, num_hidden_layers=1, max_position_embeddings=2048)
    model.lm_head.weight.data[:4] = 0  # so that it never ends a reply itself
    model.save_pretrained(folder)
    save_tokenizer(folder)
    sizes = {"seq_length": 16, "cache_size": 800}
    return ane_llama.export(folder, folder / "m.pte", backend="xnnpack", **sizes).path


def test_the_packages_own_tests_pass(roomy_pte, tmp_path):
    model = ane_llama.load(roomy_pte)
    messages = [{"role": "system", "content": "Be kind"}]
    for question in ("one", "two"):
        messages.append({"role": "user", "content": question})
        answer = model.chat(messages, temperature=0, n_steps=12)
        messages.append({"role": "assistant", "content": answer})
    model.generate(PROMPT, temperature=0, n_steps=40)
    model.save_state(tmp_path / "saved")
    answers = [message["content"] for message in messages[2::2]]
    printed = run_swift_tests(
        roomy_pte, PROMPT, model.last, answers=answers, savedPrompt=str(tmp_path / "saved")
    )
    assert "skipped" not in printed and "ModelTests' passed" in printed


def test_the_example_chats_decodes_and_calls(roomy_pte):
    printed = subprocess.check_output([PRODUCTS / "Example", roomy_pte]).decode()
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    assert ane_llama.load(roomy_pte).chat(messages, temperature=0, n_steps=96) in printed
    assert re.search(r"Continent: (Africa|Asia|Europe)\nAsked for the weather in [AE]", printed)


def test_the_runner_needs_only_what_apples_frameworks_hold(c4w_pte):
    sources = "".join(path.read_text() for path in (ROOT / "native/src").rglob("*.*"))
    assert set(re.findall(r"#include <executorch/(.*)>", sources)) <= SHIPPED_HEADERS
    # No kernel is linked there, so a Core ML file must have no operator outside its pieces.
    plans, operators = 1, 6
    methods = Table.root(map_file(c4w_pte)).tables(plans)
    assert methods and not any(method.tables(operators) for method in methods)


def test_the_package_compiles_every_source():
    listed = re.findall(r'#include "(.*)"', (ROOT / "native/package/runner.cpp").read_text())
    folder = ROOT / "native/src"
    assert sorted(listed) == sorted(str(path.relative_to(folder)) for path in folder.rglob("*.cpp"))
