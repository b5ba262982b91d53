"""What the runner costs an app, beside the released one, and Swift beside the C++ command.

make native-tests; python benchmarks/app.py opening OLD_CHECKOUT TOKENIZER...
make native; python benchmarks/app.py swift MODEL.pte

OLD_CHECKOUT is commit 1411e7d after `make native-tests`. MODEL.pte is a chat model for XNNPACK.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import CLI, ROOT, table

from ane_llama.pte.container import read_contents
from ane_llama.tokenizers import load_tokenizer

ROUNDS = 7
FP32_BYTES = 4
TOKENS = 128
PROMPT = "Write a long story about a lighthouse keeper."
# The probe's engine loads nothing, so this leaves out ExecuTorch's own load.
OPENING = """
import ctypes, sys, time
library = ctypes.CDLL(sys.argv[1])
start = time.process_time()
assert library.ane_llama_open(sys.argv[2].encode(), ctypes.byref(ctypes.c_void_p())) == 0
print(time.process_time() - start)
"""
MANIFEST = """// swift-tools-version: 6.0
import PackageDescription
let library = Target.Dependency.product(name: "AneLlama", package: "ane-llama")
let package = Package(
  name: "Outside", platforms: [.macOS(.v15)],
  dependencies: [.package(url: "file://%s", branch: "measured")],
  targets: ["ExampleApp", "TimingApp"].map { .executableTarget(name: $0, dependencies: [library]) })
"""
TIMING = """import AneLlama
import Foundation
let model = try await LanguageModel(contentsOf: URL(filePath: CommandLine.arguments[1]))
let options = GenerationOptions(temperature: 0, maxTokens: Int(CommandLine.arguments[3]))
let chat = ChatSession(model, options: options)
for try await text in chat.streamResponse(to: CommandLine.arguments[2]) {
  FileHandle.standardOutput.write(Data(text.utf8))
}
print()
"""


def output(*words: Any, **options: Any) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"failed: {words}\n{done.stdout}{done.stderr}")
    return done.stdout


def files_with(tokenizer: Path, old: Path, folder: Path) -> tuple[Path, Path]:
    """One small network with that vocabulary, in the old format and in today's."""
    import transformers  # which is slow, and only this needs

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vocab_size = load_tokenizer(tokenizer).vocab_size
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    flags = ["--backend=xnnpack", "--coreml-quantize=c8w", "--seq_length=5", "--cache_size=512"]
    before, after = folder / "old.pte", folder / "new.pte"
    output(*CLI, "export", "-c", folder, "-t", tokenizer, "-n", before, *flags, cwd=old)
    output(*CLI, "upgrade", "-m", before, "-n", after)
    return before, after


def spare_megabytes(build: Path, path: Path, prompt: str = PROMPT, n_steps: int = 100) -> float:
    """GNU time measures it: a child of this process would start with our own peak."""
    flags = ["--prompt", prompt * 8, f"--n_steps={n_steps}", "--max_seq_length=999", "--seed=0"]
    with tempfile.NamedTemporaryFile() as notes:
        output("time", "-f", "%M", "-o", notes.name, build / "ane-llama-run", "-m", path, *flags)
        peak = 1024 * int(notes.read())
    inputs = read_contents(path).signature.interface.step.inputs
    caches = sum(FP32_BYTES * np.prod(tensor.shape) for tensor in inputs if tensor.role == "state")
    return (peak - path.stat().st_size - caches) / 1e6


def opening(old: Path, tokenizers: list[Path], folder: Path) -> None:
    rows = []
    for tokenizer in tokenizers:
        builds = (old / "native/build", ROOT / "native/build")
        sides = list(zip(builds, files_with(tokenizer, old, folder), strict=True))
        script = (sys.executable, "-c", OPENING)
        seconds = [
            [float(output(*script, build / "probe/libprobe.so", path)) for build, path in sides]
            for _ in range(ROUNDS)
        ]
        figures = {
            "Opening, CPU ms": 1000 * np.median(seconds, axis=0),
            "Memory over the file and the caches, MB": [
                spare_megabytes(build, path) for build, path in sides
            ],
            "File, MB": [path.stat().st_size / 1e6 for _, path in sides],
        }
        for name, (before, after) in figures.items():
            rows.append(
                [tokenizer.name, name, f"{before:.1f}", f"{after:.1f}", f"{after / before:.3f}"]
            )
    table("Tokenizer | Measure | 1411e7d | Now | Ratio", rows)


def outside_package(folder: Path) -> Path:
    """It depends on this checkout's last commit by a git URL. Returns its products' folder."""
    output("git", "init", "--bare", folder / "ane-llama")
    output("git", "push", folder / "ane-llama", "HEAD:refs/heads/measured", cwd=ROOT)
    sources = {"Example": (ROOT / "swift/Example/main.swift").read_text(), "Timing": TIMING}
    for name, text in sources.items():
        (folder / f"Sources/{name}App").mkdir(parents=True)
        (folder / f"Sources/{name}App/main.swift").write_text(text)
    (folder / "Package.swift").write_text(MANIFEST % (folder / "ane-llama"))
    wheel = {"ANE_LLAMA_EXECUTORCH": f"{sysconfig.get_path('purelib')}/executorch"}
    output("swift", "build", "-c", "release", "-j", 1, cwd=folder, env=os.environ | wheel)
    return folder / ".build/release"


def cpu_seconds(*words: Any) -> tuple[float, str]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    text = output(*words)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, text


def swift(path: Path, folder: Path) -> None:
    products = outside_package(folder)
    print(output(products / "ExampleApp", path), flush=True)
    runner = [ROOT / "native/build/ane-llama-run", "-m", path, "--chat", "--temperature=0"]
    runner += ["--prompt", PROMPT, "--n_steps"]
    tokens = len(json.loads(output(*runner, TOKENS, "--json"))["token_ids"])
    os.sched_setaffinity(0, {0})  # or threads that wait for each other would count
    rounds = []
    for _ in range(ROUNDS):
        sides = (runner, [products / "TimingApp", path, PROMPT])
        # Less a run of one token, which has the load and the prompt.
        runs = [(cpu_seconds(*side, TOKENS), cpu_seconds(*side, 1)) for side in sides]
        assert len({text for (_, text), _ in runs}) == 1
        rounds.append([1000 * (whole - start) / (tokens - 1) for (whole, _), (start, _) in runs])
    ratios = sorted(ours / theirs for theirs, ours in rounds)
    times = [f"{value:.2f}" for value in np.median(rounds, axis=0)]
    ratio = f"{statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
    table("CPU ms per token: C++ | Swift | Ratio", [[*times, ratio]])


if __name__ == "__main__":
    first, *others = (Path(word).resolve() for word in sys.argv[2:])
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "opening":
            opening(first, others, Path(scratch))
        else:
            swift(first, Path(scratch))
