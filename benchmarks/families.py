"""Each newer family at its published widths and vocabulary, through Core ML in fp16.

    python benchmarks/families.py [NAME...]

The weights are random, and there is one layer of each kind. So this checks shapes, sizes and the
Neural Engine's rules, and says nothing about quality.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from harness import CLI, ane_llama, remembered, table, timed

from ane_llama.model.scoring import Score
from ane_llama.pte.container import read_contents
from ane_llama.runtime.engines import open_engine
from ane_llama.runtime.session import Session

FULL, SLIDING = "full_attention", "sliding_attention"
TOKENS = 48
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# By name: the model's type, the sizes above, the vocabulary, the layers, and other settings.
MODELS = {
    "OLMo-3-7B": ("olmo3", (4096, 11008, 32, 32), 100278, [SLIDING, FULL], {}),
    "Ministral-3-3B": ("ministral3", (3072, 9216, 32, 8), 131072, [FULL], {}),
    "gemma-3-270m": (
        "gemma3_text",
        (640, 2048, 4, 1),
        262144,
        [SLIDING, FULL],
        {"sliding_window": 512},
    ),
    "gemma-3-4b": (
        "gemma3_text",
        (2560, 10240, 8, 4),
        262208,
        [SLIDING, FULL],
        {"sliding_window": 1024},
    ),
    "LFM2-2.6B": (
        "lfm2",
        (2048, 10752, 32, 8),
        65536,
        ["conv", FULL],
        {"block_auto_adjust_ff_dim": False},
    ),
    "gemma-4-E2B": (
        "gemma4_text",
        (1536, 6144, 8, 1),
        262144,
        [SLIDING, FULL] * 2,
        {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    ),
    "gemma-4-E4B": (
        "gemma4_text",
        (2560, 10240, 8, 2),
        262144,
        [SLIDING, FULL] * 2,
        {"num_kv_shared_layers": 2, "final_logit_softcapping": 30.0},
    ),
    "Qwen3.5-4B": (
        "qwen3_5_text",
        (2560, 9216, 16, 4),
        248320,
        ["linear_attention", FULL],
        {"tie_word_embeddings": True},
    ),
}


def saved_logits(name: str, folder: Path, ids: torch.Tensor) -> torch.Tensor:
    """Saves a random model in `folder`."""
    model_type, sizes, vocab_size, layers, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(
        model_type,
        **dict(zip(SIZES, sizes, strict=True)),
        vocab_size=vocab_size,
        num_hidden_layers=len(layers),
        layer_types=layers,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    model.save_pretrained(folder)
    return model(ids[None], use_cache=False).logits[0]


def measure(name: str) -> dict:
    ids = torch.randint(4, 60000, (TOKENS,), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        expected, path = saved_logits(name, Path(folder), ids), Path(folder, "model.pte")
        timed([*CLI, "export", "-c", folder, "-n", path, "--no_cache"])
        inspection = ane_llama("inspect", "-m", path)
        signature = read_contents(path).signature
        logits = Session(open_engine(path, signature)).logits(ids.tolist())
    findings = [f"{each['rule']} ({each['severity']})" for each in inspection["findings"]]
    return {
        "pieces": ", ".join(f"{piece['bytes'] / 1e6:.0f}" for piece in inspection["pieces"]),
        "findings": ", ".join(findings) or "none",
        "kl": f"{Score().add(logits, reference=expected).kl:.1g}",
    }


if __name__ == "__main__":
    names = sys.argv[1:] or MODELS
    rows = [[name, *remembered(name, partial(measure, name)).values()] for name in names]
    table("Widths of | Pieces, MB | `inspect` finds | KL from transformers", rows)
