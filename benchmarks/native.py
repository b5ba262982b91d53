"""The C++ runner beside Python's and llama.cpp.

make native-tests; python benchmarks/native.py [ROWS]
"""

import ctypes
import json
import statistics
import subprocess
import sys
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import cpu
import host
import llama_cpp_peer
import numpy as np
import torch
from app import spare_megabytes
from harness import CLI, table, timed
from speculation import PROMPTS, decoded, loops

BUILD = Path(__file__).resolve().parents[1] / "native" / "build"


def host_ms() -> tuple[float, float]:
    """Both loops get the same logits and the same table."""
    engine, packed = host.FreeEngine(), host.packed_table()
    probe = ctypes.CDLL(BUILD / "probe" / "libprobe.so")
    probe.probe_host_time.restype = ctypes.c_char_p
    pointers = [output.data_ptr() for output in chain(engine.body, *engine.heads)]
    nanoseconds = probe.probe_host_time(
        engine.signature.to_json().encode(),
        packed,
        ctypes.c_size_t(len(packed)),
        (ctypes.c_void_p * len(pointers))(*pointers),
        ctypes.c_size_t(len(engine.heads)),
        2 * host.STEPS,
    )
    native = np.median(np.diff(list(map(int, nanoseconds.split())))) / 1e6
    return native, host.ours(host.warm_drafter(packed), engine)


def decode_rates(path: Path) -> tuple[float, float]:
    peer = llama_cpp_peer.load(llama_cpp_peer.quantized("135M-Instruct", "Q4_0", importance=False))
    tokens, calls, ours, theirs = 0, 0, 0.0, 0.0
    for prompt in PROMPTS:
        flags = ["--chat", "--prompt", prompt, "--temperature", "0", "--n_steps", "128", "--json"]
        done = subprocess.run(
            [BUILD / "ane-llama-run", "-m", path, *flags], capture_output=True, check=True
        )
        result = SimpleNamespace(**json.loads(done.stdout))
        if not loops(result.token_ids):
            tokens += decoded(result)
            calls += result.decode_calls
            ours += result.decode_seconds
            theirs += cpu.peer_decode(peer, result.prompt_token_ids, decoded(result))
    print(f"{tokens / calls:.2f} tokens per call", file=sys.stderr)
    return tokens / ours, tokens / theirs


if __name__ == "__main__":
    torch.manual_seed(0)
    path = cpu.decoding_file(*map(int, sys.argv[1:]))
    starts = [
        statistics.median(timed([*runner, "-m", path, "--n_steps", 1])["seconds"] for _ in range(5))
        for runner in ([BUILD / "ane-llama-run"], [*CLI, "run"])
    ]
    pairs = {
        "Speculative host step at 1B shapes, ms, against Python's": host_ms(),
        "Decode, tokens/s, against llama.cpp Q4_0": decode_rates(path),
        "Start to first token, s, against `ane-llama run`": starts,
    }
    table(
        "Measure | C++ | Peer | Ratio",
        [[name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}"] for name, (a, b) in pairs.items()],
    )
    spare = spare_megabytes(BUILD, path, PROMPTS[0], n_steps=500)
    print(f"Peak memory over the file and the caches: {spare:.0f} MB")
