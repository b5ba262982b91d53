"""A second file that helps with the drafts: fewer calls, and the same text."""

import json
import subprocess

import pytest
from conftest import SMALL
from native.pairs import assert_same
from native.probe import BUILD, NativeModel, Refusal
from tiny_models import hf_model, save_tokenizer

import ane_llama

PROMPT = "#" * 30 + " the tin"
# Past both caches.
LONG = {"temperature": 0, "n_steps": 60, "max_seq_length": 999}


@pytest.fixture(scope="module")
def twin(tiny):
    """The same weights, in other shapes."""
    shapes = {"seq_length": 12, "cache_size": 70}
    return ane_llama.export(tiny.folder, tiny.folder / "twin.pte", backend="xnnpack", **shapes).path


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Other weights, with spare ids."""
    folder = tmp_path_factory.mktemp("stranger")
    save_tokenizer(folder)
    hf_model(folder, num_hidden_layers=1, vocab_size=384)
    return ane_llama.export(folder, folder / "m.pte", dtype="fp32", **SMALL).path


def result(path, options, **loading):
    model = ane_llama.load(path, **loading)
    model.generate(PROMPT, **options)
    return model.last


def test_a_good_one_saves_calls_and_its_bytes_count(fp32_pte, twin):
    alone, helped = result(fp32_pte, LONG), result(fp32_pte, LONG, draft_model=twin)
    assert helped.token_ids == alone.token_ids
    # Its forecast under the root is right, so a call gives two tokens or more.
    assert helped.decode_calls <= LONG["n_steps"] / 2 < alone.decode_calls

    def bytes_per_call(done):
        return done.bytes_read / (done.prefill_calls + done.decode_calls)

    assert bytes_per_call(helped) > 1.5 * bytes_per_call(alone)


@pytest.mark.parametrize(
    "options", [LONG, {"seed": 3, "n_steps": 12, "json_schema": {"type": "string"}}]
)
def test_a_poor_one_leaves_the_text_alone(fp32_pte, stranger, options):
    for path, small in ((fp32_pte, stranger), (stranger, fp32_pte)):
        plain = result(path, options | {"speculation": False})
        assert result(path, options, draft_model=small).token_ids == plain.token_ids


def test_the_native_runner_drafts_alike_over_several_prompts(probe, fp32_pte, twin, stranger):
    for small in (twin, stranger):
        python = ane_llama.load(fp32_pte, draft_model=small)
        engine, small_engine = (ane_llama.load(path).session.engine for path in (fp32_pte, small))
        native = NativeModel(probe, fp32_pte, engine, small, small_engine)
        for prompt in (PROMPT, PROMPT + " the", "#"):
            assert_same(python, native, prompt, same_bytes=False, **LONG)


def test_both_commands_take_it(probe, cli, twin):
    flags = ["-m", twin, "--prompt", PROMPT, "--json"]
    flags += [f"--{name}={value}" for name, value in LONG.items()]
    alone = cli("run", *flags).json
    flags += ["--draft_model", twin]
    command = list(map(str, [BUILD / "ane-llama-run", *flags]))
    native = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for helped in (cli("run", *flags).json, native):
        assert helped["token_ids"] == alone["token_ids"]
        assert helped["decode_calls"] < alone["decode_calls"]


def test_another_vocabulary_is_refused(probe, refused, fp32_pte, tmp_path):
    save_tokenizer(tmp_path, vocab_size=270)
    hf_model(tmp_path, num_hidden_layers=1)
    other = ane_llama.export(tmp_path, tmp_path / "m.pte", dtype="fp32", **SMALL).path
    assert "another vocabulary" in refused("run", "-m", fp32_pte, "--draft_model", other)
    with pytest.raises(Refusal, match="another vocabulary"):
        NativeModel(probe, fp32_pte, draft_model=other)


def test_it_is_refused_where_nothing_is_drafted(refused, fp32_pte):
    flags = ["--draft_model", fp32_pte, "--no_speculation"]
    assert "--draft_model has no effect" in refused("run", "-m", fp32_pte, *flags)
