"""The C++ InputManager against the published traces and against Python's, with no model."""

import json
import random

import pytest
import torch
from cache_groups import named_inputs, scattered_rows, two_groups
from conftest import ROOT
from native.probe import Loan, Refusal
from references import bare_signature

from ane_llama.runtime.session import Session

TRACES = json.loads((ROOT / "docs/traces.json").read_text())


class RecordingEngine:
    name = "mock"

    def __init__(self, signature):
        self.signature, self.inputs = signature, []

    def run(self, method, inputs):
        self.inputs.append([tensor.clone() for tensor in inputs])
        rows = iter(scattered_rows(self.signature, named_inputs(self.signature, inputs)["tokens"]))
        return [
            next(rows) if spec.role == "state_rows" else torch.zeros(spec.shape)
            for spec in self.signature.interface.step.outputs
        ]


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["name"])
def test_the_published_traces_replay(probe, trace):
    sizes = (trace["seq_length"], trace["cache_size"], trace["trained_length"])
    signature = bare_signature(*sizes, vocab_size=1000, frequencies=(0.01,))
    expected = []
    for step in trace["steps"]:
        expected += [
            [step["room"], step["sink_shift"]],
            step["padded_tokens"],
            step["positions"],
            [0 if seen == "1" else -30000 for seen in "".join(step["mask"])],
            step["slots"],
            [step["evicted"]],
        ]
    assert probe("trace", signature.to_json().encode(), trace) == expected


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_two_groups_fill_as_pythons_do_through_snapshots_and_moves_of_the_origin(
    probe, dtype, eviction
):
    signature, rng = two_groups(dtype), random.Random(0)
    session = Session(RecordingEngine(signature), eviction=eviction)
    manager, ids, prompts, expected = session.manager, [], [], []
    for length, n_sinks in [(10, 2), (25, 4), (19, 4), (250, 4), (300, 4), (255, 4), (270, 4)]:
        ids = ids[:length] + rng.choices(range(1, 999), k=length - len(ids))
        prompts.append({"ids": ids, "n_sinks": n_sinks, "eviction": eviction})
        reused = manager.reuse(ids, n_sinks)
        list(session.feed(ids[reused:]))
        expected.append([reused, manager.evicted_tokens, manager.sure_window(n_sinks)])
    assert [reused for reused, _, _ in expected] == [0, 10, 18, 19, 250, 254, 255]

    loan = Loan(probe, RecordingEngine(signature))
    assert probe("feed", signature.to_json().encode(), prompts) == expected
    torch.testing.assert_close(loan.engine.inputs, session.engine.inputs)


def changed(change):
    stored = json.loads(two_groups().to_json())
    tensors = {t["name"]: t for side in stored["methods"]["body"].values() for t in side}
    change(stored, tensors)
    return stored


def test_unknown_keys_are_ignored(probe):
    def add_keys(stored, tensors):
        del stored["config"]
        add_to_every_object(stored)

    def add_to_every_object(value):
        if isinstance(value, dict):
            add_to_every_object(list(value.values()))
            value["later"] = [1]
        elif isinstance(value, list):
            for item in value:
                add_to_every_object(item)

    assert probe("feed", changed(add_keys), []) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s, t: s["states"][0].update(kind="mamba"), "kind 'mamba'.*Upgrade"),
        (lambda s, t: s["states"][1].update(kind="mamba"), "'whole' has a mix of kinds"),
        (lambda s, t: t["local.cos"].update(role="taps"), "'local.cos' has the role 'taps'"),
        (lambda s, t: t["local.cos"].update(role="hidden"), "role 'hidden' in the group 'local'"),
        (lambda s, t: t["local.cos"].update(group=None), "role 'cos'"),
        (lambda s, t: t["whole.k1"].update(shape=[1, 2, 21, 4]), "do not fit together"),
        (lambda s, t: s["states"][1].update(key_offset=[1]), "do not fit together"),
    ],
)
def test_what_is_unknown_or_does_not_fit_is_refused(probe, change, words):
    with pytest.raises(Refusal, match=words):
        probe("feed", changed(change), [])
