import json
import math
import random

import pytest
import torch
from conftest import ROOT
from references import bare_signature, visible

from ane_llama import AneLlamaError, InputManager

TRACES = json.loads((ROOT / "docs" / "traces.json").read_text())


def labelled(labels, rows):
    """K and V whose rows hold their labels, so that the cache shows where each row went."""
    padded = torch.tensor([*labels, *[-7.0] * (rows - len(labels))])
    kv = padded.view(1, 1, rows, 1).repeat(1, 1, 1, 2)
    return [kv, kv]


@pytest.mark.parametrize("seed", range(150))
def test_each_row_sees_what_a_plain_list_says(seed):
    rng = random.Random(seed)
    rows, slots = rng.randint(1, 9), rng.randint(1, 14)
    used = rng.randint(1, slots)
    n_sinks = rng.randrange(used)
    manager = InputManager(
        bare_signature(rows, slots, trained_length=1), n_sinks=n_sinks, cache_size=used
    )
    history = []
    for step in range(40):
        parents, paths = [-1], [[0]]
        for row in range(1, rng.randint(1, rows)):
            parent = row - 1 if step % 2 else rng.randrange(row)
            if len(paths[parent]) == manager.room:
                break
            parents.append(parent)
            paths.append([*paths[parent], row])
        labels = [100.0 * step + row + 1 for row in range(len(paths))]
        _, _, _, mask, k_cache, v_cache = manager.prepare([1] * len(paths), parents)
        assert set(mask.unique().tolist()) <= {0, -30000}
        for cache in (k_cache, v_cache):
            columns = torch.cat([cache, labelled(labels, rows)[0]], 2)[0, 0, :, 0]
            for row, path in enumerate(paths):
                text = history + [labels[i] for i in path]
                expected = [text[position] for position in visible(len(text) - 1, used, n_sinks)]
                assert sorted(columns[mask[row] == 0].tolist()) == expected
        kept = rng.choice(paths)
        manager.commit(labelled(labels, rows), kept)
        history += [labels[row] for row in kept]


def test_a_step_that_starts_exactly_at_the_cache_size_stays_causal():
    manager = InputManager(bare_signature(4, 8), n_sinks=0)
    for _ in range(4):
        mask = manager.prepare([1] * 4)[3]
        assert torch.equal(mask[:, 8:] == 0, torch.ones(4, 4).tril().bool())
        manager.commit(labelled([1.0] * 4, 4))


def test_a_cache_smaller_than_the_step_keeps_the_newest_tokens():
    manager = InputManager(bare_signature(8, 3), n_sinks=0)
    manager.prepare([1] * 8)
    manager.commit(labelled([float(i) for i in range(8)], 8))
    assert sorted(manager.prepare([1])[4][0, 0, :, 0].tolist()) == [5, 6, 7]


def test_sinks_stay_close_behind_the_window_far_past_position_2048():
    manager = InputManager(
        bare_signature(64, 16, trained_length=64, frequencies=(0.01,)), n_sinks=1
    )
    key = torch.tensor([1.0, 0.0]).expand(1, 1, 64, 2)
    while manager.position < 5000:
        _, cos, _, _, k_cache, _ = manager.prepare([1] * manager.room)
        assert cos[0, 0].item() == pytest.approx(math.cos(0.01 * manager.position), abs=1e-6)
        angle = 0.01 * manager.sink_shift
        if angle:
            rotated = [math.cos(angle), math.sin(angle)]
            assert k_cache[0, 0, 0].tolist() == pytest.approx(rotated, abs=1e-6)
        assert manager.position + manager.room - manager.sink_shift <= 64
        manager.commit([key, key])
    assert manager.sink_shift > 4900


def test_the_cache_is_lent_and_never_copied():
    manager = InputManager(bare_signature(2, 4))
    first = manager.prepare([1])
    manager.commit(labelled([5.0], 2))
    assert [t.data_ptr() for t in first[4:]] == [t.data_ptr() for t in manager.prepare([1])[4:]]


@pytest.mark.parametrize(("cache_size", "n_sinks"), [(1, 0), (3, 0), (8, 2), (16, 4), (960, 4)])
def test_default_sinks(cache_size, n_sinks):
    assert InputManager(bare_signature(4, cache_size)).n_sinks == n_sinks


@pytest.mark.parametrize(
    "misuse",
    [
        lambda m: m.prepare([]),
        lambda m: m.prepare([1] * 5),
        lambda m: m.prepare([50]),
        lambda m: m.prepare([1, 2], [-1, 1]),
        lambda m: m.commit(labelled([1.0], 4)),
        lambda m: (m.prepare([1, 2, 3], [-1, 0, 0]), m.commit(labelled([1.0], 4), [0, 1, 2])),
        lambda m: (m.prepare([1]), m.commit(labelled([1.0], 4)[:1])),
        lambda m: (m.prepare([1]), m.commit(labelled([1.0], 3))),
        lambda m: (m.prepare([1]), m.commit([kv.repeat(1, 1, 1, 2) for kv in labelled([1.0], 4)])),
        lambda m: (m.prepare([1]), m.commit([kv.numpy() for kv in labelled([1.0], 4)])),
        lambda m: m.prepare([1.5]),
        lambda m: m.reset(n_sinks=8),
        lambda m: m.reuse([1], 8),
        lambda m: m.sure_window(8),
        lambda m: m.restore(None),
        lambda m: m.restore(InputManager(bare_signature(4, 8), eviction="keydiff").snapshot()),
    ],
)
def test_misuse_is_refused_and_changes_nothing(misuse):
    manager = InputManager(bare_signature(4, 8))
    with pytest.raises(AneLlamaError):
        misuse(manager)
    assert manager.position == 0 and (manager.slot_positions == -1).all()


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["name"])
def test_the_published_traces_replay(trace):
    rows, n_sinks = trace["seq_length"], trace["n_sinks"]
    signature = bare_signature(rows, trace["cache_size"], trace["trained_length"], 1000, (0.01,))
    manager = InputManager(signature, n_sinks=n_sinks, eviction=trace["eviction"])
    for step in trace["steps"]:
        if "keep" in step:
            assert manager.reuse([*manager.ids[: step["keep"]], 0], n_sinks) == step["keep"]
        assert (manager.room, manager.sink_shift) == (step["room"], step["sink_shift"])
        tokens, _, sin, mask, *_ = manager.prepare(step["tokens"], step["parents"])
        assert tokens[0].tolist() == step["padded_tokens"]
        assert (sin[:, 1].asin() * 100).round().tolist() == step["positions"]
        assert ["".join("1" if x == 0 else "0" for x in row) for row in mask] == step["mask"]
        keys = torch.zeros(1, 1, rows, 2)
        for row, key in enumerate(step.get("keys", ())):
            keys[0, 0, row] = torch.tensor(key)
        manager.commit([keys, keys], step["commit"])
        assert manager.slot_positions.tolist() == step["slots"]
        assert manager.evicted_tokens == step["evicted"]
