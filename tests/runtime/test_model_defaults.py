"""generation_config.json gives the defaults, and acts as it does in transformers' `generate`."""

import json
import shutil

import pytest
import torch
import transformers

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint

PROMPT = "the tin"
STEPS = 30


@pytest.fixture
def model_with(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)

    def make(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return from_checkpoint(open_checkpoint(tmp_path)).resized(8, 64)

    return make


def new_ids(model, **options):
    return ran(model.stream(PROMPT, n_steps=STEPS, **options)).token_ids


def ran(stream):
    list(stream)
    return stream.result


def test_greedy_ids_equal_those_of_transformers(tiny, model_with):
    plain = ran(model_with(do_sample=False).stream(PROMPT, n_steps=STEPS))
    prompt, usual = plain.prompt_token_ids, plain.token_ids
    cases = [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5},
        {"suppress_tokens": usual[2:5]},
        {"begin_suppress_tokens": usual[:4]},
        {"bad_words_ids": [usual[3:5], [usual[9], usual[1]]]},
        {"sequence_bias": [[[prompt[-1], 77], 9.0], [[77, 78, 79], 9.0], [[77, 78], 9.0]]},
        {"sequence_bias": [[[77], -1.0], [[77], 6.0]], "repetition_penalty": 2.0},
    ]
    for settings in cases:
        config = transformers.GenerationConfig(
            max_new_tokens=STEPS, do_sample=False, eos_token_id=[0, 2], pad_token_id=0, **settings
        )
        theirs = tiny.model.generate(torch.tensor([prompt]), config)[0, len(prompt) :].tolist()
        expected = [token for token in theirs if token not in (0, 2)]
        assert new_ids(model_with(do_sample=False, **settings)) == expected != usual, settings


@pytest.mark.parametrize(
    ("name", "models", "ours"),
    [
        ("temperature", 1.4, 0.6),
        ("top_p", 0.3, 0.9),
        ("top_k", 2, 0),
        ("min_p", 0.6, 0),
        ("repetition_penalty", 0.3, 1),
    ],
)
def test_the_callers_value_then_the_models_then_ours(model_with, name, models, ours):
    silent, stating = model_with(), model_with(**{name: models})
    assert new_ids(stating, seed=1) == new_ids(silent, seed=1, **{name: models})
    assert new_ids(stating, seed=1, **{name: ours}) == new_ids(silent, seed=1)
    assert new_ids(stating, seed=1) != new_ids(silent, seed=1)


def test_the_models_stop_texts_add_to_the_callers(model_with):
    options = {"temperature": 0, "n_steps": STEPS}
    whole = model_with().generate(PROMPT, **options)
    early, late = whole[4:7], whole[12:15]
    for models, callers in ((early, late), (late, early)):
        text = model_with(stop_strings=[models]).generate(PROMPT, stop=callers, **options)
        assert text == whole[: whole.index(early)]


def test_a_schema_wins_over_the_models_stop_texts_and_bans(model_with):
    quote = model_with().tokenizer.encode('"')
    model = model_with(stop_strings="b", suppress_tokens=quote, temperature=0.001)
    assert model.generate(PROMPT, json_schema={"const": "abc"}) == '"abc"'


def test_the_commands_use_them(cli, model_with, tmp_path):
    expected = new_ids(model_with(do_sample=False, repetition_penalty=1.8))
    flags = ("--use_eager", "-c", tmp_path, "--prompt", PROMPT, "--n_steps", STEPS, "--seed", 1)
    result = cli("run", *flags, "--json")
    assert result.json["token_ids"] == expected
    assert "greedy unless --temperature" in result.err
