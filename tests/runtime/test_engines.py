"""ExecuTorch's own runtime under `load`."""

import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from references import hf_logits, random_ids

import ane_llama

# Another thread writes to every stream while the runtime starts, and while it loads.
HOST = """
import os, sys, threading
from executorch.extension.pybindings import _C
import ane_llama

stdout = sys.stdout

def speak():
    assert sys.stdout is stdout
    for stream in (sys.stdout, sys.stderr):
        print("python", file=stream, flush=True)
        os.write(stream.fileno(), b"native\\n")

def after_speaking(function):
    def call(*arguments):
        thread = threading.Thread(target=speak)
        thread.start()
        thread.join()
        return function(*arguments)
    return call

def forbid_children(event, arguments):
    assert event != "subprocess.Popen", arguments

for name in ("_threadpool_get_thread_count", "_load_program"):
    setattr(_C, name, after_speaking(getattr(_C, name)))
load = ane_llama.load
sys.addaudithook(forbid_children)
load(sys.argv[1]).generate("a", n_steps=2)
"""


@pytest.fixture(scope="module")
def xnnpack_pte(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("pte") / "m.pte"
    return ane_llama.export(tiny.folder, path, backend="xnnpack", seq_length=4, cache_size=28).path


def test_running_the_head_leaves_the_bodys_outputs_to_commit(tiny, xnnpack_pte):
    session, ids, logits = ane_llama.load(xnnpack_pte).session, random_ids(6), []
    for token in ids:
        step = session.step([token])
        logits.append(step.logits())
        session.manager.commit(step.new_kv)
    torch.testing.assert_close(torch.cat(logits), hf_logits(tiny.model, ids), atol=1e-4, rtol=0)


def test_the_library_prints_nothing_and_swallows_nothing(xnnpack_pte):
    command = [sys.executable, "-c", HOST, xnnpack_pte]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    spoken = "python\nnative\n" * 3  # the pool, the body and the head
    assert (done.returncode, done.stderr, done.stdout) == (0, spoken, spoken)
