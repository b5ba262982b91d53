"""save_state, load_state and --prompt_cache."""

import io
import json
import os
import random
import stat
import struct
import zlib

import pytest
import torch
from cache_groups import two_groups
from conftest import RELEASED
from new_families import new_model
from test_reuse import SYSTEM, Digest, ask, with_digest
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama import AneLlamaError, InputManager
from ane_llama.analysis.eager import from_checkpoint
from ane_llama.checkpoints import open_checkpoint
from ane_llama.runtime.saved_prompt import restore_prompt, write_prompt
from ane_llama.runtime.state import KINDS
from ane_llama.tokenizers.text import PASSAGE

OPTIONS = {"seed": 1, "n_steps": 12, "max_seq_length": 999}


@pytest.mark.parametrize("eviction", ["sinks", "keydiff"])
@pytest.mark.parametrize("make", [lambda: two_groups("fp16"), with_digest])
@pytest.mark.parametrize("length", [0, 3, 270])
def test_every_kind_of_state_goes_on_as_if_unbroken(tmp_path, monkeypatch, eviction, make, length):
    monkeypatch.setitem(KINDS, "digest", Digest)
    signature, rng = make(), random.Random(0)
    unbroken, loaded = (InputManager(signature, eviction=eviction) for _ in range(2))
    ids = SYSTEM + rng.choices(range(1, 999), k=length)
    if length:
        ask(unbroken, signature, ids, len(SYSTEM), reply=[5, 6])
    write_prompt(tmp_path / "p", unbroken.snapshot(), "a model")
    ask(loaded, signature, [9] * 40, 2)
    restore_prompt(tmp_path / "p", loaded, "a model")
    (tmp_path / "p").write_bytes(bytes((tmp_path / "p").stat().st_size))  # no longer needed
    for prompt in ([*ids, 5, 6, 7], [*ids, 1], [*SYSTEM, 3, 2]):
        starts = [ask(each, signature, prompt, len(SYSTEM)) for each in (unbroken, loaded)]
        assert starts[0] == starts[1]
        torch.testing.assert_close(unbroken.prepare([0]), loaded.prepare([0]), atol=0, rtol=0)
    assert starts[1] == [len(SYSTEM)]


