"""generation_config.json as transformers saves it, against what transformers then does."""

import json
import math

import pytest
import torch
from transformers import GenerationConfig

from ane_llama.checkpoints.generation_config import (
    find_generation_config,
    read_generation_defaults,
)
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read(folder, **values):
    if values:
        (folder / "generation_config.json").write_text(json.dumps(values))
    return read_generation_defaults(find_generation_config(folder))


@pytest.mark.parametrize("name", ["llama3-8b", "llama3.2-1b", "qwen3-1.7b"])
def test_published_files(shared, name):
    folder = shared / "configs/hf" / name
    ours, theirs = read(folder), GenerationConfig.from_pretrained(folder)
    assert [getattr(ours, key) for key in SAMPLING] == [getattr(theirs, key) for key in SAMPLING]


def test_every_value_survives_transformers_saving(tmp_path):
    values = dict(zip(SAMPLING, (0.7, 0.8, 20, 0.05, 1.1), strict=True))
    GenerationConfig(do_sample=True, stop_strings=["\n\n", "é"], **values).save_pretrained(tmp_path)
    assert read(tmp_path) == GenerationDefaults(**values, stop_texts=("\n\n", "é"))


def test_what_is_not_stated_is_left_to_the_runner(tmp_path):
    assert read(tmp_path) == GenerationDefaults()
    GenerationConfig(bos_token_id=1, eos_token_id=[2, 3], max_length=9).save_pretrained(tmp_path)
    assert read(tmp_path) == GenerationDefaults()


def adjusted(defaults, logits, ids, first):
    """A plain model of what GenerationDefaults asks of a runner."""
    logits = logits.clone()
    for sequence, bias in defaults.sequence_biases:
        if tuple(ids[len(ids) - len(sequence) + 1 :]) == sequence[:-1]:
            logits[sequence[-1]] += bias
    logits[list(defaults.suppress_ids)] = -math.inf
    if first:
        logits[list(defaults.begin_suppress_ids)] = -math.inf
    return logits


@pytest.mark.parametrize(
    "biases",
    [[[[7], 2.0], [[5, 8], -math.inf], [[7], -1.5]], {(7,): 2.0, (5, 8): -3.0, (4, 5, 9): 1.0}],
)
def test_biases_and_bans_act_as_in_transformers(tiny, tmp_path, biases):
    config = GenerationConfig(
        sequence_bias=biases,
        bad_words_ids=[[10], [5, 11], [6, 12], [0]],
        suppress_tokens=[13, 14],
        begin_suppress_tokens=[15],
        eos_token_id=0,
    )
    config.save_pretrained(tmp_path)
    defaults, prompt = read(tmp_path), [3, 4, 5]
    theirs = tiny.model.generate(
        torch.tensor([prompt]),
        config,
        max_new_tokens=2,
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
    )
    for step in range(2):
        ids = theirs.sequences[0, : len(prompt) + step].tolist()
        ours = adjusted(defaults, theirs.logits[step][0], ids, first=step == 0)
        torch.testing.assert_close(ours.softmax(0), theirs.scores[step][0].softmax(0))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"do_sample": False}, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"temperature": 0}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.7, "top_p": 0}, {"temperature": 0}),
        ({"temperature": 1, "top_p": 1, "min_p": 0}, {"temperature": 1, "top_p": 1, "min_p": 0}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 40.0}, {"top_k": 40}),
        ({"stop_strings": "User:"}, {"stop_texts": ("User:",)}),
        (dict.fromkeys((*SAMPLING, "do_sample", "stop_strings", "bad_words_ids")), {}),
        ({"suppress_tokens": [], "sequence_bias": [], "num_beams": 4, "novel": "x"}, {}),
    ],
)
def test_ordinary_oddities(tmp_path, values, expected):
    assert read(tmp_path, **values) == GenerationDefaults(**expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", "0.7"),
        ("temperature", math.nan),
        ("top_p", 95),
        ("top_k", 0.5),
        ("min_p", [0.1]),
        ("repetition_penalty", 0),
        ("do_sample", "no"),
        ("stop_strings", [""]),
        ("suppress_tokens", ["a"]),
        ("bad_words_ids", [[]]),
        ("bad_words_ids", "word"),
        ("sequence_bias", [[1, 2, 3]]),
        ("sequence_bias", [[[1], math.nan]]),
        ("sequence_bias", {"word": 1.0}),
    ],
)
def test_a_bad_value_is_named(tmp_path, key, value):
    with pytest.raises(AneLlamaError, match=f'generation_config.json has "{key}".* must be'):
        read(tmp_path, **{key: value})
