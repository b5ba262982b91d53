"""The C++ library against Python's on the same engine, so fp16 and Core ML files are covered too."""

import json
import random

import pytest
import torch
from conftest import RELEASED, ROOT
from native.probe import NativeModel, Refusal
from references import bare_signature

import ane_llama

SAME = ("prompt_token_ids", "token_ids", "text", "stop_reason", "reused_tokens")


class CheapEngine:
    """Quick enough for long runs, with many ties among its logits. Each depends on the ids that its row sees."""

    name = "mock"

    def __init__(self, signature):
        self.signature, generator = signature, torch.Generator().manual_seed(0)
        self.dtype = torch.half if signature.dtype == "fp16" else torch.float
        self.table = (torch.randn(16, signature.vocab_size, generator=generator) * 16).round() / 4
        self.table[:, :4] = -99  # no stop token
        self.keys = torch.randn(signature.cache_shape(1), generator=generator)

    def __call__(self, inputs):
        self.inputs = [tensor.clone() for tensor in inputs]
        tokens, _, _, mask, _, values, *_ = inputs
        new = (
            (tokens % 2)
            .view(1, 1, -1, 1)
            .expand(self.signature.cache_shape(len(mask)))
            .to(self.dtype)
        )
        seen = (mask == 0).float() @ torch.cat([values, new], 2)[0, 0, :, 0].float()
        logits = self.table[tokens[0] % 8 * 2 + seen.long() % 2][None].to(self.dtype)
        kv = [(new + self.keys).to(self.dtype), new] * self.signature.config.n_layers
        return [*logits.split(self.signature.logit_parts, 2), *kv]


class VariedKeys(CheapEngine):
    def __call__(self, inputs):
        outputs, count = super().__call__(inputs), len(self.signature.logit_parts)
        tokens, cos, sin = inputs[:3]
        turns = torch.arange(len(outputs[-1][0])).view(1, -1, 1, 1) + tokens[..., None] * sin
        varied = [(turns + i * cos).sin().to(self.dtype) for i in range(len(outputs) - count)]
        return [
            *outputs[:count],
            varied[0],
            outputs[count + 1],
            *varied[2:],
        ]  # the logits depend on the first V


def pair(probe, path, engine=None):
    python = ane_llama.load(path, engine="emulator")
    if engine:
        python.session.engine = engine(python.signature)
    return python, NativeModel(
        probe, path, engine(python.signature) if engine else python.session.engine
    )


def assert_same(python, native, prompt, **options):
    (python.chat if isinstance(prompt, list) else python.generate)(prompt, **options)
    result = native.generate(prompt, **options)
    assert {key: getattr(result, key) for key in SAME} == {
        key: getattr(python.last, key) for key in SAME
    }, options
    assert result.streamed == result.text
    assert result.decode_calls == pytest.approx(
        python.last.decode_calls, rel=0.1, abs=2
    )  # ties may fall otherwise
    return result


@pytest.mark.parametrize(
    "trace", json.loads((ROOT / "docs/traces.json").read_text()), ids=lambda trace: trace["name"]
)
def test_the_published_traces_replay(probe, trace):
    signature = bare_signature(
        trace["seq_length"], trace["cache_size"], trace["trained_length"], 1000
    )
    signature = json.loads(signature.to_json()) | {"logit_parts": [1000]}
    expected = []
    for step in trace["steps"]:
        mask = [0 if seen == "1" else -30000 for seen in "".join(step["mask"])]
        expected += [
            [step["room"], step["sink_shift"]],
            step["padded_tokens"],
            step["positions"],
            mask,
            step["slots"],
        ]
    assert probe("trace", signature, trace) == expected


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pte")), ids=lambda path: path.name)
def test_files_of_released_formats_give_their_ids_and_move_their_sinks_alike(probe, path):
    expected, (_, native) = json.loads(path.with_suffix(".json").read_text()), pair(probe, path)
    result = native.generate(expected["prompt"], temperature=0, n_steps=len(expected["token_ids"]))
    assert result.token_ids == expected["token_ids"]

    python, native = pair(probe, path, CheapEngine)
    assert_same(python, native, "the tin " * 330, n_steps=1, max_seq_length=9999, seed=0)
    assert python.session.manager.sink_shift > 0
    torch.testing.assert_close(native.inputs, python.session.engine.inputs)


def test_the_released_core_ml_file_of_a_trained_model(probe, shared):
    expected = json.loads((shared / "released/expected.json").read_text())[
        name := "format1-coreml-c4w.pte"
    ]
    result = pair(probe, shared / "released" / name)[1].generate(
        expected["prompt"], temperature=0, n_steps=60
    )
    assert result.token_ids == expected["token_ids"]


@pytest.mark.parametrize("file", ["fp32_pte", "c4w_pte"])
def test_random_calls_give_pythons_results_and_reuse_as_much(probe, request, file):
    (python, native), rng, prompt = (
        pair(probe, request.getfixturevalue(file), CheapEngine),
        random.Random(0),
        "a",
    )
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
        prompt = (prompt[: -rng.choice([1, 9, 40])] or "a") + "".join(
            rng.choices("the tin é", k=rng.randrange(45))
        )
        options = {name: rng.choice(values) for name, values in choices.items()}
        result = assert_same(python, native, prompt, max_seq_length=9999, **options)
        reasons, reused = reasons | {result.stop_reason}, reused + result.reused_tokens
    assert reasons == {"n_steps", "stop_text"} and reused > 80 * 56  # more than the cache holds


def test_going_back_over_a_move_of_the_sinks(probe, fp32_pte):
    python, native = pair(probe, fp32_pte, CheapEngine)
    for length in (500, 530, 505, 990, 950):  # they move at 512 and 968
        assert_same(python, native, "#" * length, n_steps=1, max_seq_length=9999, seed=0)
        torch.testing.assert_close(native.inputs, python.session.engine.inputs)
    assert (
        native.generate("#" * 100, n_steps=1, max_seq_length=9999).reused_tokens == 0
    )  # too far back


@pytest.mark.parametrize("file", ["fp32_pte", "c4w_pte"])
def test_keydiff_fills_the_cache_as_pythons_does(probe, request, file):
    path, rng, prompt, reused = request.getfixturevalue(file), random.Random(0), "", 0
    python = ane_llama.load(path, engine="emulator", eviction="keydiff")
    python.session.engine, native = (
        VariedKeys(python.signature),
        NativeModel(probe, path, VariedKeys(python.signature)),
    )
    for turn in range(30):
        prompt = prompt[: -rng.choice([1, 3, 40])] + "".join(
            rng.choices("#$%&*+", k=rng.randrange(5, 70))
        )
        options = {"n_steps": 3, "max_seq_length": 9999, "seed": 0, "speculation": False}
        if turn % 7 == 1:
            native.generate(prompt, **options)  # with the ring in between
        python.generate(prompt, **options)
        result = native.generate(prompt, eviction=1, **options)
        assert result.token_ids == python.last.token_ids
        torch.testing.assert_close(native.inputs, python.session.engine.inputs)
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
