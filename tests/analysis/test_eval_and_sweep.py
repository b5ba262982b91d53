import csv
import math
from dataclasses import asdict
from unittest.mock import MagicMock

import pytest
import torch
from references import hf_logits, kl
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.analysis.sweep import default_sizes
from ane_llama.tokenizers import load_tokenizer
from ane_llama.tokenizers import text as texts


def ids_of(tiny, text):
    return load_tokenizer(tiny.folder).encode(text.read_text())


def perplexity(logits, targets):
    return math.exp(torch.nn.functional.cross_entropy(logits, torch.tensor(targets)))


def test_eval_follows_the_protocol(cli, tiny, text, tmp_path):
    other, ids = hf_model(tmp_path, seed=1), ids_of(tiny, text)
    ours, theirs = (
        torch.cat([hf_logits(model, ids[i : i + 32])[16:31] for i in (0, 32, 64)])
        for model in (tiny.model, other)
    )
    targets = ids[17:32] + ids[49:64] + ids[81:96]
    flags = ("--text", text, "--reference", tmp_path, "--windows", 3, "--window_size", 32)
    result = cli("eval", "-c", tiny.folder, *flags, "--json")
    assert result.json == {
        "perplexity": pytest.approx(perplexity(ours, targets), rel=1e-4),
        "kl": pytest.approx(kl(theirs, ours), rel=1e-3),
        "top1": pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item()),
        "tokens": 45,
        "engine": "eager",
    }
    options = {"text": text, "reference": tmp_path, "windows": 3, "window_size": 32}
    evaluation = ane_llama.evaluate(tiny.folder, **options)
    assert asdict(evaluation) == result.json | {"tasks": None, "reference_tasks": None}


def test_eval_of_a_pte_agrees_with_the_figure_stored_in_it(cli, c4w_pte, tiny, text):
    found = ane_llama.evaluate(c4w_pte, text=text, reference=tiny.folder, window_size=48)
    stored = cli("inspect", "-m", c4w_pte, "--json").json["signature"]["quality"]["kl"]
    assert stored / 2 < found.kl < stored * 2 < 0.2 and found.engine == "emulator"


def test_eval_says_when_the_text_or_the_cache_is_short(cli, refused, fp32_pte, text):
    err = cli("eval", "-m", fp32_pte, "--text", text, "--window_size", 900).err
    assert "of the 16 windows" in err and "eviction" in err
    assert "9000 are needed" in refused(
        "eval", "-m", fp32_pte, "--text", text, "--window_size", 9000
    )


@pytest.mark.parametrize("name", ["llama2/tokenizer.model", "llama2-hf", "llama3/tokenizer.model"])
def test_a_text_read_in_blocks_gives_the_ids_of_the_whole(shared, tmp_path, monkeypatch, name):
    english = (shared / "wikitext2" / "wiki.test.raw").read_text()[:20000]
    whole = english + "日本語 の 文 123456 7 x_y  z\n\n" * 20
    (tmp_path / "t.txt").write_text(whole)
    monkeypatch.setattr(texts, "_BLOCK", 997)
    tokenizer = load_tokenizer(shared / "tokenizers" / name)
    assert list(texts.file_ids(tmp_path / "t.txt", tokenizer)) == tokenizer.encode(whole)


def test_windows_start_with_bos_and_a_windows_file_reads_the_same(text, tmp_path):
    tokenizer, copy = load_tokenizer(save_tokenizer(tmp_path, bos=True)), tmp_path / "t.txt"
    copy.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    ids = tokenizer.encode(text.read_text())
    found = list(texts.windows(copy, tokenizer, 300))
    assert found[:3] == [[3, *ids[:299]], [3, *ids[300:599]], [3, *ids[600:899]]]


def test_a_text_in_another_encoding_is_refused(refused, tiny, text, tmp_path):
    (tmp_path / "t.txt").write_text(text.read_text(), encoding="utf-16")
    assert "UTF-8" in refused("eval", "-c", tiny.folder, "--text", tmp_path / "t.txt")


@pytest.mark.parametrize("source", ["checkpoint", "pte"])
def test_every_row_of_a_sweep_scores_the_same_tokens_as_transformers(
    cli, tiny, fp32_pte, text, tmp_path, source
):
    model = (
        ("-c", tiny.folder, "--seq_length", 3, 16) if source == "checkpoint" else ("-m", fp32_pte)
    )
    files = ("--csv", tmp_path / "rows.csv", "--plot", tmp_path / "plot.png")
    cases = ("--cache_size", 6, 20, "--n_sinks", 0, 2)
    result = cli("sweep", *model, "--text", text, "--tokens", 50, *cases, *files, "--json")
    ids, rows = ids_of(tiny, text)[:50], result.json["rows"]
    assert len(rows) == (8 if source == "checkpoint" else 4)
    for row in [*rows, result.json["baseline"]]:
        logits = hf_logits(tiny.model, ids, row["cache_size"], row["n_sinks"])
        assert row["perplexity"] == pytest.approx(perplexity(logits[24:49], ids[25:]), rel=1e-3)
        assert row["cache_bytes"] == 2 * 2 * 2 * row["cache_size"] * 16 * 2 and row["step_ms"] > 0
    assert result.json["baseline"]["full_context"]
    assert ("exported size" in result.err) == (source == "pte")
    with (tmp_path / "rows.csv").open() as file:
        written = [float(row["perplexity"]) for row in csv.DictReader(file)]
    assert written == [row["perplexity"] for row in rows]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_tolerance_decides_which_cache_is_named(cli, tiny, text):
    sizes = ("--cache_size", 2, 4, 8, 16, 32)
    flags = ("sweep", "-c", tiny.folder, "--text", text, "--tokens", 64, *sizes)
    result = cli(*flags, "--tolerance", 0, "--json").json
    assert result["recommended"] == min(result["rows"], key=lambda row: row["perplexity"])
    assert "cache_size 2, n_sinks 0" in cli(*flags, "--tolerance", 1000).out


