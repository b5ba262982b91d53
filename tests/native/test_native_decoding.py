"""The C++ library against Python's on one engine, so fp16 and Core ML files are covered too."""

import json
import random

import pytest
import torch
from conftest import RELEASED
from native.pairs import CheapEngine, assert_same, pair
from native.probe import EVICTIONS, NativeModel, Refusal, rewritten, upgraded

from ane_llama.pte.container import read_contents


class VariedKeys(CheapEngine):
    def new_keys(self, inputs, layer):
        tokens, cos, sin = inputs[:3]
        heads = torch.arange(self.keys.shape[1]).view(1, -1, 1, 1)
        return (heads + tokens[..., None] * sin + layer * cos).sin()


@pytest.mark.parametrize("old", sorted(RELEASED.glob("*.pte")), ids=lambda path: path.name)
def test_a_released_file_is_refused_with_the_way_out(probe, old):
    with pytest.raises(Refusal, match=r"3: .*`ane-llama upgrade -m OLD -n NEW`"):
        NativeModel(probe, old)


@pytest.mark.parametrize("old", sorted(RELEASED.glob("*.pte")), ids=lambda path: path.name)
def test_upgraded_files_give_their_ids_and_move_their_sinks_alike(probe, old, tmp_path):
    expected, path = json.loads(old.with_suffix(".json").read_text()), upgraded(old, tmp_path)
    _, native = pair(probe, path)
    result = native.generate(expected["prompt"], temperature=0, n_steps=len(expected["token_ids"]))
    assert result.token_ids == expected["token_ids"]

    python, native = pair(probe, path, CheapEngine)
    assert_same(python, native, "the tin " * 330, n_steps=1, max_seq_length=9999, seed=0)
    assert python.session.manager.sink_shift > 0
    torch.testing.assert_close(native.engine.inputs, python.session.engine.inputs)


def test_the_upgraded_core_ml_file_of_a_trained_model(probe, shared, tmp_path):
    old = shared / "released/format1-coreml-c4w.pte"
    expected = json.loads((shared / "released/expected.json").read_text())[old.name]
    _, native = pair(probe, upgraded(old, tmp_path))
    result = native.generate(expected["prompt"], temperature=0, n_steps=60)
    assert result.token_ids == expected["token_ids"]


@pytest.mark.parametrize("has_head", [True, False])
def test_the_penalty_sees_the_logit_offset(probe, fp32_pte, tmp_path, has_head):
    text = read_contents(fp32_pte).signature.to_json()
    stored = json.loads(text)
    methods = stored["methods"]
    offset = {"name": "offset", "shape": [1, 8, 1], "dtype": "fp32", "role": "logit_offset"}
    methods["head"]["outputs"].insert(0, offset)
    if not has_head:
        methods["body"]["outputs"] += methods.pop("head")["outputs"]
    changed = json.dumps(stored, separators=(",", ":"))
    path = rewritten(fp32_pte, text.encode(), changed.encode(), tmp_path)
    options = {"temperature": 0, "repetition_penalty": 1.3, "n_steps": 40}
    result = assert_same(*pair(probe, path, CheapEngine), "the tin", **options)
    _, without_offset = pair(probe, fp32_pte, CheapEngine)
    assert result.token_ids != without_offset.generate("the tin", **options).token_ids


def test_only_the_last_chunk_of_a_prompt_runs_the_head(probe, fp32_pte):
    python, native = pair(probe, fp32_pte, CheapEngine)
    assert_same(python, native, "#" * 20, n_steps=1, seed=0)
    assert native.engine.calls == python.session.engine.calls == ["body", "body", "body", "head"]


@pytest.mark.parametrize("file", ["fp32_pte", "c4w_pte"])
def test_random_calls_give_pythons_results_and_reuse_as_much(probe, request, file):
    python, native = pair(probe, request.getfixturevalue(file), CheapEngine)
    rng, prompt = random.Random(0), "a"
    choices = {
        "temperature": [0, 0.6, 1, 3],
        "top_p": [0.3, 0.9, 1],
        "top_k": [0, 0, 1, 7, 9999],
        "min_p": [0, 0, 0.1],
        "repetition_penalty": [1, 1, 1.3],
        "seed": [0, 5, 2**32, 2**64 - 1],
        "speculation": [True, True, False],
        "n_steps": [1, 20, 60],
        "stop": [(), (), ("e", "t a")],
    }
    reasons, reused = set(), 0
    for _ in range(80):
        kept = prompt[: -rng.choice([1, 9, 40])] or "a"
        prompt = kept + "".join(rng.choices("the tin é", k=rng.randrange(45)))
        options = {name: rng.choice(values) for name, values in choices.items()}
        result = assert_same(python, native, prompt, max_seq_length=9999, **options)
        reasons, reused = reasons | {result.stop_reason}, reused + result.reused_tokens
    assert reasons == {"n_steps", "stop_text"} and reused > 80 * 56  # more than the cache holds


