"""llama.cpp on the same checkpoint.

Needs `pip install llama-cpp-python`, which builds for this CPU, and llama-imatrix and
llama-quantize on the PATH.
"""

import json
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import torch
from harness import hub, interleaved, key, revision, scratch

from ane_llama.checkpoints import open_checkpoint, read_weights
from ane_llama.exporting.options import CALIBRATION_TOKENS
from ane_llama.quantization.samples import openings, sample

GGUF_NAMES = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_output",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
SAMPLES, SAMPLE_TOKENS, CHUNK_TOKENS = 68, 256, 512


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def _write_float(model: str, path: Path) -> None:
    checkpoint = open_checkpoint(hub(model))
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    bpe = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges(bpe["merges"])

    names = {"embedding": "token_embd", "norm": "output_norm"}  # SmolLM2 ties its head
    for layer in range(config["num_hidden_layers"]):
        names |= {
            f"layers.{layer}.{ours}": f"blk.{layer}.{its}" for ours, its in GGUF_NAMES.items()
        }
    for ours, its in names.items():
        writer.add_tensor(f"{its}.weight", interleaved(checkpoint, ours).float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_importance(model: str, source: Path, path: Path) -> None:
    """From as many of the model's own samples as we calibrate on."""
    checkpoint, text = open_checkpoint(hub(model)), path.with_suffix(".txt")
    scripts = openings(checkpoint.config, checkpoint.tokenizer, SAMPLES, 0)
    tokens = sample(read_weights(checkpoint), scripts, SAMPLE_TOKENS, 0).tokens
    text.write_text("\n".join(map(checkpoint.tokenizer.decode, tokens.tolist())))
    files = ["-m", source, "-f", text, "-o", path]
    amount = ["-c", CHUNK_TOKENS, "--chunks", CALIBRATION_TOKENS // CHUNK_TOKENS]
    _run("llama-imatrix", *files, *amount, "--no-ppl", "-t", torch.get_num_threads())


def _quantized(model: str, kind: str, importance: bool) -> Path:
    stem = f"{model}-{key(revision(model), llama_cpp.__version__)}"
    source, matrix = scratch(f"{stem}.gguf"), scratch(f"{stem}-imatrix.gguf")
    path = scratch(f"{stem}-{kind}-imatrix.gguf" if importance else f"{stem}-{kind}.gguf")
    if path.exists():
        return path
    if not source.exists():
        _write_float(model, source)
    if importance and not matrix.exists():
        _write_importance(model, source, matrix)
    flags = ["--imatrix", matrix] if importance else []
    _run("llama-quantize", *flags, source, path, kind)
    return path


def load(
    model: str, kind: str, importance: bool = True, **options: object
) -> tuple[llama_cpp.Llama, Path]:
    path = _quantized(model, kind, importance)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    return llama_cpp.Llama(str(path), n_ctx=1024, verbose=False, **threads, **options), path
