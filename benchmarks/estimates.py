"""The roofline of `--chip` against timings that others published: python benchmarks/estimates.py"""

from harness import table

from ane_llama.analysis.device_cost import estimate, find_chip
from ane_llama.config import ModelConfig, Rope
from ane_llama.pte.signature import Quantization, Signature

# dim, hidden_dim, layers, heads, KV heads, head_dim, vocabulary
MODELS = {
    "Llama 3.2 1B": (2048, 8192, 16, 32, 8, 64, 128256),
    "Llama 3.2 3B": (3072, 8192, 28, 24, 8, 128, 128256),
    "Llama 2 7B": (4096, 11008, 32, 32, 32, 128, 32000),
    "Qwen3-0.6B": (1024, 3072, 28, 16, 8, 128, 151936),
    "Qwen3-1.7B": (2048, 6144, 28, 16, 8, 128, 151936),
    "Qwen3-4B": (2560, 9728, 36, 32, 8, 128, 151936),
    "OPT-1.3B": (
        2048,
        8192 * 2 // 3,
        24,
        32,
        32,
        64,
        50272,
    ),  # two matrices where a Llama has three
}
# Model, weights, rows, cache, chip, ms per call, who published it. For "a short chat" we assume 8 rows and 248 slots.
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


def call_ms(
    model: str, weights: str | None, rows: int, cache: int, chip: str
) -> tuple[float, float]:
    config = ModelConfig(*MODELS[model], 1e-5, Rope(()))
    signature = Signature(
        config, rows, cache, rows + cache, "fp16", "coreml", quantization=Quantization(weights)
    )
    return estimate(signature, find_chip(chip)).call_ms


if __name__ == "__main__":
    lines = []
    for model, weights, rows, cache, chip, published, source in PUBLISHED:
        low, high = call_ms(model, weights, rows, cache, chip)
        miss = max(low / published, published / high) - 1
        cells = [
            f"{low:.1f} to {high:.1f}",
            f"{published:.1f}",
            "yes" if miss <= 0 else f"{miss:.0%} outside",
            source,
        ]
        lines.append([f"{model}, {weights or 'fp16'}", f"{rows}, {cache}", chip, *cells])
    table("Model | Rows, cache | Chip | Estimated ms per call | Published | Inside | Source", lines)
