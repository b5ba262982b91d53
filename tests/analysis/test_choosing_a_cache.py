"""Recall, the estimates for a chip, and the recommendation that weighs them."""

import shlex
from dataclasses import replace

import pytest
import torch
from conftest import ROOT
from references import bare_signature

from ane_llama.analysis.device_cost import estimate, find_chip
from ane_llama.analysis.recall import FACTS, plant, recall
from ane_llama.analysis.sweep_advice import recommend
from ane_llama.analysis.sweep_rows import Row
from ane_llama.pte.container import read_contents
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import load_tokenizer


class CopyingEngine:
    """Continues the longest match of the last tokens that its mask lets it see.

    K holds each token's position, and V its id.
    """

    name = "mock"

    def __init__(self, cache_size):
        self.signature = bare_signature(32, cache_size, vocab_size=320, frequencies=(1e-7,))

    def run(self, method, inputs):
        tokens, _, sin, mask, keys, values = inputs
        k, v = self._rows((sin[:, 1] * 1e7).round()), self._rows(tokens)
        positions, ids = (torch.cat(pair, 2)[0, 0, :, 0] for pair in ((keys, k), (values, v)))
        logits = torch.zeros(1, 32, 320)
        for row, seen in enumerate(mask == 0):
            in_order = ids[seen][positions[seen].argsort()]
            logits[0, row, self._next("".join(map(chr, in_order.int().tolist())))] = 1
        return [logits, k, v]

    @staticmethod
    def _rows(numbers):
        return numbers.float().view(1, 1, -1, 1).repeat(1, 1, 1, 2)

    @staticmethod
    def _next(text):
        for length in range(min(len(text), 12), 0, -1):
            found = text.find(text[-length:], 0, -1)
            if found >= 0:
                return ord(text[found + length])
        return ord(text[0])


@pytest.mark.parametrize("cache_size", [40, 500, 1000])
def test_a_model_that_copies_recalls_exactly_the_facts_in_its_window(tiny, cache_size):
    tokenizer = load_tokenizer(tiny.folder)
    quiz = plant([4] * 1000, tokenizer)
    assert len(quiz.questions) == len(FACTS)
    assert len(quiz.ids) + max(len(cue + answer) for cue, answer in quiz.questions) <= 1000
    inside = [
        f"{cue[-2:]} {answer}" in tokenizer.decode((quiz.ids + asked)[-cache_size:])
        for (cue, answer), (asked, _) in zip(FACTS, quiz.questions, strict=True)
    ]
    assert recall(Session(CopyingEngine(cache_size), 0), quiz) == sum(inside) / len(FACTS)
    assert sum(inside) / len(FACTS) == pytest.approx(cache_size / 1000, abs=0.1)


def test_a_sweep_with_recall_and_a_chip_ends_in_a_command_that_works(
    cli, tiny, text, tmp_path, unlowered
):
    cases = ["--tokens", 300, "--cache_size", 32, 96, "--recall"]
    flags = ["sweep", "-c", tiny.folder, "--text", text, *cases]
    result = cli(*flags, "--chip", "apple m3 max", "--plot", tmp_path / "p.svg", "--json")
    small, large = result.json["rows"]
    assert small["recall"] == 0
    assert "recalls only 0% of the facts even with full context" in result.err
    low, high = small["estimated_tokens_per_s"]
    assert 0 < large["estimated_tokens_per_s"][0] < low < high
    assert "ecall" in (tmp_path / "p.svg").read_text()

    shown = cli(*flags, "--chip", "M4").out
    assert "estimated tokens/s" in shown and "No device was measured" in shown
    _, *command = shlex.split(shown.splitlines()[-1])
    assert cli(*command, "-n", tmp_path / "m.pte", "--rounding", "nearest").status == 0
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
    found = cli("inspect", "-m", c4w_pte, "--chip", "m1", "--json").json["estimate"]
    for name in ("call_ms", "tokens_per_s", "prefill_tokens_per_s", "memory_bytes"):
        assert 0 < found[name][0] < found[name][1]
    assert "M1, M1 Max" in refused("inspect", "-m", c4w_pte, "--chip", "Z80")
    assert "does not run there" in refused("inspect", "-m", fp32_pte, "--chip", "M1")


def test_a_prompts_chunks_skip_the_head_only_where_it_is_a_method(c4w_pte):
    apart = read_contents(c4w_pte).signature
    interface = replace(apart.interface, methods={"forward": apart.interface.step})
    two, one = (estimate(s, find_chip("M4")) for s in (apart, replace(apart, interface=interface)))
    assert two.call_ms == one.call_ms
    assert one.prefill_tokens_per_s[0] == pytest.approx(1000 * apart.seq_length / one.call_ms[1])
    assert two.prefill_tokens_per_s[0] > 1.2 * one.prefill_tokens_per_s[0]


def test_every_released_chip_name_is_known():
    kinds = ("", " Pro", " Max", " Ultra")
    names = [generation + kind for generation in ("M1", "M2") for kind in kinds]
    names += [generation + kind for generation in ("M3", "M4", "M5") for kind in kinds[:3]]
    names += ["M6", "A17 Pro", "A18", "A18 Pro", "A19 Pro"]
    assert [find_chip(name).name for name in names] == names


def test_published_timings_lie_in_or_near_the_estimated_range(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from estimates import PUBLISHED, call_ms

    for *case, published, _ in PUBLISHED:
        low, high = call_ms(*case)
        assert 0.9 * low < published < 1.1 * high and high < 5 * low, case
