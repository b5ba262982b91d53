"""A released file, rewritten as format 4, gives the ids that its release gave."""

import json

import pytest
from conftest import RELEASED, SHARED, all_pieces

import ane_llama
from ane_llama.pte.container import read_contents


def released_files():
    files = {p: json.loads(p.with_suffix(".json").read_text()) for p in RELEASED.glob("*.pte")}
    if SHARED.is_dir():
        expected = json.loads((SHARED / "released/expected.json").read_text())
        files |= {SHARED / "released" / name: each for name, each in expected.items()}
    return [pytest.param(path, files[path], id=path.name) for path in sorted(files)]


@pytest.mark.parametrize(("old", "expected"), released_files())
def test_the_same_ids_from_the_same_pieces(cli, tmp_path, old, expected):
    new = tmp_path / "new.pte"
    assert cli("upgrade", "-m", old, "-n", new, "--json").json["format_version"] == 4
    model, before = ane_llama.load(new), read_contents(old)
    assert list(model.signature.interface.methods) == ["body", "head"]
    for key, options in {"token_ids": {"temperature": 0}, "seed_5_token_ids": {"seed": 5}}.items():
        if key in expected:
            model.generate(expected["prompt"], n_steps=len(expected[key]), **options)
            assert model.last.token_ids == expected[key], key

    assert read_contents(new).tokenizer == before.tokenizer
    assert model.signature.summary() == before.signature.summary()
    after = read_contents(new)
    tables = len(after.digest) + len(after.ngram_table) - len(before.ngram_table or b"")
    assert new.stat().st_size < old.stat().st_size + tables + 20_000  # no weight is stored twice
    if model.signature.backend == "coreml":
        assert [piece.files for piece in all_pieces(new)] == [p.files for p in all_pieces(old)]


def test_a_current_file_is_copied(fp32_pte, tmp_path):
    result = ane_llama.upgrade(fp32_pte, tmp_path / "copy")
    assert result.from_format == 4 and result.path.read_bytes() == fp32_pte.read_bytes()


def test_nothing_is_lost_to_a_bad_request(refused, tmp_path):
    data = (RELEASED / "format2.pte").read_bytes()
    old, new = tmp_path / "old.pte", tmp_path / "new.pte"
    old.write_bytes(data)
    assert "would replace the input" in refused("upgrade", "-m", old, "-n", old)
    assert old.read_bytes() == data
    old.write_bytes(data[:-9] + b"different")
    assert "checksum" in refused("upgrade", "-m", old, "-n", new)
    assert not new.exists()
