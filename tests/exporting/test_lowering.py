"""The program in the file, op by op, and its results on the emulator and on ExecuTorch."""

import shutil
import tempfile

import numpy as np
import pytest
import torch
from conftest import SMALL, all_pieces
from references import hf_logits, kl, random_ids
from tiny_models import hf_model

import ane_llama
from ane_llama.coreml.lint import lint_file
from ane_llama.coreml.program import read_programs
from ane_llama.exporting import pipeline
from ane_llama.files import replacing
from ane_llama.model.reference import reference_logits
from ane_llama.pte.container import read_contents
from ane_llama.runtime.engines import open_engine
from ane_llama.runtime.session import Session


def session(path, engine=None):
    signature = read_contents(path).signature
    return Session(
        open_engine(
            path, signature, engine or ("emulator" if signature.backend == "coreml" else None)
        )
    )


def ops(piece, kind):
    return [op for op in piece.ops if op.type == kind]


def test_the_graph_keeps_the_neural_engines_rules(c4w_pte):
    embedding, layers, head = all_pieces(c4w_pte)
    methods = {program.method: program for program in read_programs(c4w_pte)}
    assert [(name, len(m.pieces), m.host_ops) for name, m in methods.items()] == [
        ("body", 2, ()),
        ("head", 1, ()),
    ]
    assert {piece.function for piece in (embedding, layers, head)} == {"main"}
    assert ops(embedding, "gather") and not ops(layers, "gather")
    for op in (*layers.ops, *head.ops):
        assert all(len(out.shape) <= 4 and out.dtype == "fp16" for out in op.outputs), op.name
        assert op.type not in ("scaled_dot_product_attention", "tile", "cast")
    assert (len(ops(layers, "matmul")), len(ops(layers, "softmax"))) == (4, 2)
    for cache in layers.inputs[4:]:
        (user,) = [op for op in layers.ops if cache.name in (value.name for value in op.operands)]
        assert user.type == "concat"
        assert [value.shape for value in user.inputs["values"]] == [(1, 2, 56, 16), (1, 2, 8, 16)]
    assert [finding for finding in lint_file(c4w_pte) if finding.severity != "note"] == []


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"coreml_quantize": "c4w"}, {"int4", "int8"}),
        ({"coreml_quantize": "c4w", "zero_points": True}, {"int4", "int8"}),
        ({"coreml_quantize": "lut4"}, {"uint4", "uint6", "int8"}),
        ({"coreml_quantize": "lut3"}, {"uint3", "uint4", "uint6", "int8"}),
    ],
    ids=["c4w", "zero_points", "lut4", "lut3"],
)
def test_the_file_holds_exactly_the_weights_that_were_computed(
    cli, tiny, tmp_path, monkeypatch, options, kinds
):
    computed, write = [], pipeline.lower
    monkeypatch.setattr(
        pipeline, "lower", lambda made, *rest: computed.append(made.weights) or write(made, *rest)
    )
    path = ane_llama.export(
        tiny.folder, tmp_path / "m.pte", calibration_tokens=256, **options, **SMALL
    ).path
    stored, found = [], set()
    for piece in all_pieces(path)[1:]:
        weights = {op.name: op for op in piece.ops if op.is_weight}
        for linear in ops(piece, "linear"):
            weight = weights.get(linear.inputs["weight"][0].name)
            if weight is None or weight.type == "const":  # a Hadamard matrix, or the head's centre
                continue
            inputs = weight.inputs
            (data,) = inputs.get("data") or inputs["indices"]
            assert data.dtype != "int4" or ("offset" in inputs) == ("zero_points" in options)
            assert "lut" in inputs or inputs["scale"][0].shape == (data.shape[0], 1)
            stored += (
                data.load().astype(int) - (inputs["lut"][0].shape[2] // 2 if "lut" in inputs else 0)
            ).tolist()
            found.add(data.dtype)
    (weights,) = computed
    matrices = [matrix for layer in weights.layers for matrix in layer.matrices.values()]
    matrices += [*weights.head.blocks, weights.head.whitening]
    assert found == kinds and sorted(stored) == sorted(
        row for m in matrices for row in m.values.tolist()
    )
    ids = random_ids(40)
    assert kl(reference_logits(weights, ids), logits := session(path).logits(ids)) < 1e-4
    assert kl(hf_logits(tiny.model, ids), logits) < (0.2 if "uint3" in kinds else 0.1)
    assert [finding for finding in lint_file(path) if finding.severity != "note"] == []
    assert cli("verify", "-m", path, "-c", tiny.folder).status == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backend xnnpack --coreml-quantize c4w --zero_points", "only symmetric"),
        ("--backend xnnpack --coreml-quantize lut4", "no lookup tables"),
        ("--backend xnnpack --coreml-quantize lut3", "no lookup tables"),
        ("--coreml-quantize lut4 --zero_points", "has no zero point"),
        ("--zero_points", "no effect"),
    ],
)
def test_a_scheme_that_a_backend_cannot_run_is_refused(refused, tiny, flags, words):
    assert words in refused("export", "-c", tiny.folder, *flags.split())


