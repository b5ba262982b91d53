"""One file with a wider shape for prompts: the same logits, over one copy of the weights."""

import json
import subprocess

import coremltools as ct
import pytest
import torch
from conftest import SMALL
from executorch.backends.apple.coreml import executorchcoreml
from executorch.exir._serialize._program import deserialize_pte_binary
from native.pairs import assert_same, pair
from native.probe import BUILD, NativeModel
from references import hf_logits, random_ids
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.runtime.engines import EmulatorEngine

PROMPT = "the tin " * 14


def exported(folder, name, **options):
    return ane_llama.export(folder, folder / f"{name}.pte", **options).path


@pytest.fixture(scope="module")
def wide_pte(tiny):
    return exported(tiny.folder, "wide", dtype="fp32", prefill_length=24, **SMALL)


@pytest.fixture(scope="module")
def flexible(tmp_path_factory):
    """In XNNPACK's default shapes. Its cache is lent in three widths."""
    folder = tmp_path_factory.mktemp("flexible")
    save_tokenizer(folder)
    model = hf_model(folder, num_hidden_layers=1, max_position_embeddings=1024)
    return model, exported(folder, "m", backend="xnnpack", cache_size=150)


def rows_of_steps(session, count):
    session.manager.reset()
    return [(session.manager.method, step.rows) for step in session.feed([5] * count)]


def test_core_ml_takes_a_wide_step_only_when_it_is_over_half_full(wide_pte):
    session = ane_llama.load(wide_pte, engine="emulator").session
    assert rows_of_steps(session, 12) == [("body", 8), ("body", 4)]
    assert rows_of_steps(session, 13) == [("prefill", 13)]
    assert rows_of_steps(session, 51) == [("prefill", 24), ("prefill", 24), ("body", 3)]


def test_core_mls_two_shapes_give_the_logits_of_transformers_through_eviction(tiny, wide_pte):
    session, ids = ane_llama.load(wide_pte, engine="emulator").session, random_ids(100)
    expected = hf_logits(tiny.model, ids, 56, 4)
    torch.testing.assert_close(session.logits(ids), expected, atol=2e-4, rtol=0)


def test_executorch_and_coremltools_read_both_models_from_one_copy(wide_pte, fp32_pte, tmp_path):
    program = deserialize_pte_binary(wide_pte.read_bytes()).program
    weights = {}
    for plan in program.execution_plan:
        for index, delegate in enumerate(plan.delegates if plan.name != "head" else ()):
            folder = tmp_path / f"{plan.name}{index}"
            folder.mkdir()
            data = program.backend_delegate_data[delegate.processed.index].data
            assert executorchcoreml.unflatten_directory_contents(bytes(data), str(folder))
            (package,) = folder.rglob("*.mlpackage")
            model = ct.models.MLModel(str(package), skip_model_load=True)
            rows = model.get_spec().description.input[0].type.multiArrayType.shape[1]
            assert rows == {"body": 8, "prefill": 24}[plan.name]
            weights.setdefault(plan.name, []).extend(
                found.val.tobytes()
                for found in ct.optimize.coreml.get_weights_metadata(model, 1000).values()
            )
    assert sorted(weights["prefill"]) == sorted(weights["body"])
    added = wide_pte.stat().st_size - fp32_pte.stat().st_size
    assert added < sum(map(len, weights["body"])) / 4


def test_verify_finds_a_fault_that_only_the_wide_shape_has(tiny, wide_pte, monkeypatch):
    run = EmulatorEngine.run

    def with_wrong_keys(self, method, inputs):
        hidden, *state_rows = run(self, method, inputs)
        return [hidden, *(-rows if method == "prefill" else rows for rows in state_rows)]

    monkeypatch.setattr(EmulatorEngine, "run", with_wrong_keys)
    failed = ane_llama.verify(wide_pte, tiny.folder).stages[-1]
    assert failed.status == "failed" and failed.name == "lowered_program"


