"""Damaged and foreign files."""

import json
import random
import re
import zlib
from dataclasses import replace

import pytest
from conftest import RELEASED

import ane_llama
from ane_llama.coreml.program import read_program
from ane_llama.pte.container import read_contents
from ane_llama.pte.signature import Signature
from ane_llama.runtime import engines


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not an ExecuTorch"),
        (lambda data: b"<!DOCTYPE html>" * 9, "not an ExecuTorch"),
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:], "checksum"),
        (lambda data: data[:48] + bytes(4000) + data[4048:], "damaged"),
        (
            lambda data: data.replace(b'"format_version": 4', b'"format_version": 9'),
            "format version 9",
        ),
        (
            lambda data: data.replace(b"ane_llama_signature", b"some_other_metadata"),
            "no ane-llama signature",
        ),
    ],
)
def test_each_kind_of_bad_file_has_its_message(refused, fp32_pte, tmp_path, damage, words):
    path = tmp_path / "bad.pte"
    path.write_bytes(damage(fp32_pte.read_bytes()))
    message = refused("run", "-m", path)
    assert words in message and "bad.pte" in message


def test_every_flipped_bit_is_refused_before_executorch_sees_it(c4w_pte, tmp_path, monkeypatch):
    monkeypatch.delattr(engines, "_runtime")
    data, rng, path = c4w_pte.read_bytes(), random.Random(0), tmp_path / "flipped.pte"
    base = int.from_bytes(data[24:32], "little")
    marks = [
        match.start() + i
        for match in re.finditer(b"crc32:|file_checksum", data[:base])
        for i in range(-6, 16)
    ]
    for offset in (
        *range(48),
        *marks,
        *rng.sample(range(base), 400),
        *rng.sample(range(len(data)), 50),
    ):
        path.write_bytes(
            data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        )
        with pytest.raises(ane_llama.AneLlamaError, match=r"flipped\.pte"):
            ane_llama.load(path)


def test_executorch_gives_the_signature_and_the_checksum_as_documented(c4w_pte):
    program = engines.open_program(c4w_pte)
    signature = program.load_method("ane_llama_signature").call([])[0]
    checksum = program.load_method("ane_llama_file_checksum").call([])[0]
    without_digits = c4w_pte.read_bytes().replace(checksum.encode(), b"file-crc32:")
    assert checksum == f"file-crc32:{zlib.crc32(without_digits):08x}"
    assert json.loads(signature)["format_version"] == 4


def with_another_key(value):
    """In every object that is a record, and not a table of names."""
    if isinstance(value, list):
        return [with_another_key(item) for item in value]
    if not isinstance(value, dict):
        return value
    tables = {"methods", "groups", "ropes", "windows"}
    changed = {"from_a_later_release": {"x": [1]}}
    for key, item in value.items():
        if key in tables:
            changed[key] = {name: with_another_key(entry) for name, entry in item.items()}
        else:
            changed[key] = with_another_key(item)
    return changed


def test_an_unknown_key_is_ignored_at_any_depth(c4w_pte):
    for path in (c4w_pte, RELEASED / "format2.pte"):
        text = engines.open_program(path).load_method("ane_llama_signature").call([])[0]
        known = Signature.from_json(text)
        later = Signature.from_json(json.dumps(with_another_key(json.loads(text))))
        assert later.config == known.config
        assert replace(later, stored_config={}) == replace(known, stored_config={})


def test_a_released_file_with_a_flipped_program_never_hangs_or_gives_a_traceback(tmp_path):
    data, rng, path = (
        (RELEASED / "format1.pte").read_bytes(),
        random.Random(0),
        tmp_path / "flipped.pte",
    )
    refusals = 0
    for offset in rng.sample(range(40, 700), 120):
        path.write_bytes(
            data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        )
        try:
            read_contents(path), read_program(path)
        except ane_llama.AneLlamaError:
            refusals += 1
    assert refusals > 20