def test_twelve_layers_in_several_pieces_meet_their_own_caches(tmp_path, monkeypatch):
    model = hf_model(tmp_path, num_hidden_layers=12, hidden_size=32, intermediate_size=32)
    monkeypatch.setattr("ane_llama.exporting.coreml.PIECE_BYTES", 290_000)
    path = ane_llama.export(tmp_path, tmp_path / "m.pte", dtype="fp32", cache_size=10, **SMALL).path
    assert [len(piece.inputs) for piece in all_pieces(path)] == [1, 16, 16, 1]
    ids = random_ids(40)
    torch.testing.assert_close(
        session(path).logits(ids), hf_logits(model, ids, 10, 2), atol=2e-4, rtol=0
    )


def test_no_activation_exceeds_the_axis_limit(tmp_path):
    sizes = {
        "vocab_size": 33000,
        "intermediate_size": 16500,
        "hidden_size": 16,
        "num_hidden_layers": 1,
    }
    model = hf_model(tmp_path, mlp_bias=True, **sizes)
    path = ane_llama.export(tmp_path, tmp_path / "m.pte", max_splits=1, **SMALL).path
    results = [
        out
        for piece in all_pieces(path)
        for op in piece.ops
        for out in op.outputs
        if not op.is_weight
    ]
    assert max(np.max(out.shape, initial=0) for out in results) == 16384
    assert kl(hf_logits(model, random_ids(20)), session(path).logits(random_ids(20))) < 1e-4


def test_a_residual_stream_beyond_fp16_is_given_headroom(tmp_path):
    model = hf_model(tmp_path, "qwen2")
    model.model.layers[0].mlp.up_proj.weight *= 20000
    model.model.layers[0].mlp.down_proj.weight *= 10
    model.save_pretrained(tmp_path)
    result = ane_llama.export(tmp_path, tmp_path / "m.pte", **SMALL)
    assert result.signature.residual_scale < 0.1
    assert kl(hf_logits(model, random_ids(40)), session(result.path).logits(random_ids(40))) < 1e-3


def test_an_emulator_user_is_told_once(cli, fp32_pte, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    result = cli("run", "-m", fp32_pte, "--n_steps", 2, "--json")
    assert result.json["engine"] == "emulator"
    assert result.err.count("running on the emulator") == 1


@pytest.mark.parametrize(
    ("family", "options", "limit"),
    [
        ("qwen3", {"target_split_size": 16}, 1e-6),
        ("qwen2", {"coreml_quantize": "c4w", "calibration_tokens": 512, "max_size": 0.28}, 0.05),
        ("mistral", {"coreml_quantize": "c4w", "rounding": "nearest"}, 0.1),
        (
            "llama",
            {
                "coreml_quantize": "c4w",
                "group_size": 32,
                "rounding": "nearest",
                "embedding_quantize": "8,32",
            },
            0.1,
        ),
    ],
)
def test_xnnpack_runs_on_the_real_runtime(tmp_path, family, options, limit):
    width = 96 if "group_size" in options else 90  # which is no multiple of XNNPACK's 32
    model = hf_model(tmp_path, family, num_hidden_layers=1, intermediate_size=width)
    ids = random_ids(50)
    result = ane_llama.export(
        tmp_path, tmp_path / "m.pte", backend="xnnpack", seq_length=8, cache_size=16, **options
    )
    loaded = session(result.path)
    assert loaded.engine.name == "executorch"
    assert kl(hf_logits(model, ids, 16, 4), loaded.logits(ids)) < limit


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, failure):
    path = tmp_path / "model.pte"
    path.write_bytes(b"earlier")
    with (
        pytest.raises((KeyboardInterrupt, ane_llama.AneLlamaError)),
        replacing(path) as partial,
    ):
        partial.write_bytes(b"half")
        raise failure
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"earlier")]


def test_lowering_leaves_nothing_in_the_temporary_folder_and_names_a_full_one(
    refused, tiny, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert ane_llama.export(tiny.folder, tmp_path / "m.PTE").path.name == "m.PTE"
    assert [file for file in scratch.rglob("*") if file.is_file()] == []
    usage = shutil.disk_usage
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage(path)._replace(free=0) if path == scratch else usage(path),
    )
    assert "TMPDIR" in refused("export", "-c", tiny.folder, "-n", tmp_path / "m.pte")
