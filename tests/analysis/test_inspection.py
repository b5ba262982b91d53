"""The inspect command: its report, extraction, and placement against a mock of Core ML."""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import coremltools as ct
import pytest
from coremltools.models import compute_device, compute_plan
from mil_programs import example_export, half, mb, quantized, write_pte

from ane_llama.analysis import inspection
from ane_llama.cli import inspect as command
from ane_llama.coreml.lint import lint_file
from ane_llama.errors import AneLlamaError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    def build(x):
        return mb.cumsum(x=mb.matmul(x=x, y=quantized(64, 32)[0], transpose_y=True))

    target = tmp_path_factory.mktemp("inspect") / "m.pte"
    return write_pte(
        target, build, half(2, 32), methods=("prefill", "decode"), host_op="aten::sort"
    )


def run(*argv, as_json=False):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args(map(str, argv), argparse.Namespace(json=as_json)))


def test_reports_every_method_of_a_foreign_file(path, capsys):
    assert run("-m", path, as_json=True) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["signature"]) == (True, None)
    assert {finding["rule"]: finding["count"] for finding in report["findings"]}["host-ops"] == 2
    assert [piece["method"] for piece in report["pieces"]] == ["prefill", "decode"]
    piece, weight = report["pieces"][0], 64 * 32 // 2 + 64 * 2
    assert piece["weights"] == {"int4 per channel": weight}
    assert piece["ops"] == {"matmul": 1, "cumsum": 1}
    assert piece["bytes_per_step"] == weight + 2 * 32 * 2 + 2 * 64 * 2


def test_both_methods_of_our_own_file_are_shown_linted_and_extracted(cli, fp32_pte, tmp_path):
    report = cli("inspect", "-m", fp32_pte, "--extract", tmp_path, "--json").json
    pieces = [f"{piece['method']}_{piece['index']}" for piece in report["pieces"]]
    assert pieces == ["body_0", "body_1", "head_0"]
    assert [Path(path).stem for path in report["extracted"]] == pieces
    counts = {finding.rule: finding.count for finding in lint_file(fp32_pte)}
    assert counts["compute-units"] == 3
    assert counts == {finding["rule"]: finding["count"] for finding in report["findings"]}


def test_an_error_gives_status_1(capsys):
    assert run("-m", example_export("--coreml-quantize", "c4w")[0]) == 1
    assert "error: fused-attention (1)" in capsys.readouterr().out


def test_extracted_packages_open_in_coremltools(path, tmp_path):
    run("-m", path, "--extract", tmp_path / "out")
    model = ct.models.MLModel(str(tmp_path / "out" / "decode_0.mlpackage"), skip_model_load=True)
    assert [entry.name for entry in model.get_spec().description.input] == ["x"]
    with pytest.raises(AneLlamaError, match="Cannot write"):
        run("-m", path, "--extract", path)


def test_placement_counts_the_ops_on_each_device(path, monkeypatch):
    engine, cpu = compute_device.MLNeuralEngineComputeDevice, compute_device.MLCPUComputeDevice

    def block(*devices, inner=()):
        operation = compute_plan.MLModelStructureProgramOperation
        operations = [operation({}, "ios18.linear", [], inner, device) for device in devices]
        return compute_plan.MLModelStructureProgramBlock([], operations, [])

    def usage(operation):
        device = operation.__proxy__
        return device and compute_plan.MLComputePlanDeviceUsage(object.__new__(device), [])

    def compile_model(package, destination):
        assert (Path(package) / "Manifest.json").is_file()
        return destination

    def load(compiled, compute_units):
        assert (Path(compiled).suffix, compute_units) == (".mlmodelc", ct.ComputeUnit.CPU_AND_NE)
        main = compute_plan.MLModelStructureProgramFunction(
            [], block(cpu, inner=[block(None, engine, engine)])
        )
        structure = SimpleNamespace(program=compute_plan.MLModelStructureProgram({"main": main}))
        return SimpleNamespace(
            model_structure=structure, get_compute_device_usage_for_mlprogram_operation=usage
        )

    monkeypatch.setattr(inspection, "coreml_problem", lambda: None)
    monkeypatch.setattr(ct.utils, "compile_model", compile_model)
    monkeypatch.setattr(compute_plan.MLComputePlan, "load_from_path", load)
    report = inspection.inspect(path)
    assert report.pieces[0].placement == {"CPU": 1, "Neural Engine": 2}
    assert (report.findings[0].rule, report.findings[0].count) == ("off-neural-engine", 2)


def test_a_failed_placement_is_a_note(path, monkeypatch):
    def refuse(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(inspection, "coreml_problem", lambda: None)
    monkeypatch.setattr(ct.utils, "compile_model", refuse)
    report = inspection.inspect(path)
    assert report.ok and report.pieces[0].placement is None
    assert report.findings[-1].severity == "note" and "no compiler" in report.findings[-1].message


def test_our_own_xnnpack_file_shows_its_signature(cli, shared):
    result = cli("inspect", "-m", shared / "released/format1-xnnpack-fp32.pte")
    assert result.status == 0
    assert "xnnpack, fp32" in result.out and "rules do not apply" in result.out
