"""Every flag of `run` changes the result or is refused."""

import pytest
from tiny_models import hf_model, save_meta, save_tokenizer

from ane_llama.runtime.session import Session


@pytest.fixture
def run(cli, fp32_pte):
    return lambda *flags: (
        cli("run", "-m", fp32_pte, "--seed", 5, "--max_seq_length", 90, *flags, "--json").json
    )


def test_the_json_and_the_plain_output_agree(cli, run, fp32_pte):
    result, plain = run("--n_steps", 9), cli("run", "-m", fp32_pte, "--seed", 5, "--n-steps", 9)
    assert plain.out == f"Once upon a time,{result['text']}\n"
    assert (len(result["token_ids"]), result["stop_reason"]) == (9, "n_steps")
    assert result["prefill_seconds"] > 0 < result["decode_seconds"]
    assert "prefill" in plain.err and "tokens/s" in plain.err


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 2",
        "--temperature 1.5",
        "--top_p 0.3",
        "--top_k 2",
        "--prompt other",
        "--n_sinks 30",
        "--max_seq_length 30",
    ],
)
def test_a_flag_changes_the_tokens(run, flags):
    assert run(*flags.split())["token_ids"] != run()["token_ids"]


def test_no_speculation_makes_one_call_per_token(run):
    result = run("--no_speculation", "--n_steps", 10)
    assert result["decode_calls"] == 9


def test_a_prompt_longer_than_the_cache_is_reported(cli, fp32_pte):
    fits, long = (
        cli("run", "-m", fp32_pte, "--prompt", "#" * length, "--n_steps", 1, "--json")
        for length in (56, 60)
    )
    assert fits.json["evicted_tokens"] == 0 and "evicted" not in fits.err
    assert long.json["evicted_tokens"] == 4 and "60 tokens and the cache holds 56" in long.err


def test_special_tokens_typed_in_a_prompt_are_special(run):
    assert run("--prompt", "<|im_start|>", "--n_steps", 1)["prompt_token_ids"] == [1]


def test_eager_gives_the_files_tokens(cli, run, tiny):
    flags = ("run", "--use_eager", "-c", tiny.folder, "--json")
    flags += ("--seed", 5, "--max_seq_length", 90, "--seq_length", 5)
    result = cli(*flags, "--cache_size", 56).json
    assert (result["engine"], result["token_ids"]) == ("eager", run()["token_ids"])
    assert cli(*flags, "--cache_size", 6).json["token_ids"] != result["token_ids"]


def test_eager_in_fp16_shows_an_overflow_that_fp32_does_not_have(cli, tmp_path):
    model = hf_model(tmp_path)
    model.model.layers[0].mlp.down_proj.weight *= 1e5
    model.save_pretrained(tmp_path)
    flags = ("run", "--use_eager", "-c", tmp_path, "-t", save_tokenizer(tmp_path), "--n_steps", 1)
    assert [cli(*flags, "--dtype", dtype).status for dtype in ("fp32", "fp16")] == [0, 1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seq_length 9", ("9", "8")),
        ("--cache_size 57", ("57", "56")),
        ("--dtype fp16", ("fp16", "fp32")),
        ("--n_sinks 56", ("56", "55")),
        ("--n_steps 0", ("--n_steps",)),
        ("--max_seq_length 4", ("4", "prompt")),
        ("--temperature -1", ("--temperature",)),
        ("--top_p 0", ("--top_p",)),
        ("--top_k -1", ("--top_k",)),
        ("-c somewhere", ("--use_eager",)),
        ("--use_eager", ("-c",)),
        ("--use_eager --engine emulator", ("contradicts",)),
    ],
)
def test_refusals(refused, fp32_pte, flags, words):
    message = refused("run", "-m", fp32_pte, *flags.split())
    assert all(word in message for word in words)


def test_params_are_checked_against_the_file(cli, refused, fp32_pte, tiny, tmp_path):
    _, params = save_meta(tiny.model, tmp_path)
    assert cli("run", "-m", fp32_pte, "--n_steps", 1, "-p", params).status == 0
    message = refused("run", "-m", fp32_pte, "-p", save_meta(tiny.model, tmp_path, n_layers=7)[1])
    assert "7" in message and "2" in message


def test_flags_without_effect_get_a_word(cli, fp32_pte, tmp_path):
    other = save_tokenizer(tmp_path, bos=True)
    err = cli(
        "run", "-m", fp32_pte, "--n_steps", 1, "--temperature", 0, "--top_k", 3, "-t", other
    ).err
    assert "--top_k has no effect" in err
    assert "differs from the tokenizer" in err and "no BOS" in err


def test_ctrl_c_ends_cleanly(cli, fp32_pte, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Session, "step", interrupt)
    result = cli("run", "-m", fp32_pte)
    assert result.status == 130 and result.err.endswith("Interrupted.\n")


def test_the_eager_engine_has_no_neural_engine_limit(cli, tiny):
    result = cli("run", "--use_eager", "-c", tiny.folder, "--cache_size", 20000, "--n_steps", 1)
    assert result.status == 0
