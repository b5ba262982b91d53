"""A benchmark's kept result is used again only for the same code and the same input."""

import subprocess
from functools import partial

import pytest
from conftest import ROOT


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import harness

    (tmp_path / "ane_llama").mkdir()
    monkeypatch.setattr(harness, "ROOT", tmp_path)
    monkeypatch.setattr(harness, "CACHE", tmp_path / "kept")
    yield harness
    harness._folder.cache_clear()


def test_a_result_is_measured_again_when_the_code_or_the_input_changes(harness, tmp_path):
    code, text, runs = tmp_path / "ane_llama" / "a.py", tmp_path / "text", []

    def commit():
        author = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        for words in (["init"], ["add", "ane_llama"], [*author, "commit", "-m", "a"]):
            subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)

    def measure(path):
        runs.append(path)
        return {"run": len(runs)}

    def run():
        harness._folder.cache_clear()  # as in a new process
        return harness.remembered("figure", partial(measure, text))["run"]

    code.write_text("1")
    text.write_text("one text")
    commit()
    assert (run(), run()) == (1, 1)
    text.write_text("another")
    assert run() == 2
    code.write_text("2")
    assert run() == 3
    commit()
    assert (run(), run()) == (4, 4)
