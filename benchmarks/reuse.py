"""A second shape against the quickest export from scratch: python benchmarks/reuse.py

The first export is `make demo`'s, so its weights may be in the cache already.
"""

from harness import CLI, hub, scratch, table, timed

if __name__ == "__main__":
    paths = ["-c", hub("135M-Instruct"), "-n", scratch("reuse.pte")]
    export = [*CLI, "export", *paths, "--coreml-quantize", "c4w"]
    timed([*export, "--calibration_tokens", 2048])
    second = timed([*export, "--calibration_tokens", 2048, "--cache_size", 480])
    nearest = timed([*export, "--rounding", "nearest", "--no_cache"])
    rows = [
        [key, f"{second[key]:.0f}", f"{nearest[key]:.0f}", f"{second[key] / nearest[key]:.2f}"]
        for key in ("seconds", "cpu")
    ]
    table("Time | A second shape | Rounded to nearest, with no cache | Ratio", rows)
