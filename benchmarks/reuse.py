"""What keeping the weights saves: python benchmarks/reuse.py

Everything is measured afresh, one export after another, in a cache of its own.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import CLI, hub, table, timed

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANE_LLAMA_CACHE"] = scratch
        export = [*CLI, "export", "-c", hub("135M"), "-n", f"{scratch}/m.pte", "--coreml-quantize", "c4w"]
        calibrated = [*export, "--calibration_tokens", "2048"]

        def layers() -> dict[str, int]:
            return {file.name: file.stat().st_mtime_ns for file in Path(scratch).rglob("layer-*")}

        with subprocess.Popen(calibrated) as process:
            while len(layers()) < 15 and process.poll() is None:
                time.sleep(0.5)
            process.kill()
        before = layers()
        resumed = timed(calibrated)["seconds"]
        again = len(before.items() - layers().items())
        second = timed([*calibrated, "--cache_size", 480])["seconds"]
        nearest = timed([*export, "--rounding", "nearest", "--no_cache"])["seconds"]
    rows = [
        [f"Resumed after {len(before)} layers, of which {again} were made again", f"{resumed:.0f}"],
        ["A second shape", f"{second:.0f} ({second / nearest:.2f} times the next)"],
        ["Rounded to nearest, with no cache", f"{nearest:.0f}"],
    ]
    table("SmolLM2-135M in c4w | Seconds", rows)
