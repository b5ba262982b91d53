"""Cache groups, policies and kinds of state, through the InputManager and with no model."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
from cache_groups import (
    SLOW,
    WIDE,
    Layers,
    feed,
    named_inputs,
    scattered_rows,
    signature_of,
    state_rows,
    two_groups,
)
from references import visible

from ane_llama import AneLlamaError, InputManager
from ane_llama.config import Rope
from ane_llama.model.interface import CacheGroup, Method, State, TensorSpec
from ane_llama.model.rope import apply_rope
from ane_llama.runtime.state import KINDS, GroupState
from ane_llama.runtime.state.store import Store

EVICTIONS = ("sinks", "keydiff")


def fed(signature, ids, **options):
    manager = InputManager(signature, **options)
    feed(manager, signature, ids)
    return manager


def assert_alike(ours, theirs):
    assert (ours.ids, ours.n_sinks, ours.room) == (theirs.ids, theirs.n_sinks, theirs.room)
    torch.testing.assert_close(ours.prepare([0]), theirs.prepare([0]), atol=0, rtol=0)


def farthest_sight(group, n_sinks, eviction, length=150):
    """Each key is a unit vector under RoPE, so its angle tells from how far a row sees it."""
    signature = signature_of(7, g=Layers(group))
    manager = InputManager(signature, n_sinks=n_sinks, eviction=eviction)
    farthest = 0
    while manager.position < length:
        count = manager.room
        given = named_inputs(signature, manager.prepare([1] * count))
        new = apply_rope(torch.tensor([1.0, 0.0]), given["g.cos"], given["g.sin"])
        keys = torch.cat([given["g.k0"][0, 0], new])
        positions = (keys[:, 1].atan2(keys[:, 0]) / SLOW.frequencies[0]).round()
        distances = positions[group.slots :, None] - positions
        farthest = max(farthest, distances[given["g.mask"] == 0].max())
        manager.commit([new[None, None]] * 2)
    return farthest


@pytest.mark.parametrize("eviction", EVICTIONS)
@pytest.mark.parametrize(("trained", "window"), [(40, None), (None, 40), (999, 40), (40, 999)])
def test_no_key_is_seen_from_further_than_in_training(eviction, trained, window):
    for slots, n_sinks in itertools.product((6, 20, 38, 39), (0, 1, 5)):
        group = CacheGroup(slots, SLOW, window, trained)
        farthest = farthest_sight(group, n_sinks, eviction)
        assert farthest == 39 if n_sinks else farthest <= 39


def test_slots_beyond_a_window_stay_masked():
    assert farthest_sight(CacheGroup(32, SLOW, window=20, sinks=False), 4, "keydiff") == 19


def test_each_group_has_its_own_window_and_rope():
    signature = two_groups()
    manager = InputManager(signature, n_sinks=3)
    for position in range(45):
        given = named_inputs(signature, manager.prepare([1]))
        for name, slots, n_sinks, rope in (("local", 6, 0, SLOW), ("whole", 20, 3, WIDE)):
            held = given[f"{name}.v0"][0, 0, :, 0][given[f"{name}.mask"][0, :slots] == 0]
            assert sorted(held.tolist()) == visible(position, slots, n_sinks)[:-1]
            cos = math.cos(position * rope.frequencies[0])
            assert given[f"{name}.cos"][0, 0].item() == pytest.approx(cos, abs=1e-6)
        label = torch.tensor(position)
        manager.commit(state_rows(signature, lambda spec, label=label: label))
    # The local group lost only what its layers never see.
    assert (manager.evicted_tokens, manager.sure_window(5)) == (25, 15)


@pytest.mark.parametrize("eviction", EVICTIONS)
@pytest.mark.parametrize(("slots", "n_sinks"), [(1, 0), (9, 2), (24, 4), (70, 0)])
def test_the_counts_of_evicted_and_of_sure_tokens_are_true(eviction, slots, n_sinks):
    signature = signature_of(1, g=Layers(CacheGroup(slots, SLOW, trained_length=90), heads=3))
    manager = InputManager(signature, n_sinks=n_sinks, eviction=eviction)
    sure, generator = manager.sure_window(n_sinks), torch.Generator().manual_seed(0)
    for position in range(200):
        given = named_inputs(signature, manager.prepare([1]))
        for held in given["g.v0"][0, :, :, 0][:, given["g.mask"][0, :slots] == 0].tolist():
            assert len(held) == position - manager.evicted_tokens
            assert set(held) >= set(range(max(position - sure, 0), position))
        rows = {
            "g.k0.new": torch.randn(3, 1, 2, generator=generator),
            "g.v0.new": torch.tensor(position),
        }
        manager.commit(state_rows(signature, lambda spec, rows=rows: rows[spec.name]))
    assert sure >= (slots - n_sinks) // 4


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_going_back_equals_starting_afresh_across_moves_of_the_origin(eviction):
    signature, rng = two_groups("fp16"), random.Random(0)
    manager, ids = InputManager(signature, eviction=eviction), []
    for length in (10, 25, 19, 2, 60, 250, 300, 255, 530, 40, 270):
        shared = min(len(ids), length)
        ids = ids[:shared] + rng.choices(range(1, 999), k=length - shared)
        assert manager.reuse([*ids, 0], 4) == shared
        feed(manager, signature, ids[shared:])
        assert_alike(manager, fed(signature, ids, eviction=eviction))


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_snapshot_outlives_later_steps_and_can_still_go_back(eviction):
    signature, ids = two_groups("fp16"), list(range(1, 301))
    manager = fed(signature, ids, n_sinks=2, eviction=eviction)
    snapshot = manager.snapshot()
    for target in (manager, InputManager(signature, eviction=eviction), manager):
        feed(target, signature, [7] * 40)
        target.restore(snapshot)
        assert_alike(target, fed(signature, ids, n_sinks=2, eviction=eviction))
        assert target.reuse(ids[:101], 2) == 100
        assert_alike(target, fed(signature, ids[:100], n_sinks=2, eviction=eviction))


def test_keys_are_rounded_once_however_often_the_origin_moves():
    rope, slots = Rope((0.3, 1e-6)), 6000
    layers = Layers(CacheGroup(slots, rope), ({"rotated": True, "key_offset": (0, 64, 0, 0)},))
    signature = signature_of(256, "fp16", g=layers)
    manager = fed(signature, [1] * 256 * 23)
    first = scattered_rows(signature, torch.ones(256))
    names = [t.name for t in signature.interface.step.outputs if t.role == "state_rows"]
    offset = torch.tensor([0, 64, 0, 0])
    pairs = (first[names.index("g.k0.new")][0, 0, 0].double() + offset).view(2, 2)
    angles = -256 * 23 * torch.tensor(rope.frequencies, dtype=torch.float64)
    rotated = torch.complex(*pairs) * (1j * angles).exp()
    expected = torch.cat([rotated.real, rotated.imag]) - offset
    held = named_inputs(signature, manager.prepare([1]))["g.k0"][0, 0, 0]
    assert torch.equal(held, expected.half())


def test_an_interrupted_commit_is_never_used(monkeypatch):
    signature, ids = two_groups(), list(range(1, 31))
    manager, write = fed(signature, ids), Store.write

    def interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "write", interrupt)
        feed(manager, signature, [5, 6])
    for use in (lambda: manager.prepare([1]), manager.snapshot):
        with pytest.raises(AneLlamaError, match="interrupted"):
            use()
    assert manager.reuse([*ids, 0], 4) == 0
    feed(manager, signature, ids)
    assert_alike(manager, fed(signature, ids))


class LastRow(GroupState):
    """The last committed row, and a matrix that picks each row's parent: column 0 is that state."""

    roles = frozenset({"state", "taps"})

    def reset(self):
        self.row = torch.zeros(1)

    def inputs(self, step):
        taps = torch.eye(len(step.parents) + 1)[torch.tensor(step.parents) + 1]
        return {"last": self.row, "taps": taps}

    def commit(self, outputs, path):
        self.row = outputs["rows"][path[-1]].clone()

    def snapshot(self):
        return {"row": self.row.numpy()}

    def restore(self, snapshot):
        self.row = torch.tensor(snapshot["row"])


