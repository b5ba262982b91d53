"""Recall, the estimates for a chip, and the recommendation that weighs them."""

import shlex
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT
from references import bare_signature

from ane_llama.analysis.recall import FACTS, plant, recall
from ane_llama.analysis.sweep import Row, recommend
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import load_tokenizer


def copying_engine(cache_size):
    """Continues the longest match of the last tokens that its mask lets it see. K holds positions, and V ids."""

    def call(inputs):
        tokens, _, sin, mask, keys, values = inputs
        k, v = (
            x.float().view(1, 1, -1, 1).repeat(1, 1, 1, 2)
            for x in ((sin[:, 1] * 1e7).round(), tokens)
        )
        positions, ids = (torch.cat(pair, 2)[0, 0, :, 0] for pair in ((keys, k), (values, v)))
        logits = torch.zeros(1, 32, 320)
        for row, seen in enumerate(mask == 0):
            text = "".join(map(chr, ids[seen][positions[seen].argsort()].int().tolist()))
            ends = (
                found + n
                for n in range(min(len(text), 12), 0, -1)
                if (found := text.find(text[-n:], 0, -1)) >= 0
            )
            logits[0, row, ord(text[next(ends, 0)])] = 1
        return [logits, k, v]

    call.signature, call.name = (
        bare_signature(32, cache_size, vocab_size=320, frequencies=(1e-7,)),
        "mock",
    )
    return call


@pytest.mark.parametrize("cache_size", [40, 500, 1000])
def test_a_model_that_copies_recalls_exactly_the_facts_in_its_window(tiny, cache_size):
    quiz = plant([4] * 1000, tokenizer := load_tokenizer(tiny.folder))
    assert (
        len(quiz.questions) == len(FACTS)
        and len(quiz.ids) + max(len(q + a) for q, a in quiz.questions) <= 1000
    )
    inside = [
        f"{cue[-2:]} {answer}" in tokenizer.decode((quiz.ids + asked)[-cache_size:])
        for (cue, answer), (asked, _) in zip(FACTS, quiz.questions, strict=True)
    ]
    assert recall(Session(copying_engine(cache_size), 0), quiz) == sum(inside) / len(FACTS)
    assert sum(inside) / len(FACTS) == pytest.approx(cache_size / 1000, abs=0.1)


def test_a_sweep_with_recall_and_a_chip_ends_in_a_command_that_works(
    cli, tiny, text, tmp_path, unlowered
):
    flags = [
        "sweep",
        "-c",
        tiny.folder,
        "--text",
        text,
        "--tokens",
        300,
        "--cache_size",
        32,
        96,
        "--recall",
    ]
    result = cli(*flags, "--chip", "apple m3 max", "--plot", tmp_path / "p.svg", "--json")
    small, large = result.json["rows"]
    assert (
        small["recall"] == 0 and "recalls only 0% of the facts even with full context" in result.err
    )
    assert (
        0
        < large["estimated_tokens_per_s"][0]
        < small["estimated_tokens_per_s"][0]
        < small["estimated_tokens_per_s"][1]
    )
    assert "ecall" in (tmp_path / "p.svg").read_text()
    *_, command = (shown := cli(*flags, "--chip", "M4").out).splitlines()
    assert "estimated tokens/s" in shown and "No device was measured" in shown
    assert (
        cli(*shlex.split(command)[1:], "-n", tmp_path / "m.pte", "--rounding", "nearest").status
        == 0
    )
    assert unlowered[0].cache_size == result.json["recommended"]["cache_size"]


def test_recall_outweighs_a_perplexity_that_looks_fine():
    figures = ((64, 20.4, 0), (256, 20.2, 0.25), (512, 20.1, 11 / 12), (1024, 20, 1))
    rows = [
        Row(size, 4, 32, perplexity, size, 1, "mock", share) for size, perplexity, share in figures
    ]
    assert [recommend(rows, 0.05, by_recall).cache_size for by_recall in (False, True)] == [64, 512]


def test_inspect_labels_its_estimate_and_refuses_what_it_cannot_estimate(
    cli, refused, c4w_pte, fp32_pte
):
    assert "no device was measured" in cli("inspect", "-m", c4w_pte, "--chip", "A17Pro").out
    found = SimpleNamespace(
        **cli("inspect", "-m", c4w_pte, "--chip", "m1", "--json").json["estimate"]
    )
    assert (
        0 < found.tokens_per_s[0] < found.tokens_per_s[1]
        and 0 < found.memory_bytes[0] < found.memory_bytes[1]
    )
    assert "Choose from M1," in refused("inspect", "-m", c4w_pte, "--chip", "Z80")
    assert "does not run there" in refused("inspect", "-m", fp32_pte, "--chip", "M1")


def test_published_timings_lie_in_or_near_the_estimated_range(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from estimates import PUBLISHED, call_ms

    for *case, published, _ in PUBLISHED:
        low, high = call_ms(*case)
        assert 0.9 * low < published < 1.1 * high and high < 5 * low, case
