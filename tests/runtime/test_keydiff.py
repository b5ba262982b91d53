"""KeyDiff eviction against the same rule on transformers' cache, a token at a time."""

import random
from dataclasses import replace

import pytest
import torch
from references import eager_session, hf_step, random_ids

import ane_llama
from ane_llama.checkpoints import open_checkpoint, read_weights


def session(tiny, rows, cache_size, n_sinks, trained_length=512):
    weights = read_weights(open_checkpoint(tiny.folder))
    weights = replace(weights, config=replace(weights.config, trained_length=trained_length))
    return eager_session(weights, rows, cache_size, n_sinks, "keydiff")


@torch.no_grad()
def plain_logits(model, ids, size, n_sinks, batch, reach):
    def stacked(heads):
        return [
            torch.stack([torch.stack([held[i] for held in head]) for head in heads])[None]
            for i in (1, 2)
        ]

    config, logits = model.config, []
    past = [
        [[] for _ in range(config.num_key_value_heads)] for _ in range(config.num_hidden_layers)
    ]
    for position, token in enumerate(ids):
        row, layers = hf_step(model, [token], position, map(stacked, past) if position else [])
        logits.append(row)
        shift = max(position + 1 + batch - reach, 0)
        for index, heads in enumerate(past):
            for h, head in enumerate(heads):
                head.append((position, *(kv[0, h, -1] for kv in layers[index])))
                if len(head) < size:
                    continue
                sinks = hf_step(model, ids[: max(n_sinks, 1)], shift, [])[1][index]
                rest = head[n_sinks:]
                mean = sum(key / key.norm() for _, key, _ in rest)
                older = rest[: len(rest) - len(rest) // 4]
                older.sort(
                    key=lambda held: (
                        held[0] < shift + n_sinks,
                        torch.cosine_similarity(held[1], mean, 0),
                    )
                )
                dropped = {held[0] for held in older[-batch:]}
                head[:n_sinks] = [(i, *(kv[0, h, i] for kv in sinks)) for i in range(n_sinks)]
                head[n_sinks:] = [held for held in rest if held[0] not in dropped]
    return torch.cat(logits)


@pytest.mark.parametrize(
    ("rows", "size", "n_sinks", "batch", "reach"),
    [(8, 20, 4, 8, 512), (32, 20, 2, 9, 40), (5, 70, 0, 32, 70), (4, 2, 1, 1, 30)],
)
def test_logits_are_those_of_the_plain_rule(tiny, rows, size, n_sinks, batch, reach):
    ids = random_ids(size + 5 * batch + 3)
    expected = plain_logits(tiny.model, ids, size, n_sinks, batch, reach)
    torch.testing.assert_close(
        session(tiny, rows, size, n_sinks, reach).logits(ids), expected, atol=2e-4, rtol=1e-4
    )


def test_going_back_equals_starting_afresh(tiny):
    reusing, rng, ids, reused = session(tiny, 8, 20, 4, 40), random.Random(0), [], 0
    for seed in range(20):
        shared = max(len(ids) - rng.choice([0, 2, 7, 12, 30]), 0)
        ids = ids[:shared] + random_ids(rng.randrange(1, 32), seed)
        n_sinks = rng.choice([4] * 7 + [6])
        kept = reusing.manager.reuse(ids, n_sinks)
        reused += kept > 20
        expected = session(tiny, 8, 20, n_sinks, 40).logits(ids)[kept:]
        torch.testing.assert_close(reusing.logits(ids[kept:]), expected)
    assert reused > 8


def test_the_flag_reaches_the_cache_and_speculation_keeps_the_text(cli, fp32_pte):
    flags = ["run", "-m", fp32_pte, "--seed=3", "--n_steps=150", "--max_seq_length=999", "--json"]
    plain, speculated, sinks = (
        cli(*flags, *more.split()).json
        for more in ("--eviction keydiff --no_speculation", "--eviction keydiff", "")
    )
    assert plain["token_ids"] == speculated["token_ids"] != sinks["token_ids"]
    model = ane_llama.load(fp32_pte, eviction="keydiff")
    text = model.generate("Once upon a time,", seed=3, n_steps=150, max_seq_length=999)
    assert text == plain["text"]
    with pytest.raises(ane_llama.AneLlamaError, match="one of sinks, keydiff"):
        ane_llama.load(fp32_pte, eviction="h2o")


def test_sweep_compares_the_policies(cli, tiny, text, tmp_path):
    flags = ["sweep", "-c", tiny.folder, "--text", text, "--tokens", 200, "--cache_size", 64]
    files = ["--plot", tmp_path / "p.svg", "--csv", tmp_path / "c"]
    sinks, keydiff = cli(*flags, "--eviction", "sinks", "keydiff", *files, "--json").json["rows"]
    (default,) = cli(*flags, "--json").json["rows"]
    assert default["perplexity"] == sinks["perplexity"] != keydiff["perplexity"]
    assert all("keydiff" in (tmp_path / name).read_text() for name in ("p.svg", "c"))
    assert "--eviction keydiff. To export" in cli(*flags, "--eviction", "keydiff").out
