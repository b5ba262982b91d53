"""Pipes, closed streams, signals, and outputs that would replace something."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from conftest import COMMAND
from tiny_models import hf_model, save_tokenizer

import ane_llama


@pytest.fixture
def sweep(fp32_pte, text):
    return ["sweep", "-m", fp32_pte, "--text", text, "--tokens", 16, "--cache_size", 8]


def shell(arguments, redirections="", **options):
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    )


@pytest.fixture
def no_reader():
    read, write = os.pipe()
    os.close(read)
    yield write
    os.close(write)


def test_no_output_replaces_an_input_or_another_output_by_any_name(
    refused, sweep, fp32_pte, tiny, text, tmp_path
):
    before = fp32_pte.read_bytes()
    (tmp_path / "soft.csv").symlink_to(fp32_pte)
    (tmp_path / "hard.csv").hardlink_to(text)
    (tmp_path / "config.pte").symlink_to(tiny.folder / "config.json")
    for name in (fp32_pte, tmp_path / "soft.csv", tmp_path / "hard.csv"):
        assert "replace the input" in refused(*sweep, "--csv", name)
    assert "other output" in refused(
        *sweep, "--csv", tmp_path / "a.png", "--plot", tmp_path / "x/../a.png"
    )
    for name in ("model.safetensors", "tokenizer_config.json", "generation_config.json"):
        assert "replace the input" in refused(
            "sweep", "-c", tiny.folder, *sweep[3:], "--csv", tiny.folder / name
        )
    assert "replace the input" in refused(
        "export", "-c", tiny.folder, "-n", tmp_path / "config.pte"
    )
    assert fp32_pte.read_bytes() == before


def test_sigterm_leaves_the_earlier_output_whole_and_no_partial_file(
    cli, sweep, tmp_path, monkeypatch
):
    (tmp_path / "p.png").write_text("earlier")

    def half_way(self, path, format):
        path.write_text("half")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half_way)
    assert cli(*sweep, "--plot", tmp_path / "p.png").status == 143
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_reader_that_leaves_changes_neither_status_nor_files(
    sweep, fp32_pte, tmp_path, no_reader
):
    hf_model(tmp_path, seed=1)
    assert shell(["verify", "-m", fp32_pte, "-c", tmp_path], stdout=no_reader).returncode == 1
    assert (
        shell([*sweep, "--csv", tmp_path / "z.csv"], stdout=no_reader, stderr=no_reader).returncode
        == 0
    )
    assert (tmp_path / "z.csv").read_text().startswith("cache_size,")


def test_closed_streams_and_an_ascii_terminal(fp32_pte):
    done = shell(["chat", "-m", fp32_pte], "<&- >&-")
    assert done.returncode == 0 and b"Traceback" not in done.stderr
    done = shell(
        ["run", "-m", fp32_pte, "--prompt", "café", "--n_steps", 1],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0 and done.stdout.startswith(rb"caf\xe9")


def test_what_native_code_writes_to_stdout_stays_out_of_the_result(fp32_pte):
    code = "import atexit, os; atexit.register(os.write, 1, b'E5RT chatter'); " + COMMAND[2]
    done = subprocess.run(
        [*COMMAND[:2], code, "run", "-m", fp32_pte, "--n_steps", "1", "--json"], capture_output=True
    )
    assert len(json.loads(done.stdout)["token_ids"]) == 1 and b"E5RT chatter" in done.stderr


def test_a_text_from_a_pipe_reads_as_the_file_does(cli, fp32_pte, text, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[text.read_bytes()], daemon=True).start()
    piped, stored = (
        cli("eval", "-m", fp32_pte, "--text", t, "--window_size", 32, "--json").json
        for t in (pipe, text)
    )
    assert piped == stored


def test_chat_drops_a_bom_and_knows_help_and_exit(cli, fp32_pte, monkeypatch):
    def chat(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return cli("chat", "-m", fp32_pte, "--temperature", 0, "--n_steps", 8)

    result = chat("\ufeffhé\r\n/help\n/exit\nmore\n".encode())
    assert result.out == chat("hé\n".encode()).out != "" and "/reset" in result.err
    assert chat("hé\n".encode("utf-16-le")).status == 2


def test_control_characters_from_a_file_are_escaped(
    cli, refused, fp32_pte, tiny, tmp_path, monkeypatch
):
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    assert r"\x1b[2J" in refused("chat", "-m", fp32_pte, "-t", save_tokenizer(tmp_path))
    flags = ("run", "-m", fp32_pte, "--prompt", "\x1b[2J", "--n_steps", 1)
    assert cli(*flags).out.startswith("\x1b[2J")  # into a pipe, text stays as it is
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*flags).out.startswith(r"\x1b[2J")


def test_a_tilde_any_case_and_a_name_that_looks_like_mathematics(
    cli, fp32_pte, tiny, text, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(fp32_pte, tmp_path / "price$1_$2.PTE")
    shutil.copy(text, tmp_path / "t.txt")
    shutil.copytree(tiny.folder, tmp_path / "m")
    files = (
        "-m ~/price$1_$2.PTE -t ~/m -p ~/m/config.json --text ~/t.txt --csv ~/r.csv --plot ~/p.SVG"
    )
    assert cli("sweep", *files.split(), "--tokens", 16).status == 0
    assert "price$1_$2.PTE" in (tmp_path / "p.SVG").read_text() and (tmp_path / "r.csv").exists()
    assert ane_llama.load("~/price$1_$2.PTE").signature.seq_length == 8


def test_the_version(cli):
    assert cli("--version").out == f"ane-llama {ane_llama.__version__}\n"
