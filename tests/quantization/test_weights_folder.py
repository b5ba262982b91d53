"""Weights are made once, reused only for the same inputs, and survive whatever stops them."""

import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.numpy
import torch
from conftest import COMMAND, SMALL, all_pieces
from tiny_models import hf_model, save_meta, save_tokenizer

import ane_llama
from ane_llama.checkpoints import Checkpoint
from ane_llama.quantization import cache, plan, quantize
from ane_llama.quantization.calibration import Calibration
from ane_llama.quantization.folder import folder_bytes
from ane_llama.quantization.store import open_source

C4W = ("--coreml-quantize", "c4w", "--calibration_tokens", 1024)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A four-layer checkpoint, and the folder and file of an unbroken export."""
    root = tmp_path_factory.mktemp("deep")
    save_tokenizer(root / "model")
    model = hf_model(root / "model", "qwen2", num_hidden_layers=4)
    options = {
        "coreml_quantize": "c4w",
        "calibration_tokens": 1024,
        "weights_dir": root / "weights",
    }
    pte = ane_llama.export(root / "model", root / "m.pte", **options, **SMALL).path
    return SimpleNamespace(
        checkpoint=root / "model", weights=root / "weights", pte=pte, model=model
    )


@pytest.fixture
def export(cli, deep, tmp_path, unlowered):
    def run(*flags, status=0):
        result = cli("export", "-c", deep.checkpoint, "-n", tmp_path / "m.pte", "--json", *flags)
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def rounded(monkeypatch):
    """The layers that were calibrated, in order. Set `fail` to a layer and an exception."""
    layer, skip = Calibration.layer, Calibration.skip
    done = SimpleNamespace(layers=[], skipped=[], fail=(None, None))

    def counted(self, index, gradients):
        if index == done.fail[0]:
            raise done.fail[1]
        done.layers.append(index)
        return layer(self, index, gradients)

    def skipped(self, index):
        done.skipped.append(index)
        skip(self, index)

    monkeypatch.setattr(Calibration, "layer", counted)
    monkeypatch.setattr(Calibration, "skip", skipped)
    return done


def test_a_second_shape_reuses_the_weights_and_says_so(export, user_cache, rounded, deep):
    first = export(*C4W, "--max_size", 0.52)
    second = export(
        *C4W, "--max_size", 0.52, "--seq_length", 64, "--cache_size", 64, "--compute_units", "all"
    )
    assert (first.json["reused"], second.json["reused"], rounded.layers) == (
        False,
        True,
        [0, 1, 2, 3],
    )
    folder = first.json["weights_dir"]
    assert folder == second.json["weights_dir"] and Path(folder).is_relative_to(user_cache)
    assert re.search(
        r"Estimate: at least \d+ s on cpu, [\d.]+ GB of memory and \d+ MB of disk", first.err
    )
    assert f"Reusing the weights in {folder} (0.5 MB)" in second.err and folder in first.err


def test_no_cache_reads_and_keeps_nothing(export, user_cache, rounded, tmp_path, monkeypatch):
    export(*C4W)
    before = {file: file.stat().st_mtime_ns for file in user_cache.rglob("*")}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = export(*C4W, "--no_cache").json
    assert (result["reused"], result["weights_dir"], len(rounded.layers)) == (False, None, 8)
    assert {file: file.stat().st_mtime_ns for file in user_cache.rglob("*")} == before
    assert [file.name for file in tmp_path.iterdir()] == ["m.pte"]


def test_whatever_decides_the_weights_prevents_reuse(export, tiny, tmp_path, text, monkeypatch):
    model, own = (
        shutil.copytree(tiny.folder, tmp_path / "model"),
        shutil.copy(text, tmp_path / "own.txt"),
    )
    base = (
        "-c",
        model,
        "--coreml-quantize",
        "c4w",
        "--calibration_tokens",
        256,
        "--calibration",
        own,
    )

    def fresh(*flags):
        return not export(*base, *flags).json["reused"]

    assert fresh() and not fresh("-c", tiny.folder, "--calibration", text)  # the paths do not count
    for flags in (
        "--seed 1",
        "-E 4,32",
        "--dtype fp32",
        "--max_size 9",
        "--calibration_tokens 320",
        "--coreml-quantize b4w",
    ):
        assert fresh(*flags.split()), flags
    stat = (model / "model.safetensors").stat()
    flip(model / "model.safetensors")
    os.utime(model / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fresh()
    Path(own).write_text("So. " + text.read_text())
    assert fresh()
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"rms_norm_eps": 1e-3})
    )
    assert fresh()
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert fresh()
    monkeypatch.setattr(plan, "METHOD_VERSION", 0)
    assert fresh() and not fresh()


def test_the_row_order_of_a_pth_counts(export, tiny, tmp_path):
    weights, params = save_meta(tiny.model, tmp_path / "meta")
    export("-c", weights)
    params.write_text(json.dumps(json.loads(params.read_text()) | {"use_hf_rope": True}))
    assert not export("-c", weights).json["reused"]


def test_a_checkpoint_saved_over_during_the_export_is_not_stored(
    export, deep, tmp_path, monkeypatch
):
    model, layer = shutil.copytree(deep.checkpoint, tmp_path / "model"), Calibration.layer
    monkeypatch.setattr(
        Calibration, "layer", lambda *given: flip(model / "model.safetensors") or layer(*given)
    )
    assert (
        "changed during" in export("-c", model, *C4W, "--weights_dir", tmp_path / "w", status=2).err
    )
    assert not list((tmp_path / "w").glob("layer*"))


def test_a_named_folder_that_holds_something_else_is_left_as_it_was(export, deep, tiny, tmp_path):
    theirs, ours = (
        shutil.copytree(tiny.folder, tmp_path / "theirs"),
        shutil.copytree(deep.weights, tmp_path / "ours"),
    )
    (theirs / "manifest.json").write_text("{}")
    for folder, flags, words in (
        (theirs, (), "not a weights folder"),
        (ours, ("--seed", 3), "--seed 0, not 3"),
        (ours, ("-c", tiny.folder), "another checkpoint"),
    ):
        before = contents(folder)
        assert words in export(*C4W, "--weights_dir", folder, *flags, status=2).err
        assert contents(folder) == before
    assert "is a file" in export("--weights_dir", theirs / "config.json", status=2).err


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_broken_run_goes_on_from_its_last_layer_to_the_same_bytes(
    export, deep, tmp_path, rounded, failure, monkeypatch
):
    flags, rounded.fail = (*C4W, "--weights_dir", tmp_path / "w"), (2, failure)
    export(*flags, status=2 if isinstance(failure, OSError) else 130)
    assert "not finished" in export("-c", tmp_path / "w", status=2).err
    rounded.fail = (None, None)
    monkeypatch.delattr(quantize, "sample")
    monkeypatch.delattr(quantize, "measure_sensitivity")
    assert "holds 2 of the 4 layers" in export(*flags).err
    assert (rounded.layers, rounded.skipped) == ([0, 1, 2, 3], [])
    assert contents(tmp_path / "w") == contents(deep.weights)


def test_a_full_disk_at_any_write_loses_nothing(export, deep, tmp_path, monkeypatch):
    replace, countdown = Path.replace, [0]

    def failing(self, target):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    flags = (*C4W, "--weights_dir", tmp_path / "w")
    for count in (1, 2, 5, 4, 7, 13, 2, 3, 4, 5):
        countdown[0] = count
        assert "No space" in export(*flags, status=2).err
    export(*flags)
    assert contents(tmp_path / "w") == contents(deep.weights)


def test_a_killed_process_frees_its_folder(export, deep, tmp_path):
    kill = (
        "import os, torch, ane_llama.quantization.calibration as c; torch.set_num_threads(1);"
        "layer = c.Calibration.layer;"
        "c.Calibration.layer = lambda s, i, *a: "
        "os.kill(os.getpid(), 9) if i == 2 else layer(s, i, *a);"
    )
    flags = (*C4W, "--weights_dir", tmp_path / "w", "--device", "cpu")
    command = [
        *COMMAND[:2],
        kill + COMMAND[2],
        "export",
        "-c",
        deep.checkpoint,
        "-n",
        tmp_path / "m.pte",
        *flags,
    ]
    assert subprocess.run(list(map(str, command)), capture_output=True).returncode == -9
    (tmp_path / "w" / f".{'0' * 32}.partial").touch()
    assert "holds 2 of the 4 layers" in export(*flags).err
    assert contents(tmp_path / "w") == contents(deep.weights)


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        ("layer-002", [2]),
        ("layer-000 layer-003 samples sensitivity", [0, 3]),
        ("head embedding", []),
    ],
)
def test_damaged_files_alone_are_made_again(export, deep, tmp_path, rounded, names, layers):
    folder = shutil.copytree(deep.weights, tmp_path / "w")
    for name in names.split():
        flip(folder / f"{name}.safetensors")
    assert "is missing or damaged" in export("-c", folder, status=2).err
    result = export(*C4W, "--weights_dir", folder)
    assert "made again" in result.err and not result.json["reused"] and rounded.layers == layers
    assert contents(folder) == contents(deep.weights)


def test_a_layer_that_comes_out_otherwise_takes_the_later_ones_with_it(
    export, deep, tmp_path, rounded, monkeypatch
):
    folder = shutil.copytree(deep.weights, tmp_path / "w")
    (folder / "layer-001.safetensors").unlink()
    monkeypatch.setattr(
        "ane_llama.quantization.moments._DAMPING", 1.0
    )  # as another machine's rounding would
    export(*C4W, "--weights_dir", folder)
    assert rounded.layers == [1, 2, 3] and export("-c", folder).json["reused"]


def test_an_edited_manifest_is_not_believed(export, deep):
    folder = Path(export(*C4W).json["weights_dir"])
    manifest = (folder / "manifest.json").read_text()
    (folder / "manifest.json").write_text(
        manifest.replace('"format_version": 3', '"format_version": 4')
    )
    assert "Upgrade" in export("-c", folder, status=2).err
    (folder / "manifest.json").write_text(
        manifest.replace('"residual_scale": 1.0', '"residual_scale": 0.5')
    )
    assert "damaged or edited" in export("-c", folder, status=2).err
    assert not export(*C4W).json["reused"] and contents(folder) == contents(deep.weights)


def test_two_exports_at_once_share_the_work(deep, tmp_path, unlowered, rounded):
    options = {"coreml_quantize": "c4w", "calibration_tokens": 1024, "weights_dir": tmp_path / "w"}
    with ThreadPoolExecutor() as pool:
        results = list(
            pool.map(
                lambda name: ane_llama.export(deep.checkpoint, tmp_path / name, **options), "ab"
            )
        )
    assert sorted(result.reused for result in results) == [False, True] and rounded.layers == [
        0,
        1,
        2,
        3,
    ]
    assert contents(tmp_path / "w") == contents(deep.weights)


def test_the_cache_drops_the_least_recently_used_but_none_in_use(export, user_cache, monkeypatch):
    def made(seed):
        return Path(export("--coreml-quantize", "c8w", "--seed", seed).json["weights_dir"])

    busy, old, recent = map(made, range(3))
    (mine := user_cache / "weights" / "mine").mkdir()
    reader = open_source(busy)
    for age, folder in enumerate((busy, recent, old)):
        for path in (folder, folder / "lock"):
            os.utime(path, (age, age))
    made(2)
    monkeypatch.setattr(cache, "LIMIT", 3.6 * folder_bytes(old))
    new = made(3)
    assert set(mine.parent.iterdir()) == {mine, reader.folder.path, recent, new}


def test_too_small_a_disk_is_refused_before_any_weight_is_read(export, monkeypatch, tmp_path):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=500_000))
    monkeypatch.delattr(Checkpoint, "read")
    assert re.search(
        r"0.5 MB free, and the export needs .* --weights_dir", export(*C4W, status=2).err
    )
    for seed in (0, 1):  # the first leaves nothing that the second could mistake for other weights
        assert (
            "MB free" in export(*C4W, "--seed", seed, "--weights_dir", tmp_path / "w", status=2).err
        )


def test_a_cache_that_cannot_be_written_does_not_stop_the_export(export, text, monkeypatch):
    monkeypatch.setenv("ANE_LLAMA_CACHE", str(text))
    result = export()
    assert "ANE_LLAMA_CACHE" in result.err and result.json["weights_dir"] is None


def test_every_command_takes_the_folder_with_the_checkpoint_gone(cli, deep, tmp_path, text):
    folder = shutil.copytree(deep.weights, tmp_path / "w")
    shapes = ("--seq_length", 4, "--cache_size", 40)
    assert (
        cli(
            "export", "-c", folder, "-n", tmp_path / "x.pte", "--compute_units", "cpu_only", *shapes
        ).status
        == 0
    )
    stored = [
        [
            op.inputs["data"][0].load().tolist() + op.inputs["scale"][0].load().tolist()
            for piece in all_pieces(path)
            for op in piece.ops
            if op.is_weight
        ]
        for path in (deep.pte, tmp_path / "x.pte")
    ]
    assert stored[0] == stored[1] != []

    def both(*arguments):
        eager = ("--use_eager", *shapes) if arguments[0] == "run" else ()
        return [
            cli(*arguments, *source, "--json").json
            for source in (("-m", tmp_path / "x.pte"), ("-c", folder, *eager))
        ]

    file, eager = both("run", "--temperature", 0, "--n_steps", 6)
    assert file["token_ids"] == eager["token_ids"]
    file, eager = both(
        "eval", "--text", text, "--window_size", 32, "--windows", 2, "--reference", deep.checkpoint
    )
    assert eager["kl"] == pytest.approx(file["kl"], rel=0.05) and eager["kl"] > 0.005
    file, eager = both("sweep", "--text", text, "--tokens", 64, "--cache_size", 16)
    assert eager["rows"][0]["perplexity"] == pytest.approx(file["rows"][0]["perplexity"], rel=0.01)
    assert cli("verify", "-m", tmp_path / "x.pte", "-c", folder, "--json").json["ok"]


def test_verify_tells_one_folder_from_another(cli, export, deep):
    other = export(*C4W, "--seed", 1).json["weights_dir"]
    last = cli("verify", "-m", deep.pte, "-c", other, "--json").json["stages"][-1]
    assert (last["name"], last["ok"]) == ("quantized_weights", False) and "other weights" in last[
        "detail"
    ]


def test_a_folder_takes_only_the_flags_that_agree_with_it(export, deep, unlowered):
    export("-c", deep.weights, *C4W, "--backend", "xnnpack")
    assert (unlowered[-1].dtype, unlowered[-1].quantization.linears) == ("fp32", "c4w")
    for flags in (
        "--coreml-quantize c8w",
        "--seed 2",
        "--max_size 9",
        "--calibration x",
        "--weights_dir x",
        "--device cpu",
    ):
        assert flags.split()[0] in export("-c", deep.weights, *flags.split(), status=2).err


def test_the_files_read_as_documented(deep):
    manifest = json.loads((deep.weights / "manifest.json").read_text())
    for name, checksum in manifest["files"]:
        assert hashlib.sha256((deep.weights / name).read_bytes()).hexdigest() == checksum
    tensors = safetensors.numpy.load_file(deep.weights / "layer-001.safetensors")
    codes = [half - 8 for byte in tensors["up.values"].tolist() for half in (byte % 16, byte // 16)]
    layer = open_source(deep.weights).weights.layers[1]
    assert torch.equal(
        torch.tensor(codes).view(*tensors["up.shape"]) * torch.tensor(tensors["up.scales"]),
        layer.matrices["up"].dense(),
    )