def test_sweep_in_python_gives_the_commands_record_and_prints_nothing(cli, fp32_pte, text, capsys):
    result = ane_llama.sweep(fp32_pte, text=text, tokens=40, cache_size=8, n_sinks=range(2))
    assert capsys.readouterr() == ("", "")
    flags = ("--text", text, "--tokens", 40, "--cache_size", 8, "--n_sinks", 0, 1)
    printed = cli("sweep", "-m", fp32_pte, *flags, "--json").json

    assert printed.keys() - asdict(result).keys() == {"export_command"}
    ours = [*result.rows, result.baseline, result.recommended]
    theirs = [*printed["rows"], printed["baseline"], printed["recommended"]]
    for row, record in zip(ours, theirs, strict=True):
        assert row.figures() | {"step_ms": 0} == record | {"step_ms": 0}
    assert result.export_options == {"seq_length": 8, "cache_size": 8, "dtype": "fp32"}
    assert printed["export_command"].endswith("--seq_length 8 --cache_size 8 --dtype fp32")


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        ("sweep", {"text": None}, "`text` must be a path"),
        ("sweep", {"cache_size": [8, 0]}, "`cache_size` must be a whole number"),
        ("sweep", {"eviction": "oldest"}, "`eviction` must be one of"),
        ("sweep", {"recall": "yes"}, "`recall` must be True or False"),
        ("sweep", {"model": "other.pte"}, "`model` is given twice"),
        ("evaluate", {"text": None}, "give `text`"),
        ("evaluate", {"checkpoint": "x"}, "either `model`"),
        ("evaluate", {"windows": 1.5}, "`windows` must be a whole number"),
        ("evaluate", {"tasks": [3]}, "`tasks` must be a text"),
    ],
)
def test_options_are_checked_in_python(fp32_pte, text, function, options, words):
    with pytest.raises(ane_llama.AneLlamaError, match=words):
        getattr(ane_llama, function)(fp32_pte, **{"text": text} | options)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("sweep --cache_size 57", "with --checkpoint"),
        ("sweep --seq_length 4", "with --checkpoint"),
        ("sweep --cache_size 0", "--cache_size"),
        ("sweep --cache_size 4 --n_sinks 4", "n_sinks 4"),
        ("sweep --plot x.doc", ".png"),
        ("sweep --csv no/such/x.csv", "does not exist"),
        ("sweep --tokens 99999", "99999"),
        ("sweep -c x", "either"),
        ("eval --windows 0", "--windows"),
        ("eval --window_size 1", "--window_size"),
        ("eval --engine eager", "--checkpoint"),
        ("eval --rope_scale_factor 8", "no effect"),
    ],
)
def test_refusals(refused, fp32_pte, text, flags, words):
    assert words in refused(*flags.split(), "-m", fp32_pte, "--text", text)


@pytest.mark.parametrize("unit", ["a", "1234567", "日本語の文", " ", "ab\n"])
@pytest.mark.parametrize("name", ["llama2/tokenizer.model", "llama3/tokenizer.model"])
def test_a_text_with_no_gaps_is_read_a_block_at_a_time_too(
    shared, tmp_path, monkeypatch, name, unit
):
    whole = "x" + unit * (20000 // len(unit)) + "x"
    (tmp_path / "t.txt").write_text(whole)
    monkeypatch.setattr(texts, "_BLOCK", 4999)
    tokenizer = load_tokenizer(shared / "tokenizers" / name)
    expected, tokenizer.encode = tokenizer.encode(whole), MagicMock(wraps=tokenizer.encode)
    assert list(texts.file_ids(tmp_path / "t.txt", tokenizer)) == expected
    assert max(len(call.args[0]) for call in tokenizer.encode.call_args_list) < 8000


@pytest.mark.parametrize(
    ("largest", "rows", "sizes"),
    [(992, 32, [32, 96, 224, 480, 992]), (56, 8, [24, 56]), (4, 8, [1, 2, 4])],
)
def test_default_sizes_are_aligned_as_inspect_advises(largest, rows, sizes):
    assert default_sizes(largest, rows) == sizes
