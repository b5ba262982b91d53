"""The C++ runner's speculative host step at 1B shapes, beside the released runner's.

make native-tests; python benchmarks/native_host.py OLD_CHECKOUT

OLD_CHECKOUT is commit 1411e7d after `make native-tests`. Each checkout builds the free engine with
its own benchmarks/host.py, from the same seed.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness import ROOT, table

ROUNDS = 7
# For each line that it reads, it prints the median milliseconds of a step.
STEP_TIMER = """
import ctypes, sys, numpy, torch, host
torch.manual_seed(0)
engine, packed, size = host.FreeEngine(), host.packed_table(), ctypes.c_size_t
outputs = [x.data_ptr() for run in {outputs} for x in run]
probe = ctypes.CDLL("native/build/probe/libprobe.so")
probe.probe_host_time.restype = ctypes.c_char_p
arguments = engine.signature.to_json().encode(), packed, size(len(packed))
arguments += (ctypes.c_void_p * len(outputs))(*outputs), size(8), 2 * host.STEPS
for _ in sys.stdin:
    times = list(map(int, probe.probe_host_time(*arguments).split()))
    print(numpy.median(numpy.diff(times)) / 1e6, flush=True)
"""


def step_timer(checkout: Path, outputs: str) -> subprocess.Popen:
    paths = {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'benchmarks'}"}
    command = [sys.executable, "-c", STEP_TIMER.format(outputs=outputs)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=checkout, env=os.environ | paths, text=True, **pipes)


def milliseconds(timer: subprocess.Popen) -> float:
    print(file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


if __name__ == "__main__":
    with (
        step_timer(ROOT, "(engine.body, *engine.heads)") as now,
        step_timer(Path(sys.argv[1]).resolve(), "[engine([]) for _ in range(8)]") as released,
    ):
        rounds = [(milliseconds(now), milliseconds(released)) for _ in range(ROUNDS)]
    ours, old = map(statistics.median, zip(*rounds, strict=True))
    table(
        "Host step, ms | At 1411e7d | Ratio", [[f"{ours:.2f}", f"{old:.2f}", f"{ours / old:.2f}"]]
    )
