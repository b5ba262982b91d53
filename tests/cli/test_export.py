"""Every flag of `export` changes the result, or is refused before any weight is read."""

import json
import re
import shutil

import pytest
import tokenizers
import torch
from conftest import all_pieces
from tiny_models import save_meta, save_tokenizer

from ane_llama.checkpoints import Checkpoint
from ane_llama.pte.container import read_contents

C4W = ("--coreml-quantize", "c4w", "--calibration_tokens", 256)


@pytest.fixture
def plan(cli, tiny, tmp_path, unlowered):
    """Export up to the lowering, and return what would have been lowered."""

    def run(*flags):
        result = cli("export", "-c", tiny.folder, "-n", tmp_path / "m.pte", *flags)
        assert result.status == 0, result.err
        unlowered[-1].err, unlowered[-1].codes = (
            result.err,
            unlowered[-1].weights.layers[1].matrices["down"].values,
        )
        return unlowered[-1]

    return run


def test_defaults(plan):
    made = plan()
    assert (made.seq_length, made.cache_size, made.max_seq_length) == (
        32,
        480,
        1024,
    )  # trained on 512
    assert (made.backend, made.dtype, made.compute_units, made.quality) == (
        "coreml",
        "fp16",
        "cpu_and_ne",
        None,
    )


def test_shape_flags_in_either_spelling(plan):
    made = plan(
        "--seq-length",
        4,
        "--max_seq_length=40",
        "--target-split-size",
        16,
        "--max_splits",
        3,
        "--use-cache-list",
    )
    assert (made.seq_length, made.cache_size, vars(made.splitting)) == (
        4,
        36,
        {"target_size": 16, "max_splits": 3},
    )
    assert "--use_cache_list" in made.err
    assert plan("--cache_size", 1).cache_size == 1


@pytest.mark.parametrize(
    ("flags", "linear", "embedding"),
    [
        ("--coreml_quantize c8w", (8, 1), (8, 1)),
        ("--coreml-quantize c4w --rounding nearest -E 4,16", (4, 1), (4, 4)),
        ("--coreml-quantize b4w --rounding nearest", (4, 3), (8, 1)),
        ("--coreml-quantize b4w --group_size 16 --calibration_tokens 256", (4, 6), (4, 1)),
        ("--coreml-quantize b4w --group_size 16 --calibration_tokens 256 -E 8,0", (4, 6), (8, 1)),
    ],
)
def test_weight_formats(plan, flags, linear, embedding):
    made = plan(*flags.split())
    matrices = (made.weights.layers[0].matrices["down"], made.weights.embedding)
    assert [(m.bits, m.scales.shape[1]) for m in matrices] == [linear, embedding]
    assert made.err.splitlines()[-1] == f"Against the float model: {made.quality}."


def test_the_same_seed_gives_the_same_weights_and_each_calibration_flag_others(plan, text):
    first = plan(*C4W).codes
    assert torch.equal(plan(*C4W, "--no_cache").codes, first)
    for flags in (("--seed", 1), ("--calibration", text), ("--calibration_tokens", 512)):
        assert not torch.equal(plan(*C4W, *flags).codes, first)


def test_a_short_calibration_text_is_made_up_with_a_warning(plan, text):
    assert "has only" in plan(*C4W, "--calibration", text, "--calibration_tokens", 4096).err


def test_a_loss_that_was_asked_for_warns_with_advice(plan, monkeypatch):
    monkeypatch.setattr("ane_llama.exporting.judging.POOR_KL", 0.001)
    assert "--rounding calibrated" in plan("--coreml-quantize", "c4w", "--rounding", "nearest").err


def test_params_tokenizer_and_rope_scale_factor(plan, tiny, tmp_path):
    weights, params = save_meta(tiny.model, tmp_path / "meta", use_scaled_rope=True)
    source = ("-c", weights, "-p", shutil.move(params, tmp_path / "elsewhere.json"))
    eight = plan(*source, "--rope_scale_factor", 8)
    more = plan(*source, "--rope_scale_factor", 32, "-t", tiny.folder)
    assert eight.config.rope != more.config.rope
    assert eight.tokenizer is None and more.tokenizer