def test_the_counts_of_a_reply(cli, tiny, wide_pte):
    flags = ["--prompt", "#" * 30, "--n_steps", 3, "--no_speculation", "--seed", 0, "--json"]
    result = cli("run", "-m", wide_pte, "--engine", "emulator", *flags).json
    assert (result["prefill_calls"], result["decode_calls"]) == (2, 2)
    config, model = tiny.model.config, tiny.model
    body = sum(x.nbytes for x in model.model.layers.parameters() if x.dim() == 2)
    cache = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 56 * 4
    expected = 4 * (body + cache) + 3 * model.lm_head.weight.nbytes
    assert result["bytes_read"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 1}])
def test_the_native_runner_takes_the_same_steps(probe, wide_pte, options):
    python, native = pair(probe, wide_pte)
    for prompt in ("#" * 12, "#" * 51, "#" * 51 + PROMPT):
        assert_same(python, native, prompt, n_steps=12, max_seq_length=999, **options)


def test_xnnpack_takes_any_rows_and_only_the_filled_slots(flexible):
    model, path = flexible
    session, ids = ane_llama.load(path).session, random_ids(260)
    assert rows_of_steps(session, 131) == [("body", 128), ("body", 3)]

    session.manager.reset()
    logits, read = [], []
    for start, end in ((0, 1), (1, 65), (65, 67), (67, 195), (195, 260)):
        before = session.meter.bytes_read
        (step,) = session.feed(ids[start:end])
        read.append(session.meter.bytes_read - before - session.signature.weight_bytes.body)
        logits.append(step.logits())
    torch.testing.assert_close(torch.cat(logits), hf_logits(model, ids, 150, 4), atol=2e-4, rtol=0)
    assert [64 * count / read[0] for count in read] == [64, 64, 128, 128, 150]


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
def test_the_native_cache_grows_and_shrinks_as_pythons(probe, flexible, eviction):
    _, path = flexible
    python = ane_llama.load(path, eviction=eviction)
    native = NativeModel(probe, path, ane_llama.load(path).session.engine)
    for prompt in ("#" * 60, "#" * 170, "#" * 70 + PROMPT, "#" * 9, PROMPT):
        assert_same(python, native, prompt, eviction, n_steps=10, seed=0, max_seq_length=999)


def test_the_native_command_runs_every_shape_on_executorch(probe, cli, flexible, tmp_path):
    _, path = flexible
    flags = ["-m", path, "--prompt", "#" * 135, "--n_steps", 30, "--temperature", 0, "--json"]
    flags += ["--no_speculation", "--max_seq_length", 999]
    expected = cli("run", *flags).json
    saved = ["--prompt_cache", tmp_path / "saved"]
    for reused in (0, 134):
        words = map(str, [BUILD / "ane-llama-run", *flags, *saved])
        result = json.loads(subprocess.run(list(words), capture_output=True, check=True).stdout)
        assert (result["token_ids"], result["reused_tokens"]) == (expected["token_ids"], reused)
        assert reused or result["bytes_read"] == expected["bytes_read"]


@pytest.mark.parametrize("name", ["lfm2", "gemma4", "qwen3_5"])
def test_other_kinds_of_state_in_xnnpacks_default_shapes(probe, family, name):
    made = family(name)
    path = exported(made.folder, "defaults", backend="xnnpack", cache_size=80, prefill_length=40)
    python, ids = ane_llama.load(path), random_ids(70)
    with torch.no_grad():
        expected = made.model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(python.session.logits(ids), expected, atol=1e-3, rtol=0)
    python.session.manager.reset()
    native = NativeModel(probe, path, ane_llama.load(path).session.engine)
    assert_same(python, native, "#" * 45 + " the tin", n_steps=20, temperature=0)


def test_a_prefill_length_under_seq_length_is_refused(refused, tiny):
    message = refused("export", "-c", tiny.folder, "--seq_length", 16, "--prefill_length", 8)
    assert "--prefill_length 8 is under --seq_length 16" in message
