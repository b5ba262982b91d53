"""One runner saves a prompt, and the other goes on from it."""

import ctypes
import shutil

import pytest
import torch
from native.pairs import CheapEngine, assert_same, pair
from native.probe import EVICTIONS, Refusal, Request

OPTIONS = {"n_steps": 3, "max_seq_length": 9999, "seed": 0, "speculation": False}


@pytest.mark.parametrize("eviction", EVICTIONS)
@pytest.mark.parametrize("file", ["fp32_pte", "c4w_pte"])
@pytest.mark.parametrize("length", [20, 530])  # the sinks move at 512
def test_each_goes_on_and_back_from_the_others_file(
    probe, request, tmp_path, file, eviction, length
):
    path = request.getfixturevalue(file)
    python, native = pair(probe, path, CheapEngine, eviction=eviction)
    assert_same(python, native, "#" * length, eviction, **OPTIONS)
    python.save_state(tmp_path / "python")
    native.call("save_state", tmp_path / "native")
    assert (tmp_path / "native").stat().st_mode & 0o777 == 0o600

    python, native = pair(probe, path, CheapEngine, eviction=eviction)
    python.load_state(tmp_path / "native")
    native.call("load_state", tmp_path / "python")
    for kept in (length, max(length - 30, 5)):
        result = assert_same(python, native, "#" * kept + "$%", eviction, **OPTIONS)
        assert result.reused_tokens == kept
        torch.testing.assert_close(native.engine.inputs, python.session.engine.inputs)


def test_a_refused_file_leaves_the_cache_and_the_file_as_they_were(
    probe, fp32_pte, c4w_pte, tmp_path
):
    _, native = pair(probe, fp32_pte, CheapEngine)
    pair(probe, c4w_pte, CheapEngine)[1].call("save_state", tmp_path / "other")
    native.generate("#" * 20, request={"save_prompt": tmp_path / "own"}, **OPTIONS)
    (tmp_path / "cut").write_bytes((tmp_path / "own").read_bytes()[:-1])
    model = shutil.copy(fp32_pte, tmp_path / "model")
    for name, words in [
        ("other", "8: .*another model"),
        ("cut", "8: .*cut off"),
        ("model", "2: .*not a saved prompt"),
        ("none", "2: cannot read"),
    ]:
        with pytest.raises(Refusal, match=words):
            native.call("load_state", tmp_path / name)
    with pytest.raises(Refusal, match="left as it is"):
        native.generate("a", request={"save_prompt": model})
    assert model.read_bytes() == fp32_pte.read_bytes()
    assert native.generate("#" * 20, **OPTIONS).reused_tokens == 19
    lost = native.generate("a", request={"save_prompt": tmp_path / "no/folder"}, **OPTIONS)
    assert len(lost.token_ids) == 3 and "not saved" in lost.warning


def test_a_request_may_be_older_or_newer_than_the_library(probe, fp32_pte):
    class Newer(Request):
        _fields_ = (("later", ctypes.c_size_t),)

    _, native = pair(probe, fp32_pte, CheapEngine)
    native.call("respond", ctypes.byref(Newer(prompt="a")))
    older = Request(prompt="a", json_schema="not read", size=Request.json_schema.offset)
    native.call("respond", ctypes.byref(older))
    for request, words in [
        (Newer(prompt="a", later=1), "3: .*this release lacks"),
        (Request(prompt="a", size=0), "1: .*no size"),
        (Request(), "1: .*either a prompt or messages"),
        (Request(messages="[{"), "1: messages: .*valid JSON"),
        (Request(prompt="a", tool_choice="f"), "1: .*not among the tools"),
    ]:
        with pytest.raises(Refusal, match=words):
            native.call("respond", ctypes.byref(request))
