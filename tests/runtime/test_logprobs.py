"""Log probabilities, penalties and biases, against transformers' logits."""

from collections import Counter

import pytest
from references import hf_logits

import ane_llama

OPTIONS = {"n_steps": 30, "temperature": 0}


def reference_rows(tiny, result):
    logits = hf_logits(tiny.model, result.prompt_token_ids + result.token_ids, 56, 4)
    return logits[len(result.prompt_token_ids) - 1 : -1]


def test_logprobs_are_the_models_own(tiny, fp32_pte, cli, refused):
    model = ane_llama.load(fp32_pte)
    text = model.generate("the", logprobs=3, seed=0, n_steps=20, logit_bias={9: 3})
    entries, rows = model.last.logprobs, reference_rows(tiny, model.last).log_softmax(1)
    assert [entry["id"] for entry in entries] == model.last.token_ids
    assert bytes(b for entry in entries for b in entry["bytes"]).decode(errors="replace") == text
    for entry, row in zip(entries, rows, strict=True):
        assert [top["id"] for top in entry["top_logprobs"]] == row.topk(3).indices.tolist()
        for each in (entry, *entry["top_logprobs"]):
            assert each["logprob"] == pytest.approx(row[each["id"]].item(), abs=1e-3)

    for asked, expected in ((True, []), (0, []), (False, None)):
        model.generate("the", logprobs=asked, n_steps=1, temperature=0)
        assert (model.last.logprobs and model.last.logprobs[0]["top_logprobs"]) == expected
    run = ("run", "-m", fp32_pte, "--n_steps", 1, "--temperature", 0, "--logprobs", 2)
    assert len(cli(*run, "--json").json["logprobs"][0]["top_logprobs"]) == 2
    assert "without --json" in refused(*run)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.4)])
def test_penalties_and_biases_follow_openais_formula(tiny, fp32_pte, presence, frequency):
    model, bias = ane_llama.load(fp32_pte), {"0": -100, 2: -100, 40: 3.5}
    model.generate("the", logit_bias=bias, **OPTIONS)
    unpenalized = model.last.token_ids
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    model.generate("the", logit_bias=bias, **penalties, **OPTIONS)
    counts = Counter()
    for token, row in zip(model.last.token_ids, reference_rows(tiny, model.last), strict=True):
        for biased, value in bias.items():
            row[int(biased)] += value
        for seen, count in counts.items():
            row[seen] -= presence + count * frequency
        assert token == row.argmax()
        counts[token] += 1
    assert model.last.token_ids != unpenalized


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 21},
        {"presence_penalty": 3},
        {"logit_bias": {"the": 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": {320: 1}},
        {"logit_bias": [1]},
    ],
)
def test_bad_values_are_refused(fp32_pte, options):
    with pytest.raises(ane_llama.AneLlamaError, match=next(iter(options))):
        ane_llama.load(fp32_pte).stream("the", **options)