def test_max_size_is_kept_and_an_impossible_one_names_the_smallest(cli, refused, tiny, tmp_path):
    flags = (
        "export",
        "-c",
        tiny.folder,
        "-n",
        tmp_path / "m.pte",
        "--compute_units",
        "cpu_only",
        *C4W,
        "--max_size",
    )
    smallest = float(re.search(r"smallest possible is ([\d.]+) MB", refused(*flags, 0.01))[1])
    result = cli(*flags, smallest + 0.02, "--json").json
    assert result["bytes"] == (tmp_path / "m.pte").stat().st_size <= (smallest + 0.02) * 1e6
    assert read_contents(tmp_path / "m.pte").signature.quantization.eight_bit
    pieces = all_pieces(tmp_path / "m.pte")
    assert {
        op.inputs["data"][0].dtype for piece in pieces[1:] for op in piece.ops if op.is_weight
    } == {"int4", "int8"}
    assert pieces[0].compile_specs["compute_units"] in ("cpu_only", b"cpu_only")


def test_b4w_warns_that_it_runs_on_the_cpu(cli, tiny, tmp_path):
    result = cli(
        "export",
        "-c",
        tiny.folder,
        "-n",
        tmp_path / "m",
        "--coreml-quantize",
        "b4w",
        "--rounding",
        "nearest",
    )
    assert result.status == 0 and "CPU" in result.err and (tmp_path / "m.pte").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seq_length 0", "--seq_length"),
        ("--cache_size -1", "--cache_size"),
        ("--cache_size 16384", "16384"),
        ("--seq_length 64 --max_seq_length 64", "no cache"),
        ("--seq_length 9000 --cache_size 1", "8192"),
        ("--max_splits 0", "--max_splits"),
        ("-E 3,0", "BITS,GROUP"),
        ("-E 8,1024", "does not divide"),
        ("--rounding nearest", "--coreml-quantize"),
        ("--coreml-quantize c4w --rounding nearest --calibration x.txt", "--calibration"),
        ("--coreml-quantize c4w --calibration missing.txt", "missing.txt"),
        ("--coreml-quantize c4w --calibration_tokens 3", "256"),
        ("--coreml-quantize c8w --max_size 100", "--max_size"),
        ("--coreml-quantize c4w --max_size nan", "--max_size"),
        ("--coreml-quantize c4w --max_size 1e308", "--max_size"),
        ("--coreml-quantize c4w --calibration=", "--calibration"),
        ("--coreml-quantize c4w --group_size 32", "--group_size"),
        ("--coreml-quantize b4w --group_size 64", "do not divide"),
        ("--backend xnnpack --dtype fp16", "fp32"),
        ("--backend xnnpack --compute_units all", "--compute_units"),
        ("--rope_scale_factor 8", "rope_scale_factor"),
        ("-n no/such/folder/m.pte", "does not exist"),
        ("-n .", "folder"),
        ("--no_cache --weights_dir w", "Leave out one"),
        ("--device mps", "--device cpu"),
        ("--device tpu", "--device"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_refused_before_any_weight_is_read(refused, tiny, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Checkpoint, "read")
    assert words in refused("export", "-c", tiny.folder, *flags.split())
    assert list(tmp_path.iterdir()) == []


def test_a_tokenizer_of_another_model_is_refused_with_both_sizes(refused, tiny, tmp_path):
    message = refused(
        "export", "-c", tiny.folder, "-t", save_tokenizer(tmp_path, 900), "-n", tmp_path / "m.pte"
    )
    assert "900" in message and "320" in message


def test_a_tokenizer_that_cannot_load_stops_the_export(refused, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "Novel"}}))
    with pytest.raises(Exception) as library:
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert str(library.value).split(" at line")[0] in refused(
        "export", "-c", folder, "-n", tmp_path / "m.pte"
    )
    assert not (tmp_path / "m.pte").exists()


def test_a_template_that_never_ends_stops_the_export_and_a_broken_one_does_not(
    plan, refused, tiny, tmp_path
):
    loops = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    assert "over a limit" in refused(
        "export", "-c", tiny.folder, "-t", save_tokenizer(tmp_path, chat_template=loops)
    )
    assert "no dialogues" in plan("-t", save_tokenizer(tmp_path, chat_template="{% for %}")).err