@pytest.fixture
def saved(fp32_pte, tmp_path):
    model = ane_llama.load(fp32_pte)
    model.generate(PASSAGE[:40], n_steps=1)
    model.save_state(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_loaded_model_gives_the_ids_of_an_unbroken_run(c4w_pte, tmp_path):
    unbroken, loaded = ane_llama.load(c4w_pte), ane_llama.load(c4w_pte)
    text = PASSAGE[:90] + unbroken.generate(PASSAGE[:90], **OPTIONS)
    unbroken.save_state(tmp_path / "p")
    stream = loaded.stream("the", **OPTIONS)
    loaded.load_state(str(tmp_path / "p"))
    with pytest.raises(AneLlamaError, match="later call"):
        next(stream)
    for prompt in (text + " and", PASSAGE[:60] + "?"):
        assert loaded.generate(prompt, **OPTIONS) == unbroken.generate(prompt, **OPTIONS)
        assert loaded.last.reused_tokens == unbroken.last.reused_tokens > 40


def test_the_file_is_private_and_laid_out_as_the_contract_says(fp32_pte, saved):
    saved.chmod(0o644)
    model = ane_llama.load(fp32_pte)
    model.generate("the", n_steps=1)
    model.save_state(saved)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600 and os.listdir(saved.parent) == ["saved"]

    data = saved.read_bytes()
    magic, version, checksum, size = struct.unpack_from("<16sIIQ", data)
    assert (magic, version, checksum) == (b"ANELLAMAPROMPT\r\n", 1, zlib.crc32(data[24:]))
    index = json.loads(data[32 : 32 + size])
    assert index["ids"] == model.last.prompt_token_ids
    (arrays,) = index["states"].values()
    start = 32 + size + arrays["length"]["offset"]
    assert start % 64 == 0 and struct.unpack_from("<q", data, start) == (len(index["ids"]),)


def test_a_wrong_or_damaged_file_is_refused_and_changes_nothing(fp32_pte, c4w_pte, saved):
    for other, words in (
        (ane_llama.load(c4w_pte), "another model"),
        (ane_llama.load(fp32_pte, eviction="keydiff"), "another `cache_size` or `eviction`"),
    ):
        with pytest.raises(AneLlamaError, match=words):
            other.load_state(saved)

    model, data, rng = ane_llama.load(fp32_pte), saved.read_bytes(), random.Random(0)
    model.generate("the tin", n_steps=1)
    places = [*range(40), *rng.sample(range(len(data)), 20), len(data) - 1]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in [*flipped, *(data[:at] for at in places), data + b"\0"]:
        saved.write_bytes(damaged)
        with pytest.raises(AneLlamaError, match="saved prompt"):
            model.load_state(saved)
    for path in (saved.with_name("absent"), saved.parent):
        with pytest.raises(AneLlamaError, match=path.name):
            model.load_state(path)
    assert model.session.manager.ids == model.last.prompt_token_ids


def test_a_released_file_saves_and_loads(tmp_path):
    for path in sorted(RELEASED.glob("*.pte")):
        first, second = ane_llama.load(path), ane_llama.load(path)
        text = first.generate("the tin", temperature=0, n_steps=3)
        first.save_state(tmp_path / "p")
        second.load_state(tmp_path / "p")
        assert second.generate("the tin", temperature=0, n_steps=3) == text
        assert second.last.reused_tokens == len(second.last.prompt_token_ids) - 1


def test_run_makes_reuses_and_rebuilds_its_file(cli, fp32_pte, c4w_pte, tmp_path):
    path = tmp_path / "p"

    def run(prompt, *flags, model=fp32_pte):
        options = ("--n_steps", 70, "--max_seq_length", 999, "--seed", 0, "--json")
        return cli("run", "-m", model, "--prompt", "#" * 30 + prompt, *options, *flags)

    def reused(prompt, **options):
        return run(prompt, "--prompt_cache", path, **options).json["reused_tokens"]

    assert reused("$$") == 0
    written = path.stat().st_ino
    assert reused("$$") == 31 and path.stat().st_ino == written
    cached = run("%%", "--prompt_cache", path).json
    assert (cached["reused_tokens"], cached["token_ids"]) == (30, run("%%").json["token_ids"])

    path.write_bytes(path.read_bytes()[:-9])
    assert "damaged" in run("%%", "--prompt_cache", path).err
    assert [reused("%%"), reused("%%", model=c4w_pte), reused("%%", model=c4w_pte)] == [31, 0, 31]


def test_no_other_file_is_overwritten(refused, fp32_pte, tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("A note")
    os.mkfifo(tmp_path / "pipe")
    for path in (notes, fp32_pte, tmp_path, tmp_path / "pipe"):
        for command in ("run", "chat"):
            assert "not a saved prompt" in refused(command, "-m", fp32_pte, "--prompt_cache", path)
        with pytest.raises(AneLlamaError, match="not a saved prompt"):
            ane_llama.load(fp32_pte).save_state(path)
    assert notes.read_text() == "A note"
    assert "does not exist" in refused("run", "-m", fp32_pte, "--prompt_cache", tmp_path / "a/b")


def test_chat_feeds_only_the_question_and_a_checkpoint_is_known_by_its_weights(
    cli, tiny, tmp_path, monkeypatch
):
    def fed(question, folder=tiny.folder):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{question}\n"))
        flags = ("--system", "#" * 50, "--n_steps", 3, "--prompt_cache", tmp_path / "p")
        done = cli("chat", "--use_eager", "-c", folder, *flags)
        return int(done.err.partition("prefill: ")[2].split()[0])

    whole = fed("$")
    assert whole > 70 and fed("%") < 15
    save_tokenizer(tmp_path / "other")
    hf_model(tmp_path / "other", seed=1)
    assert fed("%", tmp_path / "other") == whole


@pytest.mark.parametrize("family", ["gemma4", "lfm2", "qwen3_5"])
def test_the_real_kinds_of_state(tmp_path, family):
    new_model(tmp_path / "m", family)
    save_tokenizer(tmp_path / "m")
    opened = from_checkpoint(open_checkpoint(tmp_path / "m"))
    unbroken, loaded, fresh = (opened.resized(8, 64) for _ in range(3))
    system, options = {"role": "system", "content": "#" * 20}, OPTIONS | {"logprobs": True}
    unbroken.chat([system, {"role": "user", "content": "the tin"}], **options)
    unbroken.save_state(tmp_path / "p")
    loaded.load_state(tmp_path / "p")
    for model in (unbroken, loaded, fresh):
        model.chat([system, {"role": "user", "content": "$"}], **options)
    assert loaded.last.logprobs == unbroken.last.logprobs
    assert loaded.last.token_ids == fresh.last.token_ids
    assert loaded.last.reused_tokens >= loaded.session.manager.n_sinks > 20
