"""The macOS path, with the emulator in the place of the one call that needs Core ML."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from conftest import ROOT

from ane_llama.coreml import placement
from ane_llama.coreml.emulator import Emulator
from ane_llama.runtime import engines


def placed_on(device, piece):
    return tuple(("linear" if op.is_product else "add", device) for op in piece.ops)


@pytest.fixture
def mac(monkeypatch, no_core_ml):
    state = SimpleNamespace(
        version="15.2",
        machine="arm64",
        load_error=None,
        noise=0.0,
        log="",
        device="Neural Engine",
        loads=[],
    )

    def open_program(path):
        arena = []

        def load_method(name):
            state.loads.append(path.name)
            os.write(1, state.log.encode())
            print("[backend_delegate.mm] chatter", file=sys.stderr)
            if state.load_error:
                raise RuntimeError(state.load_error)
            emulator = Emulator(path, False, name)

            def call(inputs, clone_outputs):
                # As in the runtime, a call overwrites the last outputs of its whole program.
                assert not clone_outputs
                for output in arena:
                    output.fill_(float("nan"))
                arena[:] = emulator(inputs)
                if name == "head":
                    arena[0][..., ::2] += state.noise
                return list(arena)

            return SimpleNamespace(call=call)

        return SimpleNamespace(load_method=load_method)

    fake = SimpleNamespace(
        system=lambda: "Darwin", machine=lambda: state.machine, mac_ver=lambda: (state.version,)
    )
    monkeypatch.setattr(engines, "platform", fake)
    monkeypatch.setattr(engines, "has_backend", lambda name: True)
    monkeypatch.setattr(engines, "open_program", open_program)
    monkeypatch.setattr(placement, "_place", lambda piece: placed_on(state.device, piece))
    return state


def test_a_mac_runs_on_executorch_and_is_told_about_the_first_load(cli, mac, c4w_pte):
    flags = ("run", "-m", c4w_pte, "--seed", 0, "--json")
    result = cli(*flags)
    assert result.json["engine"] == "executorch" and "minutes" in result.err
    assert result.json["token_ids"] == cli(*flags, "--engine", "emulator").json["token_ids"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": "14.6"}, "macOS 15"),
        ({"machine": "x86_64"}, "Intel"),
        ({"load_error": "error 0x23"}, "cpu_only"),
    ],
)
def test_bare_failures_become_advice(refused, mac, c4w_pte, change, words):
    vars(mac).update(change)
    assert words in refused("run", "-m", c4w_pte, "--engine", "executorch")


@pytest.mark.parametrize(("noise", "ok"), [(0.0, True), (2.0, False)])
def test_verify_compares_the_device_with_the_emulator(cli, mac, c4w_pte, tiny, noise, ok):
    mac.noise = noise
    last = cli("verify", "-m", c4w_pte, "-c", tiny.folder, "--json").json["stages"][-1]
    assert (last["name"], last["ok"]) == ("device", ok)


@pytest.fixture
def device_check(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import device_check

    def in_process(*arguments):
        commands.append(arguments[0])
        result = cli(*arguments)
        return result.status == 0, result.out

    def run(flags):
        report = tmp_path / "r.md"
        words = f"--checkpoint {tiny.folder} --calibration_tokens 256 --report {report} {flags}"
        return device_check.main(words.split()), report.read_text(), commands

    commands, speed = [], device_check.speed
    monkeypatch.setattr(device_check, "command", in_process)
    monkeypatch.setattr(
        device_check, "speed", lambda *given: commands.append("speed") or speed(*given)
    )
    return run


def test_the_device_check_writes_its_report(device_check):
    status, report, commands = device_check("--shapes 8,24 --compute_units cpu_only --chip M4")
    assert status == 0 and report.count("Skipped: device.") == 2 and "Not a device run" in report
    for form in ("c4w", "lut4"):
        assert re.search(rf"\| 8 \| 24 \| {form} \|.* \d+ to \d+ \|", report)
    assert commands[:2] == ["export", "speed"]  # so the first load is cold


def test_the_device_check_fails_when_a_later_shape_is_off_the_neural_engine(
    mac, device_check, monkeypatch
):
    def place(piece):
        return placed_on("CPU" if 16 in piece.inputs[0].shape else "Neural Engine", piece)

    monkeypatch.setattr(placement, "_place", place)
    status, report, _ = device_check("--shapes 8,24 16,16 --forms c4w")
    assert status == 1 and report.count("Every stage passed") == 1
    assert "piece 1 of body asks for the Neural Engine" in report
    assert "error: off-neural-engine" in report


def test_a_failed_compile_is_a_warning_of_run_and_fails_verify(cli, mac, c4w_pte, tiny):
    mac.log = "E5RT: failed to compile ANE model using ANEF. ANECCompile() FAILED"
    result = cli("run", "-m", c4w_pte, "--n_steps", 1)
    assert result.status == 0 and "warning: Core ML could not compile" in result.err
    assert "chatter" not in result.err
    assert "chatter" in cli("run", "-m", c4w_pte, "--n_steps", 1, "--verbose").err
    last = cli("verify", "-m", c4w_pte, "-c", tiny.folder, "--json").json["stages"][-1]
    assert (last["name"], last["ok"]) == ("device", False)


def test_a_failed_load_gives_the_runtimes_log(refused, mac, c4w_pte):
    mac.load_error = "error 0x23"
    assert "[backend_delegate.mm] chatter" in refused("run", "-m", c4w_pte)


CRASH = """
import os
from ane_llama.progress import owns_process
from ane_llama.runtime.native_log import captured_output

owns_process.set(True)
with captured_output([], "it crashed"):
    os.write(2, b"last words")
    os.kill(os.getpid(), 9)
"""


def test_a_crash_while_loading_leaves_a_message():
    done = subprocess.run([sys.executable, "-c", CRASH], capture_output=True)
    assert done.stderr == b"error: it crashed\nlast words"