def with_last_row(kind="last_row", role="taps", output_role="state_rows"):
    signature = signature_of(4, g=Layers(CacheGroup(8, SLOW)))
    interface = signature.interface
    inputs = (
        TensorSpec("last", (1,), "fp32", "state", "toy"),
        TensorSpec("taps", (4, 5), "fp32", role, "toy"),
    )
    rows = TensorSpec("rows", (4, 1), "fp32", output_role, "toy")
    body = Method(interface.step.inputs + inputs, (*interface.step.outputs, rows))
    interface = replace(
        interface,
        methods=interface.methods | {"body": body},
        groups=interface.groups | {"toy": CacheGroup(1)},
        states=(*interface.states, State(kind, "toy", ("last",), ("rows",))),
    )
    return replace(signature, interface=interface)


def test_a_kind_from_outside_follows_the_tree_and_need_not_go_back(monkeypatch):
    monkeypatch.setitem(KINDS, "last_row", LastRow)
    signature = with_last_row()
    manager = InputManager(signature)
    taps = named_inputs(signature, manager.prepare([5, 6, 7], [-1, 0, 0]))["taps"]
    assert taps.argmax(1).tolist() == [0, 1, 1, 0]
    manager.commit(state_rows(signature, lambda spec: torch.arange(4).view(4, 1)), [0, 2])
    snapshot = manager.snapshot()
    assert manager.reuse([5, 7, 9], 2) == 2  # which only goes on
    assert manager.reuse([5, 8, 9], 2) == 0
    assert named_inputs(signature, manager.prepare([1]))["last"] == 0
    manager.restore(snapshot)
    assert named_inputs(signature, manager.prepare([1]))["last"] == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "mamba"}, "kind 'mamba'"),
        ({"role": "mask"}, "'taps' has the role 'mask' in the group 'toy'"),
        ({"output_role": "decay"}, "'rows' has the role 'decay'"),
        ({"kind": "kv", "role": "mask"}, "group 'toy' do not fit"),
    ],
)
def test_what_this_release_does_not_know_is_refused_by_name(monkeypatch, change, words):
    monkeypatch.setitem(KINDS, "last_row", LastRow)
    with pytest.raises(AneLlamaError, match=words):
        InputManager(with_last_row(**change))
