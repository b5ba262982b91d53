"""Damaged and foreign files."""

import pytest


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not an ExecuTorch"),
        (lambda data: b"<!DOCTYPE html>" * 9, "not an ExecuTorch"),
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:], "checksum"),
        (lambda data: data[:48] + bytes(4000) + data[4048:], "damaged"),
        (lambda data: data.replace(b'"format_version": 1', b'"format_version": 9'), "format version 9"),
        (lambda data: data.replace(b"ane_llama_signature", b"some_other_metadata"), "no ane-llama signature"),
    ],
)
def test_each_kind_of_bad_file_has_its_message(refused, fp32_pte, tmp_path, damage, words):
    path = tmp_path / "bad.pte"
    path.write_bytes(damage(fp32_pte.read_bytes()))
    message = refused("run", "-m", path)
    assert words in message and "bad.pte" in message
