"""ane-llama-run on ExecuTorch's runtime, the installed package, and damaged files."""

import json
import re
import subprocess
import sys

import pytest
from conftest import ROOT
from native.probe import BUILD, rewritten, upgraded
from tiny_models import hf_model, save_tokenizer

import ane_llama

pytestmark = pytest.mark.usefixtures("probe")


def run(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")


def runner(*words):
    return run(BUILD / "ane-llama-run", *words)


@pytest.fixture(scope="module")
def stories(shared, tmp_path_factory):
    return upgraded(shared / "released/format1-xnnpack-fp32.pte", tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def chat_pte(tmp_path_factory):
    """Its sinks move every 24 tokens."""
    save_tokenizer(folder := tmp_path_factory.mktemp("chat"))
    hf_model(folder, num_hidden_layers=1, max_position_embeddings=64)
    return ane_llama.export(
        folder, folder / "m.pte", backend="xnnpack", seq_length=8, cache_size=40
    ).path


def test_the_upgraded_file_gives_its_recorded_ids(shared, stories):
    expected = json.loads((shared / "released/expected.json").read_text())[stories.name]
    for key, flag in (("token_ids", "--temperature=0"), ("seed_5_token_ids", "--seed=5")):
        result = runner("-m", stories, flag, "--n-steps", len(expected[key]), "--json")
        assert json.loads(result.stdout)["token_ids"] == expected[key]


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature 0",
        "--seed 3 --top_k 20",
        "--seed -7 --no_speculation --min_p 0.05",
        "--seed 1 --eviction keydiff",
    ],
)
@pytest.mark.parametrize(("file", "steps"), [("chat_pte", 150), ("stories", 700)])
def test_ids_equal_pythons_through_wraps_and_moves_of_the_sinks(cli, request, file, steps, flags):
    path = request.getfixturevalue(file)
    words = ["-m", path, "--n_steps", steps, "--max_seq_length", 999, "--json", *flags.split()]
    ours, python = json.loads(runner(*words).stdout), cli("run", *words).json
    assert ours.keys() == python.keys()
    for key in ("prompt_token_ids", "token_ids", "text", "stop_reason"):
        assert ours[key] == python[key]


def test_the_docs_example_builds_against_the_installed_package_and_chats(chat_pte, tmp_path):
    page = (ROOT / "docs/native.md").read_text()
    for language, name in (("c", "chat.c"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    settings = [f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", "-DCMAKE_C_FLAGS=-Wall -Werror"]
    for words in (
        ["--install", BUILD, "--prefix", tmp_path / "prefix"],
        ["-S", tmp_path, "-B", tmp_path, *settings],
        ["--build", tmp_path],
    ):
        done = run("cmake", *words)
        assert done.returncode == 0, done.stdout + done.stderr
    expected = ane_llama.load(chat_pte).chat(
        [{"role": "user", "content": "Hi"}], temperature=0, n_steps=64
    )
    flags = ["-m", chat_pte, "--chat", "--prompt", "Hi", "--temperature", 0, "--n_steps", 64]
    for words in (
        [tmp_path / "chat", chat_pte, "Hi"],
        [tmp_path / "prefix/bin/ane-llama-run", *flags],
    ):
        done = subprocess.run(list(map(str, words)), capture_output=True)
        assert done.stdout.decode() == expected + "\n"
    failed = run(tmp_path / "chat", tmp_path / "none.pte", "Hi")
    assert failed.returncode == 1 and "cannot read" in failed.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: b"", "not a .pte"),
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "checksum"),
        (lambda data: data.replace(b'"cache_size": 40', b'"cache_size": 41'), "checksum"),
        (lambda data: data.replace(b'"format_version": 4', b'"format_version": 9'), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_one_message(chat_pte, tmp_path, change, words):
    path = tmp_path / "m.pte"
    path.write_bytes(change(chat_pte.read_bytes()))
    result = runner("-m", path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"[1, 2, 40, 16]", b"[1, 2, 41, 16]"),
        (b'[1, 8, 320], "dtype": "fp32"', b'[1, 8, 320], "dtype": "fp16"'),
    ],
    ids=["body", "head"],
)
def test_a_signature_that_does_not_fit_its_network(chat_pte, tmp_path, old, new):
    path = rewritten(chat_pte, old, new, tmp_path)
    assert "does not describe its network" in runner("-m", path).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--n_steps 0", "--n_steps must be a whole number"),
        ("--top_p x", "--top_p must be a number"),
        ("--top_p 2", "top_p must be over 0"),
        ("--cache_size 3", "not a flag"),
        ("--seed", "needs a value"),
        ("--system a", "needs --chat"),
    ],
)
def test_bad_flags(chat_pte, flags, words):
    result = runner("-m", chat_pte, *flags.split())
    assert (result.returncode, result.stdout) == (2, "") and words in result.stderr


def test_an_upgraded_file_with_no_chat_format(stories):
    result = runner("-m", stories, "--chat")
    assert (result.returncode, result.stdout) == (2, "") and "no chat format" in result.stderr


def test_only_a_program_that_asks_gets_our_hooks(chat_pte):
    """ExecuTorch's own handler logs a note on the CPU, which ours drops."""
    library = f"ctypes.CDLL({str(BUILD / 'libane_llama.so')!r})"
    opening = f"ane_llama_open({bytes(chat_pte)!r}, ctypes.byref(ctypes.c_void_p()))"
    logs = []
    for first in ("ane_llama_error", "ane_llama_install_executorch_hooks"):
        code = f"import ctypes; ours = {library}; ours.{first}(); exit(ours.{opening})"
        done = run(sys.executable, "-c", code)
        assert done.returncode == 0, done.stderr
        logs.append(done.stderr)
    assert "executorch:" in logs[0] and logs[1] == ""


@pytest.mark.parametrize("file", ["c4w_pte", "stories"])
def test_fuzzing_finds_no_fault_and_a_step_allocates_nothing(request, tmp_path, file):
    result = run(BUILD / "probe/fuzz", request.getfixturevalue(file), 0, 150, tmp_path / "m.pte")
    assert result.returncode == 0, result.stderr
    steps, allocations, refused = map(int, result.stdout.split()[::2])
    assert steps > 200 and allocations == 0 and 30 < refused < 150