def test_going_back_over_a_move_of_the_sinks(probe, fp32_pte):
    python, native = pair(probe, fp32_pte, CheapEngine)
    for length in (500, 530, 505, 990, 950):  # they move at 512 and 968
        assert_same(python, native, "#" * length, n_steps=1, max_seq_length=9999, seed=0)
        torch.testing.assert_close(native.engine.inputs, python.session.engine.inputs)
    too_far_back = native.generate("#" * 100, n_steps=1, max_seq_length=9999)
    assert too_far_back.reused_tokens == 0


@pytest.mark.parametrize("file", ["fp32_pte", "c4w_pte"])
def test_keydiff_fills_the_cache_as_pythons_does(probe, request, file):
    python, native = pair(probe, request.getfixturevalue(file), VariedKeys, eviction="keydiff")
    rng, prompt, reused = random.Random(0), "", 0
    for turn in range(30):
        kept = prompt[: -rng.choice([1, 3, 40])]
        prompt = kept + "".join(rng.choices("#$%&*+", k=rng.randrange(5, 70)))
        options = {"n_steps": 3, "max_seq_length": 9999, "seed": 0, "speculation": False}
        if turn % 7 == 1:
            native.generate(prompt, **options)  # with the ring in between
        python.generate(prompt, **options)
        result = native.generate(prompt, eviction=EVICTIONS["keydiff"], **options)
        assert result.token_ids == python.last.token_ids
        torch.testing.assert_close(native.engine.inputs, python.session.engine.inputs)
        reused += result.reused_tokens > 56
    assert reused > 5 and python.session.manager.sink_shift > 0


def test_a_conversation(probe, fp32_pte):
    (python, native), messages = pair(probe, fp32_pte), [{"role": "system", "content": "Be kind"}]
    for turn in range(4):
        messages.append({"role": "user", "content": "the <|im_end|> tin"})
        result = assert_same(python, native, messages, seed=turn, n_steps=12)
        messages.append({"role": "assistant", "content": result.text.replace("\0", "")})
    assert result.reused_tokens > 56


def test_cancelling_and_refusals_leave_the_model_usable(probe, fp32_pte):
    native = pair(probe, fp32_pte, CheapEngine)[1]
    whole = native.generate("the tin", seed=1)
    cut = native.generate("the tin", lambda text: not text, seed=1)
    assert (cut.stop_reason, whole.stop_reason) == ("cancelled", "max_seq_length")
    assert 0 < len(cut.token_ids) < 20 and cut.token_ids == whole.token_ids[: len(cut.token_ids)]
    assert native.generate("other words " * 4, lambda _: False).token_ids == []

    user = {"role": "user", "content": "a"}
    for prompt, options, words in [
        ("a", {"top_p": 0}, "1: top_p"),
        ("a", {"temperature": float("nan")}, "1: temperature"),
        ("a", {"temperature": -1}, "1: temperature"),
        ("a", {"top_k": -1}, "1: top_k"),
        ("a", {"n_sinks": 56}, "1: n_sinks"),
        ("a", {"stop": [""]}, "1: stop"),
        ("", {}, "1: the prompt has 0"),
        ("a\udcff", {}, "1: .*UTF-8"),
        ("#" * 64, {}, "4: .*64 tokens"),
        ([], {}, "1: .*roles"),
        ([user, user], {}, "1: .*roles"),
        ([{"role": "system", "content": "#" * 60}, user], {}, "4: .*can pin 42"),
    ]:
        with pytest.raises(Refusal, match=words):
            native.generate(prompt, **options)
    statuses = []
    nested = probe.library.ane_llama_generate
    native.generate(
        "a", lambda _: statuses.append(nested(native.handle, b"a", None, None, None)), n_steps=1
    )
    assert statuses == [1] and native.generate("the tin", seed=1).token_ids == whole.token_ids

    native.engine.table[:, 9] = torch.nan
    with pytest.raises(Refusal, match=r"6: .*not finite"):
        native.generate("a")
