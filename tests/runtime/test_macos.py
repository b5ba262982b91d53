"""The macOS path, with the emulator in the place of the one call that needs Core ML."""

import sys
from types import SimpleNamespace

import pytest
from conftest import ROOT

from ane_llama.coreml.emulator import Emulator
from ane_llama.runtime import engines


@pytest.fixture
def mac(monkeypatch):
    state = SimpleNamespace(version="15.2", machine="arm64", load_error=None, noise=0.0)

    def open_program(path):
        def load_method(name):
            if state.load_error:
                raise RuntimeError(state.load_error)
            emulator, arena = Emulator(path), []

            def call(inputs, clone_outputs):
                # As in the runtime, a call overwrites the outputs of the one before.
                assert not clone_outputs
                for output in arena:
                    output.fill_(float("nan"))
                arena[:] = emulator(inputs)
                arena[0][..., ::2] += state.noise
                return list(arena)

            return SimpleNamespace(call=call)

        return SimpleNamespace(load_method=load_method)

    fake = SimpleNamespace(system=lambda: "Darwin", machine=lambda: state.machine, mac_ver=lambda: (state.version,))
    monkeypatch.setattr(engines, "platform", fake)
    monkeypatch.setattr(engines, "has_backend", lambda name: True)
    monkeypatch.setattr(engines, "open_program", open_program)
    return state


def test_a_mac_runs_on_executorch_and_is_told_about_the_first_load(cli, mac, c4w_pte):
    flags = ("run", "-m", c4w_pte, "--seed", 0, "--json")
    result = cli(*flags)
    assert result.json["engine"] == "executorch" and "minutes" in result.err
    assert result.json["token_ids"] == cli(*flags, "--engine", "emulator").json["token_ids"]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": "14.6"}, "macOS 15"), ({"machine": "x86_64"}, "Intel"), ({"load_error": "error 0x23"}, "cpu_only")],
)
def test_bare_failures_become_advice(refused, mac, c4w_pte, change, words):
    vars(mac).update(change)
    assert words in refused("run", "-m", c4w_pte, "--engine", "executorch")


@pytest.mark.parametrize(("noise", "ok"), [(0.0, True), (2.0, False)])
def test_verify_compares_the_device_with_the_emulator(cli, mac, c4w_pte, tiny, noise, ok):
    mac.noise = noise
    last = cli("verify", "-m", c4w_pte, "-c", tiny.folder, "--json").json["stages"][-1]
    assert (last["name"], last["ok"]) == ("device", ok)


def test_the_device_check_writes_its_report(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import device_check

    def in_process(*arguments):
        result = cli(*arguments)
        return result.status == 0, result.out

    monkeypatch.setattr(device_check, "command", in_process)
    flags = f"--calibration_tokens 256 --shapes 8,24 --compute_units cpu_only --report {tmp_path / 'r.md'}"
    assert device_check.main(["--checkpoint", str(tiny.folder), *flags.split()]) == 0
    report = (tmp_path / "r.md").read_text()
    assert "Every stage passed" in report and "| 8 | 24 |" in report
    assert "Not a device run" in report or sys.platform == "darwin"
