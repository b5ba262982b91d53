import io
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from references import bare_signature
from tiny_models import save_tokenizer

import ane_llama
from ane_llama.errors import NumericalError
from ane_llama.pte.ngram_table import NgramTable, most_bytes, pack_ngram_table
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.runtime.top_logits import top_logits


class SummingEngine:
    """A model with no weights. Its logits depend on the last token and all that the mask shows."""

    name = "mock"

    def __init__(self, seq_length, cache_size):
        self.signature = bare_signature(seq_length, cache_size, trained_length=1, vocab_size=12)
        self.table = 3 * torch.randn(12, 3, 12, generator=torch.Generator().manual_seed(0))

    def run(self, method, inputs):
        tokens, _, _, mask, _, v_cache = inputs
        new = tokens.float().view(1, 1, -1, 1).repeat(1, 1, 1, 2)
        seen = (mask == 0).float() @ torch.cat([v_cache, new], 2)[0, 0, :, 0]
        return [self.table[tokens[0], seen.long() % 3][None], new, new]


def run(engine, options, drafter=None, stop_ids=(), prompt=(1, 2, 3), **limits):
    result, session = Generation("mock", list(prompt)), Session(engine)
    sampler = Sampler(replace(options, **{"n_steps": 150} | limits))
    assert list(decode(session, result, sampler, drafter, stop_ids)) == result.token_ids
    return result, session


@pytest.mark.parametrize("temperature", [0, 0.6, 1.5])
@pytest.mark.parametrize(("seq_length", "cache_size"), [(16, 20), (16, 3), (2, 8)])
def test_speculation_changes_no_token_across_evictions(temperature, seq_length, cache_size):
    engine, sampling = SummingEngine(seq_length, cache_size), DecodingOptions(temperature, seed=1)
    (plain, _), (drafted, session) = run(engine, sampling), run(engine, sampling, Drafter())
    assert drafted.token_ids == plain.token_ids
    assert drafted.decode_calls < plain.decode_calls == 149
    assert session.manager.position == 3 + 149  # every accepted draft token is in the cache


def test_speculation_changes_no_token_of_a_real_network(fp32_pte):
    model = ane_llama.load(fp32_pte, engine="emulator")
    options = {"seed": 3, "temperature": 0.3, "max_seq_length": 200, "n_steps": 150}
    drafted, result = model.generate("the tin", **options), model.last
    assert "".join(model.stream("the tin", speculation=False, **options)) == drafted
    assert model.last.token_ids == result.token_ids
    assert len(result.token_ids) > model.signature.cache_size  # the limit is not the mask's width
    assert result.decode_calls < model.last.decode_calls


@pytest.mark.parametrize(("cache_size", "history"), [(20, 1024), (20, 1), (6, 1024)])
def test_a_rewound_cache_is_that_of_a_fresh_one(cache_size, history, monkeypatch):
    monkeypatch.setattr("ane_llama.runtime.state.kv.UNDO_TOKENS", history)
    engine, rng, ids, reused = SummingEngine(8, cache_size), random.Random(0), [], 0
    engine.signature = bare_signature(8, cache_size, 1, vocab_size=12, frequencies=(0.3,))
    session = Session(engine)
    for _ in range(150):
        ids = ids[: len(ids) - rng.choice([0, 0, 1, 3, 9, 30, 70])] + rng.choices(
            range(12), k=rng.randrange(1, 30)
        )
        fresh = Session(engine, n_sinks := rng.choice([2] * 9 + [0, 5]))
        reused += (kept := session.manager.reuse(ids, n_sinks))
        assert torch.equal(session.logits(ids[kept:]), fresh.logits(ids)[kept:])
        assert session.manager.slot_positions.tolist() == fresh.manager.slot_positions.tolist()
        assert all(map(torch.equal, session.manager.prepare([0]), fresh.manager.prepare([0])))
    assert reused > 500


def test_each_stop_reason():
    engine, greedy = SummingEngine(8, 16), DecodingOptions(0)
    ids = run(engine, greedy)[0].token_ids
    stopped = run(engine, greedy, Drafter(), stop_ids={ids[6]})[0]
    assert (stopped.stop_reason, stopped.token_ids) == ("stop_token", ids[: ids.index(ids[6])])
    for limits, reason, count in (
        ({"n_steps": 1}, "n_steps", 1),
        ({"n_steps": 99, "max_seq_length": 40}, "max_seq_length", 37),
    ):
        result = run(engine, greedy, Drafter(), **limits)[0]
        assert (result.stop_reason, result.token_ids) == (reason, ids[:count])


def test_temperature_applies_to_every_token():
    engine = SummingEngine(4, 8)
    engine.table[:] = torch.linspace(1, 0, 12)
    assert len(set(run(engine, DecodingOptions(1.0, seed=0))[0].token_ids[1:])) > 6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_never_sampled(value):
    engine = SummingEngine(4, 8)
    engine.table[..., 5] = value
    with pytest.raises(NumericalError, match="not finite"):
        run(engine, DecodingOptions(0))


