"""`verify`, `inspect` and the device check on a mock of a Mac, where the emulator is Core ML."""

import re
from types import SimpleNamespace

import pytest
from conftest import ROOT, SMALL

import ane_llama
from ane_llama.analysis import inspection
from ane_llama.analysis.stages import device
from ane_llama.coreml import placement
from ane_llama.runtime.engines import EmulatorEngine


@pytest.fixture
def mac(monkeypatch):
    """By default it computes what the emulator does, and puts all but lookups on the engine."""
    mac = SimpleNamespace(
        compile_failed=False,
        spoil=lambda inputs, outputs: None,
        device_of=lambda piece, op: "CPU" if op.type == "gather" else "Neural Engine",
    )

    class CoreMl(EmulatorEngine):
        compile_failed = property(lambda _: mac.compile_failed)

        def run(self, method, inputs):
            outputs = super().run(method, inputs)
            mac.spoil(inputs, outputs)
            return outputs

    def planned_ops(piece):
        return tuple((op.type, mac.device_of(piece, op)) for op in piece.ops if not op.is_weight)

    monkeypatch.setattr(device, "coreml_problem", lambda: None)
    monkeypatch.setattr(inspection, "coreml_problem", lambda: None)
    monkeypatch.setattr(device, "ExecuTorchEngine", CoreMl)
    monkeypatch.setattr(placement, "_place", planned_ops)
    return mac


@pytest.fixture(scope="module")
def any_units_pte(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("pte") / "all.pte"
    return ane_llama.export(tiny.folder, path, **SMALL | {"compute_units": "all"}).path


def device_stage(path, tiny):
    stage = ane_llama.verify(path, tiny.folder).stages[-1]
    assert stage.name == "device"
    return stage


def is_head(piece):
    return not any(op.type in ("softmax", "gather") for op in piece.ops)


def test_every_stage_passes_with_only_the_lookup_on_the_cpu(mac, any_units_pte, tiny):
    result = ane_llama.verify(any_units_pte, tiny.folder)
    assert result.verdict == "Every stage passed."
    assert "matrix products are on the Neural Engine" in result.stages[-1].detail
    assert inspection.inspect(any_units_pte).ok


def test_a_head_whose_linears_leave_the_neural_engine(mac, any_units_pte, tiny):
    def device_of(piece, op):
        return "GPU" if is_head(piece) and op.type == "linear" else "Neural Engine"

    mac.device_of = device_of
    stage = device_stage(any_units_pte, tiny)
    assert stage.status == "failed" and re.search("piece 0 of head .* on the GPU", stage.detail)
    finding = inspection.inspect(any_units_pte).findings[0]
    assert (finding.rule, finding.severity, finding.count) == ("off-neural-engine", "error", 1)


def test_a_plan_that_places_nothing_is_no_pass(mac, any_units_pte, tiny, monkeypatch):
    monkeypatch.setattr(placement, "_place", lambda piece: ())
    stage = device_stage(any_units_pte, tiny)
    assert stage.status == "failed" and "does not place piece 1 of body" in stage.detail


def test_a_file_for_the_cpu_makes_no_claim_on_the_neural_engine(mac, c4w_pte, tiny):
    mac.device_of = lambda piece, op: "CPU"
    stage = device_stage(c4w_pte, tiny)
    assert stage.status == "passed" and "does not use the Neural Engine" in stage.detail


def test_a_failed_compile(mac, c4w_pte, tiny):
    mac.compile_failed = True
    stage = device_stage(c4w_pte, tiny)
    assert stage.status == "failed" and "could not compile" in stage.detail


@pytest.mark.parametrize("only_when_evicting", [False, True])
def test_a_device_that_computes_otherwise(mac, c4w_pte, tiny, only_when_evicting):
    def spoil(inputs, outputs):
        if len(inputs) == 1:  # the head
            return
        mask = inputs[3]
        has_evicted = mask[0, :56].eq(0).all() and mask[-1, :56].ne(0).any() and mask[1, 56] == 0
        if has_evicted or not only_when_evicting:
            outputs[0][..., ::2] *= 2

    mac.spoil = spoil
    stage = device_stage(c4w_pte, tiny)
    assert stage.status == "failed" and ("through eviction" in stage.detail) == only_when_evicting


@pytest.fixture
def device_check(cli, tiny, tmp_path, monkeypatch):
    """Gives the exit status, the report, and the steps in their order."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import device_check

    steps, speed = [], device_check.speed

    def in_process(*arguments):
        steps.append(arguments[0])
        result = cli(*arguments)
        return result.status == 0, result.out

    def noted_speed(*arguments):
        steps.append("speed")
        return speed(*arguments)

    def run(flags):
        report = tmp_path / "r.md"
        given = f"--checkpoint {tiny.folder} --calibration_tokens 256 --report {report} {flags}"
        return device_check.main(given.split()), report.read_text(), steps

    monkeypatch.setattr(device_check, "command", in_process)
    monkeypatch.setattr(device_check, "speed", noted_speed)
    return run


def test_the_device_check_says_that_it_had_no_device(device_check):
    status, report, steps = device_check("--shapes 8,24,16 --compute_units cpu_only --chip M4")
    assert status == 0 and "Not a device run" in report and report.count("Skipped: device") == 2
    for form in ("c4w", "lut4"):
        assert re.search(rf"\| 8, 16 \| 24 \| {form} \|.* \d+ to \d+ \|", report)
    assert steps[:2] == ["export", "speed"]  # so the first load is cold


def test_the_device_check_fails_when_a_later_shape_is_off_the_neural_engine(mac, device_check):
    mac.device_of = lambda piece, op: "CPU" if 16 in piece.inputs[0].shape else "Neural Engine"
    status, report, _ = device_check("--shapes 8,24 16,16 --forms c4w")
    assert status == 1 and report.count("Every stage passed") == 1
    assert "piece 1 of body asks for the Neural Engine" in report
    assert "error: off-neural-engine" in report
