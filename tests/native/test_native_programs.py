"""ane-llama-run on ExecuTorch's runtime, the installed package, and damaged files."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from conftest import ROOT
from native.probe import BUILD, rewritten, upgraded
from tiny_models import hf_model, save_tokenizer

import ane_llama
from ane_llama.pte.container import read_contents

RELEASED_FOR_XNNPACK = ["format1-xnnpack-fp32.pte", "1411e7d-xnnpack-chat.pte"]
SAME = ("prompt_token_ids", "token_ids", "text", "stop_reason", "evicted_tokens")

pytestmark = pytest.mark.usefixtures("probe")


def run(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")


def runner(*words):
    return run(BUILD / "ane-llama-run", *words)


@pytest.fixture(scope="module")
def stories(shared, tmp_path_factory):
    return upgraded(shared / "released/format1-xnnpack-fp32.pte", tmp_path_factory.mktemp("old"))


def exported(folder):
    save_tokenizer(folder)
    sizes = {"seq_length": 8, "cache_size": 40}
    return ane_llama.export(folder, folder / "m.pte", backend="xnnpack", **sizes).path


@pytest.fixture(scope="module")
def chat_pte(tmp_path_factory):
    """Its sinks move every 24 tokens."""
    folder = tmp_path_factory.mktemp("chat")
    hf_model(folder, num_hidden_layers=1, max_position_embeddings=64)
    return exported(folder)


def assert_runs_as_python(cli, path, *flags):
    """Returns what the C++ runner gave."""
    words = ["-m", path, "--json", *flags]
    done, python = runner(*words), cli("run", *words).json
    assert done.returncode == 0, done.stderr
    ours = json.loads(done.stdout)
    assert list(ours) == list(python)
    assert {key: ours[key] for key in SAME} == {key: python[key] for key in SAME}
    return SimpleNamespace(**ours, err=done.stderr)


@pytest.mark.parametrize("name", RELEASED_FOR_XNNPACK)
def test_a_released_file_asks_for_an_upgrade_and_then_gives_its_ids(shared, tmp_path, name):
    old = shared / "released" / name
    before = runner("-m", old)
    assert (before.returncode, before.stdout, before.stderr.count("\n")) == (2, "", 1)
    assert "`ane-llama upgrade -m OLD -n NEW`" in before.stderr

    path = upgraded(old, tmp_path)
    expected = json.loads((shared / "released/expected.json").read_text())[name]
    flags_by_key = {
        "token_ids": ["--temperature=0"],
        "seed_5_token_ids": ["--seed=5"],
        "chat_token_ids": ["--temperature=0", "--chat"],
    }
    for key in expected.keys() & flags_by_key.keys():
        flags = ["--prompt", expected["prompt"], "--n-steps", len(expected[key]), "--json"]
        result = json.loads(runner("-m", path, *flags, *flags_by_key[key]).stdout)
        assert result["token_ids"] == expected[key], key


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
    assert_runs_as_python(cli, path, "--n_steps", steps, "--max_seq_length", 999, *flags.split())


@pytest.mark.parametrize(
    ("family", "config", "has_rope"),
    [
        ("granitemoehybrid", {"position_embedding_type": "nope"}, False),
        ("smollm3", {"no_rope_layers": [0, 1]}, True),
    ],
    ids=["no layer", "only the second layer"],
)
def test_layers_without_rope(cli, tmp_path, family, config, has_rope):
    hf_model(tmp_path, family, max_position_embeddings=64, **config)
    path = exported(tmp_path)
    roles = {tensor.role for tensor in read_contents(path).signature.interface.step.inputs}
    assert ("cos" in roles) == has_rope
    for eviction in ("sinks", "keydiff"):
        flags = ["--prompt", "the tin #" * 20, "--max_seq_length", 200, "--eviction", eviction]
        assert assert_runs_as_python(cli, path, "--seed", 1, *flags).evicted_tokens > 40


def test_the_models_own_settings_apply(cli, tmp_path, chat_pte):
    hf_model(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    usual = json.loads(runner("-m", chat_pte, "--temperature=0", "--json").stdout)["token_ids"]
    settings = {
        "do_sample": False,
        "repetition_penalty": 1.5,
        "begin_suppress_tokens": usual[:1],
        "bad_words_ids": [usual[1:3]],
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    result = assert_runs_as_python(cli, exported(tmp_path), "--seed", 1, "--top_k", 5)
    assert result.token_ids[0] != usual[0]
    assert "greedy unless --temperature is given: --top_k or --seed has no" in result.err


def test_the_command_tells_what_the_cache_cannot_hold(chat_pte):
    flags = ["-m", chat_pte, "--temperature=0", "--prompt"]
    fitting = runner(*flags, "#" * 40, "--n_steps", 1)
    assert fitting.returncode == 0 and "evicted" not in fitting.stderr
    plain = runner(*flags, "#" * 50, "--n_steps", 1)
    assert "warning: the prompt has 50 tokens and the cache holds 40" in plain.stderr
    assert "; evicted: 10 tokens; stopped by n_steps" in plain.stderr

    refused = runner(*flags, "#" * 50, "--n_steps", 1, "--chat")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.startswith("error: the last turn has")
    cut = runner(*flags, "Hi", "--chat")
    assert "The reply was cut after" in cut.stderr and "evicted" not in cut.stderr
    longer = runner(*flags, "Hi", "--chat", "--n_steps", 40)
    assert "was cut" not in longer.stderr and "evicted" in longer.stderr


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
    expected = ane_llama.load(chat_pte).chat([{"role": "user", "content": "Hi"}], temperature=0)
    flags = ["-m", chat_pte, "--chat", "--prompt", "Hi", "--temperature", 0]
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


def test_a_schema_and_a_prompt_cache(cli, chat_pte, tmp_path):
    (tmp_path / "schema").write_text('{"enum": ["red", "blue"]}')
    flags = ["--prompt", 'the "tin"\n', "--seed=0", "--json_schema", tmp_path / "schema"]
    assert assert_runs_as_python(cli, chat_pte, *flags).text in ('"red"', '"blue"')

    words = ["-m", chat_pte, "--prompt", "#" * 20, "--n_steps=3", "--json"]
    words += ["--prompt_cache", tmp_path / "saved"]
    assert [json.loads(runner(*words).stdout)["reused_tokens"] for _ in range(2)] == [0, 19]
    assert cli("run", *words).json["reused_tokens"] == 19
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:99])
    assert "made again" in runner(*words).stderr
    assert json.loads(runner(*words).stdout)["reused_tokens"] == 19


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
    result = run(BUILD / "probe/fuzz", request.getfixturevalue(file), 0, 140, tmp_path / "m.pte")
    assert result.returncode == 0, result.stderr
    steps, allocations, refused = map(int, result.stdout.split()[::2])
    assert steps > 200 and allocations == 0 and 30 < refused < 140
