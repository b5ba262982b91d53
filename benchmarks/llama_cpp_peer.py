"""llama.cpp on the same checkpoint. Needs `pip install gguf llama-cpp-python`, which builds for this CPU."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
from harness import hub, interleaved, scratch

from ane_llama.checkpoints import open_checkpoint

NAMES = {"attention_norm": "attn_norm", "ffn_norm": "ffn_norm", "o": "attn_output"}
NAMES |= {name: f"attn_{name}" for name in "qkv"} | {name: f"ffn_{name}" for name in ("gate", "up", "down")}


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
    tensors |= {f"layers.{i}.{ours}": f"blk.{i}.{its}" for i in range(config.n_layers) for ours, its in NAMES.items()}
    for ours, its in tensors.items():
        writer.add_tensor(f"{its}.weight", interleaved(checkpoint, ours).float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(model: str, kind: str, **options: object) -> tuple[llama_cpp.Llama, Path]:
    source, path = scratch(f"{model}.gguf"), scratch(f"{model}-{kind}.gguf")
    if not path.exists():
        _write_float(model, source)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
            raise RuntimeError("llama.cpp could not quantize the model")
        source.unlink()
    return llama_cpp.Llama(str(path), n_ctx=1024, n_threads=2, n_threads_batch=2, verbose=False, **options), path
