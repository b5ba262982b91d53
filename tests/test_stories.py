"""A small trained model: the golden story, and checks that need real language."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOT
from native.probe import BUILD

import ane_llama


@pytest.fixture(scope="module")
def stories(shared):
    return shared / "stories260K"


def source(stories):
    return [
        "-c",
        stories / "stories260K.pt",
        "-p",
        stories / "params.json",
        "-t",
        stories / "tok512.model",
    ]


@pytest.mark.parametrize("engine", ["eager", "emulator", "executorch"])
def test_the_golden_story(cli, stories, tmp_path, request, engine):
    model = source(stories)
    if engine != "eager":
        backend = "coreml" if engine == "emulator" else "xnnpack"
        assert (
            cli(
                "export", *model, "-n", tmp_path / "m.pte", "--dtype", "fp32", "--backend", backend
            ).status
            == 0
        )
        model = ["-m", tmp_path / "m.pte"]
    result = cli(
        "run", *model, "--engine", engine, "--prompt", "", "--temperature", 0, "--n_steps", 200
    )
    assert result.out == (stories / "greedy_200.txt").read_text() + "\n"
    assert float(result.err.split(" per call")[0].split()[-1]) > 1.2  # speculation was at work
    if engine == "executorch":
        request.getfixturevalue("probe")
        native = [
            BUILD / "ane-llama-run",
            *model,
            "--prompt",
            "",
            "--temperature",
            "0",
            "--n_steps",
            "200",
        ]
        assert subprocess.run(native, capture_output=True, text=True).stdout == result.out


def test_the_two_commands_of_the_readme(stories, tmp_path):
    for name, copy in (
        ("stories260K.pt", "model.pth"),
        ("params.json",) * 2,
        ("tok512.model", "tokenizer.model"),
    ):
        shutil.copy(stories / name, tmp_path / copy)

    def script(line):
        name, *words = line.split()
        done = subprocess.run(
            [sys.executable, ROOT / name, *words], cwd=tmp_path, capture_output=True, text=True
        )
        assert (
            done.returncode == 0
            and "warning" not in done.stderr.lower()
            and "torch" not in done.stderr
        ), done.stderr
        return done

    shapes = "-p params.json --seq_length 64 --max_seq_length 1024"
    recipe = "--coreml-quantize c4w --calibration_tokens 4096"
    done = script(f"export.py -n model.pte -c model.pth {shapes} {recipe}")
    kl = float(done.stderr.split("KL ")[1].split(",")[0])
    assert kl < 0.22  # mostly on prose, far from its stories; rounded to nearest it is 0.35
    decoding = "--n_steps 40 --temperature 0 --engine emulator"
    done = script(f"run.py -m model.pte -t tokenizer.model {shapes} {decoding}")
    assert done.stdout.startswith("Once upon a time, there was a little")


def test_calibration_beats_rounding_to_nearest(stories, tmp_path, unlowered):
    options = {"tokenizer": stories / "tok512.model", "coreml_quantize": "c4w"}
    nearest, calibrated = (
        ane_llama.export(
            stories / "stories260K.pt", tmp_path / "m.pte", **options, **more
        ).signature.quality.kl
        for more in ({"rounding": "nearest"}, {"calibration_tokens": 4096})
    )
    assert calibrated < 0.6 * nearest


def test_a_wrong_tokenizer_of_the_right_size_is_found_with_nothing_to_compare_it_to(
    cli, stories, tmp_path
):
    from tiny_models import save_tokenizer

    model, pte = ["-c", stories / "stories260K.pt"], tmp_path / "m.pte"
    cli("export", *model, "-t", save_tokenizer(tmp_path / "other", 512), "-n", pte)
    stages = cli("verify", "-m", pte, *model, "--json").json["stages"]
    assert [(stage["name"], stage["ok"]) for stage in stages] == [("tokenizer", False)]