@pytest.mark.parametrize(
    "options", [(0.7, 1.0, 0), (1.0, 0.8, 0), (2.0, 1.0, 3), (1.5, 0.7, 5), (1.5, 0.9, 0, 0.3, 1.6)]
)
def test_sampling_follows_the_distribution_that_transformers_would_draw_from(options):
    from transformers import (
        MinPLogitsWarper,
        RepetitionPenaltyLogitsProcessor,
        TemperatureLogitsWarper,
        TopKLogitsWarper,
        TopPLogitsWarper,
    )

    logits = 1.5 * torch.randn(20, generator=torch.Generator().manual_seed(0))
    expected = logits[None]
    min_p, penalty, seen = *(options[3:] or (0, 1.0)), list(range(0, 20, 2))
    expected = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([seen]), expected)
    for warp in (
        TemperatureLogitsWarper(options[0]),
        TopKLogitsWarper(options[2] or 20),
        TopPLogitsWarper(options[1]),
        MinPLogitsWarper(min_p),
    ):
        expected = warp(None, expected)
    decoding = DecodingOptions(*options[:3], min_p=min_p, repetition_penalty=penalty)
    numbers = random.Random(0)
    counts = Counter(Sampler(decoding, prompt=seen, numbers=numbers)(logits) for _ in range(4000))
    assert set(counts) <= set(expected[0].isfinite().nonzero()[:, 0].tolist())
    assert [counts[i] / 4000 for i in range(20)] == pytest.approx(
        expected[0].softmax(0).tolist(), abs=0.025
    )


def test_ties_and_spare_rows_of_the_head():
    logits = torch.tensor([1.0, 5.0, 5.0, 0.0, 99.0])
    samplers = [Sampler(DecodingOptions(1.0, top_k=1, seed=seed), 4) for seed in range(30)]
    assert {sampler(logits) for sampler in samplers} == {1}


@pytest.mark.parametrize("widths", [(1024, 1024, 300), (128, 2048), (100, 50), (5,)])
@pytest.mark.parametrize(
    ("dtype", "mean"),
    [(torch.float32, -5), (torch.float32, 0), *((torch.float16, mean) for mean in (-5, -2.7, 0))],
)
def test_the_quick_top_k_equals_torchs(widths, dtype, mean):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(5, sum(widths), generator=generator) + mean).to(dtype)
    values, ids = top_logits([part.contiguous() for part in logits.split(widths, 1)], 8)
    expected = logits.float().topk(min(8, sum(widths))).values
    assert torch.equal(values, expected) and torch.equal(logits.gather(1, ids).float(), expected)
    # fp16 ties may come in any order, but once each.
    assert all(len(set(row)) == len(row) for row in ids.tolist())


def test_a_table_that_is_cut_keeps_its_most_frequent_contexts():
    generator = torch.Generator().manual_seed(0)
    tokens = (500 ** torch.rand(8, 200, generator=generator)).long()
    predictions = (
        torch.randint(500, (8, 200, 8), generator=generator),
        torch.randn(8, 200, 8, generator=generator),
    )
    data = pack_ngram_table(tokens, *predictions, torch.randn(500, 4, generator=generator), 300)
    contexts = NgramTable.unpack(data).contexts.tolist()
    assert len(contexts) == 300 and len(data) < most_bytes(1600, 500, 300)
    assert {token + 1 for token, _ in Counter(tokens.flatten().tolist()).most_common(30)} < set(
        contexts
    )


def test_a_long_or_empty_prompt_is_refused_and_the_model_stays_usable(fp32_pte):
    model = ane_llama.load(fp32_pte)
    before = model.generate("the", n_steps=5, temperature=0)
    with pytest.raises(ane_llama.AneLlamaError, match=r"100 tokens.* 64"):
        model.generate("#" * 100)
    with pytest.raises(ane_llama.AneLlamaError, match="0 tokens"):
        model.generate("")
    assert model.generate("the", n_steps=5, temperature=0) == before


def test_a_stream_does_not_go_on_over_another_calls_cache(fp32_pte):
    model = ane_llama.load(fp32_pte)
    first = model.stream("the", seed=0)
    model.generate("other", n_steps=1)
    with pytest.raises(ane_llama.AneLlamaError, match="later call"):
        next(first)


def test_a_stream_owns_its_result_and_reset_forgets(fp32_pte):
    model = ane_llama.load(fp32_pte)
    first = model.stream("the tin", seed=0, n_steps=9)
    assert next(first) == first.result.text and first.result is model.last
    text = first.result.text + "".join(first)

    second = model.stream("the tin", seed=0, n_steps=3)
    assert second.result is model.last and second.result.reused_tokens > 0
    assert (first.result.text, len(first.result.token_ids)) == (text, 9)

    model.reset()
    assert model.last is None
    with pytest.raises(ane_llama.AneLlamaError, match="later call"):
        next(second)
    assert model.generate("the tin", seed=0, n_steps=9) == text
    assert model.last.reused_tokens == 0


def test_chat_from_a_pipe_with_reset(cli, fp32_pte, monkeypatch):
    def replies(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return cli("chat", "-m", fp32_pte, "--temperature", 0, "--n_steps", 8, *flags).out

    once = replies("hello\n")
    assert replies("hello\n\n/reset\nhello\n") == once * 2
    assert replies("hello\nhello\n") != once * 2
    assert replies("hello\n", "--system", "be kind") != once


def test_chat_explains_what_it_cannot_do(refused, fp32_pte, tmp_path):
    assert "can pin 42" in refused("chat", "-m", fp32_pte, "--system", "#" * 60)
    assert "no chat template" in refused(
        "chat", "-m", fp32_pte, "-t", save_tokenizer(tmp_path, chat_template=None)
    )
