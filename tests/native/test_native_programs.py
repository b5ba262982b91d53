"""ane-llama-run on ExecuTorch's runtime, the installed package with the docs' example, and damaged files."""

import json
import re
import subprocess

import pytest
from conftest import ROOT
from native.probe import BUILD
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.pte.container import read_contents

pytestmark = pytest.mark.usefixtures("probe")


def run(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")


def runner(*words):
    return run(BUILD / "ane-llama-run", *words)


@pytest.fixture(scope="module")
def stories(shared):
    return shared / "released/format1-xnnpack-fp32.pte"


@pytest.fixture(scope="module")
def chat_pte(tmp_path_factory):
    """Its sinks move every 32 tokens."""
    save_tokenizer(folder := tmp_path_factory.mktemp("chat"))
    hf_model(folder, num_hidden_layers=1, max_position_embeddings=64)
    return ane_llama.export(
        folder, folder / "m.pte", backend="xnnpack", seq_length=8, cache_size=40
    ).path


def test_the_released_file_gives_its_recorded_ids(shared, stories):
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
def test_ids_equal_pythons_through_wraps_and_moves_of_the_sinks(cli, chat_pte, stories, flags):
    for path, steps in ((chat_pte, 150), (stories, 700)):
        words = ["-m", path, "--n_steps", steps, "--max_seq_length", 999, "--json", *flags.split()]
        ours, python = json.loads(runner(*words).stdout), cli("run", *words).json
        assert ours.keys() == python.keys()
        assert all(
            ours[key] == python[key]
            for key in ("prompt_token_ids", "token_ids", "text", "stop_reason")
        )


def test_the_docs_example_builds_against_the_installed_package_and_chats(chat_pte, tmp_path):
    page = (ROOT / "docs/native.md").read_text()
    for language, name in (("c", "chat.c"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    for words in (
        ["--install", BUILD, "--prefix", tmp_path / "prefix"],
        [
            "-S",
            tmp_path,
            "-B",
            tmp_path,
            f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix",
            "-DCMAKE_C_FLAGS=-Wall -Werror",
        ],
        ["--build", tmp_path],
    ):
        assert (done := run("cmake", *words)).returncode == 0, done.stdout + done.stderr
    expected = ane_llama.load(chat_pte).chat(
        [{"role": "user", "content": "Hi"}], temperature=0, n_steps=64
    )
    flags = ["-m", chat_pte, "--chat", "--prompt", "Hi", "--temperature", 0, "--n_steps", 64]
    for words in (
        [tmp_path / "chat", chat_pte, "Hi"],
        [tmp_path / "prefix/bin/ane-llama-run", *flags],
    ):
        assert (
            subprocess.run(list(map(str, words)), capture_output=True).stdout.decode()
            == expected + "\n"
        )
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
        (lambda data: data.replace(b'"format_version": 1', b'"format_version": 9'), "Upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_one_message(chat_pte, tmp_path, change, words):
    (path := tmp_path / "m.pte").write_bytes(change(chat_pte.read_bytes()))
    result = runner("-m", path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (
        2,
        "",
        1,
    ) and words in result.stderr


def test_an_older_file_whose_signature_does_not_fit_its_network(stories, tmp_path):
    key = b'"cache_size": %d'
    size, path = read_contents(stories).signature.cache_size, tmp_path / "m.pte"
    path.write_bytes(stories.read_bytes().replace(key % size, key % (size + 1)))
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
        ("--chat", "no chat format"),
    ],
)
def test_bad_flags(stories, flags, words):
    result = runner("-m", stories, *flags.split())
    assert (result.returncode, result.stdout) == (2, "") and words in result.stderr


@pytest.mark.parametrize("file", ["c4w_pte", "stories"])
def test_fuzzing_finds_no_fault_and_a_step_allocates_nothing(request, tmp_path, file):
    result = run(BUILD / "probe/fuzz", request.getfixturevalue(file), 0, 150, tmp_path / "m.pte")
    assert result.returncode == 0, result.stderr
    steps, allocations, refused = map(int, result.stdout.split()[::2])
    assert steps > 200 and allocations == 0 and 30 < refused < 150
