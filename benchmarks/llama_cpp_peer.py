"""llama.cpp on the same checkpoint.

Needs `pip install llama-cpp-python`, which builds for this CPU, and llama-imatrix and llama-quantize on the PATH.
"""

import json
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import torch
from harness import hub, interleaved, scratch

from ane_llama.checkpoints import open_checkpoint
from ane_llama.exporting.options import CALIBRATION_TOKENS
from ane_llama.model.weights import read_weights
from ane_llama.quantization.samples import openings, sample

NAMES = {"attention_norm": "attn_norm", "ffn_norm": "ffn_norm", "o": "attn_output"}
NAMES |= {name: f"attn_{name}" for name in "qkv"} | {
    name: f"ffn_{name}" for name in ("gate", "up", "down")
}


def _write_float(model: str, path: Path) -> None:
    checkpoint = open_checkpoint(hub(model))
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.trained_length)
    writer.add_embedding_length(config.dim)
    writer.add_feed_forward_length(config.hidden_dim)
    writer.add_block_count(config.n_layers)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope.frequencies[1] ** (-config.head_dim / 2))
    bpe = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges(bpe["merges"])
    tensors = {"embedding": "token_embd", "norm": "output_norm"}  # SmolLM2 ties its head
    tensors |= {
        f"layers.{i}.{ours}": f"blk.{i}.{its}"
        for i in range(config.n_layers)
        for ours, its in NAMES.items()
    }
    for ours, its in tensors.items():
        writer.add_tensor(f"{its}.weight", interleaved(checkpoint, ours).float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_importance(model: str, source: Path, path: Path) -> None:
    """From as many of the model's own samples as we calibrate on."""
    checkpoint, text = open_checkpoint(hub(model)), scratch(f"{model}-samples.txt")
    scripts = openings(checkpoint.config, checkpoint.tokenizer, 68, 0)
    tokens = sample(read_weights(checkpoint), scripts, 256, 0).tokens
    text.write_text("\n".join(map(checkpoint.tokenizer.decode, tokens.tolist())))
    flags = [
        "-c",
        "512",
        "--chunks",
        str(CALIBRATION_TOKENS // 512),
        "--no-ppl",
        "-t",
        str(torch.get_num_threads()),
    ]
    subprocess.run(
        ["llama-imatrix", "-m", source, "-f", text, "-o", path, *flags],
        check=True,
        capture_output=True,
    )


def load(
    model: str, kind: str, importance: bool = True, **options: object
) -> tuple[llama_cpp.Llama, Path]:
    source, matrix = scratch(f"{model}.gguf"), scratch(f"{model}-imatrix.gguf")
    if not (path := scratch(f"{model}-{kind}{'-imatrix' * importance}.gguf")).exists():
        if not source.exists():
            _write_float(model, source)
        if importance and not matrix.exists():
            _write_importance(model, source, matrix)
        flags = ["--imatrix", matrix] * importance
        subprocess.run(
            ["llama-quantize", *flags, source, path, kind], check=True, capture_output=True
        )
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    return llama_cpp.Llama(str(path), n_ctx=1024, verbose=False, **threads, **options), path
