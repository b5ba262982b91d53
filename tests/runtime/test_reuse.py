"""Going back to a shared prefix: by whole steps, and with a state that cannot rewind."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from cache_groups import named_inputs, scattered_rows, two_groups

from ane_llama import InputManager
from ane_llama.model.interface import CacheGroup, Method, State, TensorSpec
from ane_llama.runtime.state import KINDS, GroupState
from ane_llama.runtime.waypoints import MOST_WAYPOINTS

SYSTEM = list(range(100, 112))


class Digest(GroupState):
    """A hash of the tokens and of where each step began, which stands for its rounding."""

    roles = frozenset({"state"})

    def reset(self):
        self.values = np.zeros(2, np.float32)

    def inputs(self, step):
        self.step = step
        return {"digest": torch.from_numpy(self.values)}

    def commit(self, outputs, path):
        text, rounding = map(int, self.values)
        for row in path:
            text = (31 * text + int(self.step.tokens[row])) % 999983
            rounding = (31 * rounding + self.step.start) % 999983
        self.values = np.array([text, rounding], np.float32)

    def snapshot(self):
        return {"values": self.values}

    def restore(self, snapshot):
        self.values = snapshot["values"].copy()


def with_digest():
    signature = two_groups()
    interface = signature.interface
    digest = TensorSpec("digest", (2,), "fp32", "state", "toy")
    body = Method((*interface.step.inputs, digest), interface.step.outputs)
    interface = replace(
        interface,
        methods=interface.methods | {"body": body},
        groups=interface.groups | {"toy": CacheGroup(1)},
        states=(*interface.states, State("digest", "toy", ("digest",), ())),
    )
    return replace(signature, interface=interface)


@pytest.fixture
def signature(monkeypatch):
    monkeypatch.setitem(KINDS, "digest", Digest)
    return with_digest()


def ask(manager, signature, prompt, n_sinks, reply=(), **options):
    """Feed a prompt, and then a reply a token at a time. Returns where each prompt step began."""
    manager.reuse(prompt, n_sinks, **options)
    starts = []
    while manager.position < len(prompt):
        starts.append(manager.position)
        step(manager, signature, prompt[manager.position :][: manager.prompt_step(len(prompt))])
    for token in reply:
        step(manager, signature, [token])
    return starts


def step(manager, signature, tokens):
    given = named_inputs(signature, manager.prepare(tokens))
    manager.commit(scattered_rows(signature, given["tokens"]))


@pytest.mark.parametrize("whole_steps", [False, True])
def test_a_retry_a_new_question_and_a_rewritten_turn_reuse(signature, whole_steps):
    manager = InputManager(signature)

    def first_fed(prompt):
        return ask(manager, signature, prompt, len(SYSTEM), [7] * 9, whole_steps=whole_steps)[0]

    question = SYSTEM + list(range(1, 27))
    assert first_fed(question) == 0
    assert first_fed(question) == 27  # the step that has the eighth token from the end
    assert first_fed(question[:-4] + [8] * 30) == 27
    for turn in range(2 * MOST_WAYPOINTS):
        first_fed([*manager.ids, *[turn] * 11])
    assert len(manager.snapshot().waypoints) == MOST_WAYPOINTS
    assert first_fed([*SYSTEM, 50, 51]) == len(SYSTEM)


def test_a_shared_start_is_learnt_where_nothing_is_pinned(signature):
    manager = InputManager(signature)
    prompts = [[1] * 32 + [ending] * 20 for ending in (2, 3, 4)]
    assert [ask(manager, signature, prompt, 2)[0] for prompt in prompts] == [0, 0, 30]

    manager.reset()
    manager.expect_other_questions()
    assert [ask(manager, signature, prompt, 2)[0] for prompt in prompts] == [0, 30, 30]
    ask(manager, signature, [5] * 32, 2)
    manager.expect_other_questions()  # as after loading a saved prompt
    prompts = [[5] * 32 + [ending] * 20 for ending in (2, 3)]
    assert [ask(manager, signature, prompt, 2)[0] for prompt in prompts] == [32, 32]


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
@pytest.mark.parametrize("whole_steps", [False, True])
@pytest.mark.parametrize("can_rewind", [False, True])
def test_any_reuse_equals_starting_afresh(signature, eviction, whole_steps, can_rewind):
    signature = two_groups() if can_rewind else signature
    manager, rng = InputManager(signature, eviction=eviction), random.Random(1)
    reused, n_sinks, earlier = 0, 12, manager.snapshot()
    held_starts = []  # of the last prompt's steps
    for _ in range(30):
        kept = manager.ids[: max(manager.position - rng.choice([0, 0, 3, 9, 14, 40]), 0)]
        prompt = kept + rng.choices(range(1, 999), k=rng.randrange(1, 16))
        n_sinks = rng.choice([n_sinks] * 8 + [0, 3, 5, 7, 12])
        starts = ask(manager, signature, prompt, n_sinks, whole_steps=whole_steps)
        fresh = InputManager(signature, eviction=eviction)
        fresh_starts = ask(fresh, signature, prompt, n_sinks)
        ours, theirs = (named_inputs(signature, each.prepare([0])) for each in (manager, fresh))
        if whole_steps:
            assert [at for at in held_starts if at < starts[0]] + starts == fresh_starts
        elif not can_rewind:
            ours["digest"], theirs["digest"] = ours["digest"][0], theirs["digest"][0]
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)

        reused += starts[0]
        held_starts = fresh_starts
        for token in rng.choices(range(1, 999), k=rng.randrange(4)):
            step(manager, signature, [token])
        # Through a snapshot, which must carry all that a later reuse needs.
        latest = manager.snapshot()
        manager.restore(earlier)
        manager.restore(earlier := latest)
    assert reused > 150
