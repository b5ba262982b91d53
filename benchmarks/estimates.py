"""The roofline of `--chip` against timings that others published: python benchmarks/estimates.py"""

import json

from harness import table

from ane_llama.analysis.device_cost import estimate, find_chip
from ane_llama.pte.signature import Signature

SIZES = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size")
MODELS = {
    "Llama 3.2 1B": (2048, 8192, 16, 32, 8, 64, 128256),
    "Llama 3.2 3B": (3072, 8192, 28, 24, 8, 128, 128256),
    "Llama 2 7B": (4096, 11008, 32, 32, 32, 128, 32000),
    "Qwen3-0.6B": (1024, 3072, 28, 16, 8, 128, 151936),
    "Qwen3-1.7B": (2048, 6144, 28, 16, 8, 128, 151936),
    "Qwen3-4B": (2560, 9728, 36, 32, 8, 128, 151936),
    # Its MLP has two matrices where a Llama's has three.
    "OPT-1.3B": (2048, 8192 * 2 // 3, 24, 32, 32, 64, 50272),
}
# Model, weights, rows, cache, chip, ms per call, and who published it.
# Where a source says only "a short chat", we assume 8 rows and 248 slots.
PUBLISHED = [
    ("Llama 3.2 1B", "c4w", 64, 960, "A17 Pro", 32.55, "ExecuTorch"),
    ("OPT-1.3B", "lut4", 64, 0, "A17 Pro", 14.76, "coremltools"),
    ("OPT-1.3B", None, 64, 0, "A17 Pro", 92.15, "coremltools"),
    ("Llama 2 7B", "lut4", 64, 448, "M1 Max", 1000 / 7.0, "coreml-llm-cli"),
    ("Llama 2 7B", "lut4", 64, 448, "M3 Max", 1000 / 13.9, "coreml-llm-cli"),
    ("Qwen3-4B", "lut4", 1, 1023, "M1", 1000 / 11, "ANEMLL"),
    ("Qwen3-0.6B", "lut4", 8, 248, "A19 Pro", 1000 / 117, "apple-silicon-llm-bench"),
    ("Qwen3-0.6B", "lut4", 8, 1528, "A19 Pro", 1000 / 69.6, "apple-silicon-llm-bench"),
    ("Qwen3-1.7B", "lut4", 8, 248, "A19 Pro", 1000 / 64.8, "apple-silicon-llm-bench"),
    ("Llama 3.2 3B", "lut4", 8, 248, "A19 Pro", 1000 / 24.2, "apple-silicon-llm-bench"),
]


def signature_of(model: str, weights: str | None, rows: int, cache: int) -> Signature:
    """In format 1, which derives a Llama's tensors from its sizes and needs no weights."""
    config = dict(zip(SIZES, MODELS[model], strict=True))
    rope = {"frequencies": [0] * (config["head_dim"] // 2)}
    stored = {
        "format_version": 1,
        "config": config | {"norm_eps": 1e-5, "rope": rope},
        "seq_length": rows,
        "cache_size": max(cache, 1),
        "max_seq_length": rows + cache,
        "dtype": "fp16",
        "backend": "coreml",
        "logit_parts": [config["vocab_size"]],
        "quantization": {"linears": weights},
    }
    return Signature.from_json(json.dumps(stored))


def call_ms(
    model: str, weights: str | None, rows: int, cache: int, chip: str
) -> tuple[float, float]:
    return estimate(signature_of(model, weights, rows, cache), find_chip(chip)).call_ms


def main() -> None:
    lines = []
    for model, weights, rows, cache, chip, published, source in PUBLISHED:
        low, high = call_ms(model, weights, rows, cache, chip)
        miss = max(low / published, published / high) - 1
        inside = "yes" if miss <= 0 else f"{miss:.0%} outside"
        case = [f"{model}, {weights or 'fp16'}", f"{rows}, {cache}", chip]
        lines.append([*case, f"{low:.1f} to {high:.1f}", f"{published:.1f}", inside, source])
    table("Model | Rows, cache | Chip | Estimated ms per call | Published | Inside | Source", lines)


if __name__ == "__main__":
    main()
