"""The model's own settings, stop texts and the room in a chat, against Python's."""

import ctypes
import json
import random

import pytest
from native.pairs import CheapEngine, assert_same, pair
from native.probe import EVICTIONS, NativeModel, Refusal, rewritten
from tiny_models import VOCAB_SIZE

from ane_llama.config import BANNED
from ane_llama.errors import TooLong
from ane_llama.pte.container import read_contents
from ane_llama.runtime.reply import Reply
from ane_llama.tokenizers import load_tokenizer

PROMPT = "the tin"
SAMPLING = {
    "temperature": [0, 1, 3],
    "top_p": [0.3, 1],
    "top_k": [0, 2, 7],
    "min_p": [0, 0.1],
    "repetition_penalty": [0.5, 1, 1.3],
}
IM_START = 1
TOO_LONG = 4


@pytest.fixture
def file_with(fp32_pte, tmp_path):
    """The signature makes room for the settings by dropping what no runner reads."""
    text = read_contents(fp32_pte).signature.to_json()

    def make(**generation):
        stored = json.loads(text) | {"generation": generation, "config": {}, "fingerprint": []}
        changed = json.dumps(stored, separators=(",", ":"))
        return rewritten(fp32_pte, text.encode(), changed.encode(), tmp_path)

    return make


def some_sampling(rng):
    return {name: rng.choice(values) for name, values in SAMPLING.items() if rng.random() < 0.5}


def rules_that_bear_on(text, first_new, rng):
    """Bans and biases for tokens that the model would write, and for some that it lacks."""
    biases = [[[VOCAB_SIZE], 9.0], [[text[0]] * 12, 9.0], [[IM_START], rng.choice([0, 108])]]
    for end in (first_new + 1, *rng.sample(range(first_new + 1, len(text)), 3)):
        ids = text[max(end - rng.randint(1, 4), 0) : end]
        biases.append([ids, rng.choice([BANNED, -3.1, 2.7])])
    return {
        "sequence_biases": rng.sample(biases, 5),
        "suppress_ids": [*rng.sample(text, 2), VOCAB_SIZE + 5],
        "begin_suppress_ids": [text[first_new], VOCAB_SIZE],
        "stop_texts": rng.choice([[], ["e"], ["<|im_start|>"]]),
    }


def test_random_settings_of_the_model_and_the_caller(probe, file_with):
    rng, reasons = random.Random(0), set()
    plain = pair(probe, file_with(), CheapEngine)[1].generate(PROMPT, temperature=0, n_steps=12)
    text, first_new = plain.prompt_token_ids + plain.token_ids, len(plain.prompt_token_ids)
    for _ in range(15):
        path = file_with(**some_sampling(rng), **rules_that_bear_on(text, first_new, rng))
        python, native = pair(probe, path, CheapEngine)
        for seed in range(4):
            options = some_sampling(rng) | {"stop": rng.choice([(), ("t",)]), "seed": seed}
            reasons.add(assert_same(python, native, PROMPT, n_steps=30, **options).stop_reason)
    assert reasons == {"n_steps", "stop_text"}


def test_the_header_tells_the_models_values_and_ours(probe, file_with):
    _, native = pair(probe, file_with(temperature=1.5, top_k=3), CheapEngine)
    params = probe.library.ane_llama_model_params(native.handle)
    assert [getattr(params, name) for name in SAMPLING] == [1.5, 0.9, 3, 0, 1]
    assert (params.n_sinks, probe.library.ane_llama_cache_size(native.handle)) == (4, 56)


def test_the_released_structs_keep_their_sizes(probe):
    """A program that was built against the released header holds them on its stack."""
    ((params, result),) = probe("struct_sizes")
    assert (params, result) == (88, 88)
    assert ctypes.sizeof(probe.library.ane_llama_default_params()) == params


@pytest.mark.parametrize(
    "generation",
    [{"min_p": 2}, {"suppress_ids": [-1]}, {"sequence_biases": [[[], 1.0]]}, {"top_k": 0.5}],
)
def test_a_stored_setting_out_of_range_is_damage(probe, file_with, generation):
    with pytest.raises(Refusal, match=r"2: .*is damaged"):
        NativeModel(probe, file_with(**generation))


def test_stop_texts_cut_and_hold_back_the_same_text(probe, tiny):
    tokenizer, rng, stopped = load_tokenizer(tiny.folder), random.Random(0), 0
    probe.use(tokenizer)
    words = ["a", "b", "é", "\n", "<", "<|im_start|>", "<|begin|>", "|>"]
    for _ in range(400):
        stops = ["".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(2)]
        ids = []
        for word in rng.choices(words, k=16):
            ids += tokenizer.encode(word, special=rng.random() < 0.8)
        ids.insert(rng.randrange(len(ids)), IM_START)  # perhaps inside a character
        reply, fragments = Reply(tokenizer, stops=stops), []
        for token in ids:
            if reply.push(token):
                stopped += 1
                break
            fragments.append(reply.take().text)
        fragments.append(reply.finish()[0].text)
        assert probe.fragments(ids, stops=stops) == fragments, (ids, stops)
    assert 150 < stopped < 350


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
def test_chats_get_pythons_room_or_its_refusal(probe, fp32_pte, eviction):
    python, native = pair(probe, fp32_pte, CheapEngine, eviction=eviction)
    rng, refusals, evictions = random.Random(0), set(), set()
    for _ in range(60):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(2) + ["user"]
        messages = [{"role": role, "content": "#" * rng.choice([0, 3, 20, 45])} for role in roles]
        options = {"seed": 0, "speculation": False, **rng.choice([{}, {}, {"n_steps": 40}])}
        try:
            result = assert_same(python, native, messages, eviction, **options)
            evictions.add(result.evicted_tokens > 0)
        except TooLong as error:
            with pytest.raises(Refusal) as refusal:
                native.generate(messages, eviction=EVICTIONS[eviction], **options)
            assert str(refusal.value) == f"{TOO_LONG}: {error}"
            refusals.add(str(error).split("`")[1])
    assert evictions == {False, True}
    assert ("eviction=sinks" in refusals) == (eviction == "keydiff") and "cache_size" in refusals
