"""A checkpoint as llama.cpp's own tools convert and quantize it.

$LLAMA_CPP names a checkout of llama.cpp that is built in `build`.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
from harness import hub, key, lasting, revision
from own_texts import calibration_samples

from ane_llama.checkpoints import open_checkpoint
from ane_llama.exporting.options import CALIBRATION_TOKENS

CHUNK_TOKENS = 512


def checkout() -> Path:
    if "LLAMA_CPP" not in os.environ:
        sys.exit("Name a built checkout of llama.cpp in LLAMA_CPP.")
    return Path(os.environ["LLAMA_CPP"])


def version() -> str:
    return key(checkout() / "include/llama.h", checkout() / "ggml/src/ggml-quants.c")


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(f"failed: {command}\n{done.stderr[-2000:]}")


def _file(model: str, kind: str) -> Path:
    return lasting(f"{model}-{key(revision(model), version())}-{kind}.gguf")


def _unfinished(path: Path) -> Path:
    return path.with_suffix(".partial.gguf")


def _float_file(model: str) -> Path:
    path = _file(model, "BF16")
    if not path.exists():
        converter, folder = (
            checkout() / "convert_hf_to_gguf.py",
            open_checkpoint(hub(model)).folder,
        )
        _run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", _unfinished(path))
        _unfinished(path).rename(path)
    return path


def _importance_matrix(model: str) -> Path:
    """From as many of the model's own samples as we calibrate on."""
    path = _file(model, "imatrix")
    if not path.exists():
        tokenizer, text = open_checkpoint(hub(model)).tokenizer, path.with_suffix(".txt")
        text.write_text("\n".join(map(tokenizer.spelled, calibration_samples(model))))
        files = ["-m", _float_file(model), "-f", text, "--parse-special", "-o", _unfinished(path)]
        amount = ["-c", CHUNK_TOKENS, "--chunks", CALIBRATION_TOKENS // CHUNK_TOKENS, "--no-ppl"]
        _run(checkout() / "build/bin/llama-imatrix", *files, *amount, "-t", torch.get_num_threads())
        _unfinished(path).rename(path)
    return path


def quantized(model: str, kind: str, importance: bool = True) -> Path:
    path = _file(model, f"{kind}-imatrix" if importance else kind)
    if not path.exists():
        flags = ["--imatrix", _importance_matrix(model)] if importance else []
        files = [_float_file(model), _unfinished(path)]
        _run(checkout() / "build/bin/llama-quantize", *flags, *files, kind, torch.get_num_threads())
        _unfinished(path).rename(path)
    return path
