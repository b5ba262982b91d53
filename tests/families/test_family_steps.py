"""The static network and the host's states, against transformers."""

import random

import pytest
import torch
from new_families import FAMILIES, evicting_logits, plain_logits
from references import eager_session, random_ids

from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.model.reference import reference_logits
from ane_llama.quantization.samples import fixed, sample

IDS = random_ids(75)  # past a chunk of the reference's delta rule


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_whole_in_steps_and_a_token_at_a_time(family, name):
    weights = read_weights(open_checkpoint(family(name).folder))
    expected = plain_logits(family(name).model, IDS)
    assert_close(reference_logits(weights, IDS), expected)
    for rows in (1, 12):
        assert_close(eager_session(weights, rows, 80).logits(IDS[:29]), expected[:29])

    # The sampler holds its matrices in 8 bits.
    sampled = sample(weights, [fixed(IDS)], 30, seed=0)
    assert (sampled.top_logits[0] - expected[:30].gather(1, sampled.top_ids[0])).std() < 0.08


@pytest.mark.parametrize("cache_size", [5, 16], ids=["within the window", "past it"])
@pytest.mark.parametrize("name", FAMILIES)
def test_eviction(family, name, cache_size):
    session = eager_session(open_checkpoint(family(name).folder), 8, cache_size, n_sinks=2)
    assert_close(
        session.logits(IDS[:45]), evicting_logits(family(name).model, IDS[:45], cache_size, 2)
    )
    assert session.manager.evicted_tokens == 45 - cache_size


@pytest.mark.parametrize("name", FAMILIES)
def test_each_row_of_a_tree_is_exact_and_any_path_can_be_kept(family, name):
    session, rng = eager_session(open_checkpoint(family(name).folder), 12, 64), random.Random(0)
    text = []
    for _ in range(5):
        count = rng.randint(5, 12)
        tokens = random_ids(count, seed=len(text))
        parents = [-1, *(rng.randrange(max(row - 3, 0), row) for row in range(1, count))]
        paths = [[0]]
        for row in range(1, count):
            paths.append([*paths[parents[row]], row])
        step = session.step(tokens, parents)
        for leaf in set(range(count)) - set(parents):
            expected = plain_logits(family(name).model, text + [tokens[row] for row in paths[leaf]])
            assert_close(step.logits()[paths[leaf]], expected[len(text) :])
        path = rng.choice(paths)
        session.manager.commit(step.new_kv, path)
        text += [tokens[row] for row in path]
