"""Export time, memory and graph size beside ExecuTorch's example.

    python benchmarks/export_cost.py [MODEL...]

Each MODEL, such as 360M or 1.7B-Instruct, adds a row with the defaults.
"""

import json
import sys
from pathlib import Path

import torch
from harness import exported, hub, interleaved, remembered, scratch, table, timed

from ane_llama.checkpoints import open_checkpoint
from ane_llama.coreml.lint import lint
from ane_llama.coreml.program import read_programs

NAMES = {name: f"attention.w{name}" for name in "qkvo"} | {
    name: name for name in ("attention_norm", "ffn_norm")
}
NAMES |= {"gate": "feed_forward.w1", "down": "feed_forward.w2", "up": "feed_forward.w3"}


def example(path: Path) -> dict:
    checkpoint = open_checkpoint(hub("135M"))
    config, weights, params = checkpoint.config, scratch("135M.pth"), scratch("135M.params.json")
    names = {"embedding": "tok_embeddings", "norm": "norm", "head": "output"}
    for i in range(config.n_layers):
        names |= {f"layers.{i}.{ours}": f"layers.{i}.{its}" for ours, its in NAMES.items()}
    torch.save(
        {f"{its}.weight": interleaved(checkpoint, ours) for ours, its in names.items()}, weights
    )
    sizes = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps")
    rope = {"rope_theta": 1e5, "use_scaled_rope": False}
    params.write_text(json.dumps({key: getattr(config, key) for key in sizes} | rope))
    flags = "--seq_length 64 --max_seq_length 1024 --coreml-quantize c4w -E 8,0 --use_cache_list"
    module = "executorch.examples.apple.coreml.llama.export"
    return timed(
        [sys.executable, "-m", module, "-n", path, "-c", weights, "-p", params, *flags.split()]
    )


def row(name: str, path: Path, cost: dict) -> list:
    programs = read_programs(path)
    all_pieces = [piece for program in programs for piece in program.pieces]
    ops = [op for piece in all_pieces for op in piece.ops if not op.is_weight]
    rank5 = sum(len(op.outputs[0].shape) > 4 for op in ops)
    pieces = ", ".join(f"{piece.nbytes / 1e6:.0f}" for piece in all_pieces)
    findings = (
        ", ".join(finding.rule for finding in lint(*programs) if finding.severity != "note")
        or "none"
    )
    return [
        name,
        f"{cost['seconds']:.0f}",
        f"{cost['cpu']:.0f}",
        f"{cost['peak'] / 1e9:.2f}",
        pieces,
        len(ops),
        rank5,
        findings,
    ]


if __name__ == "__main__":
    peer, c4w = scratch("example.pte"), "--coreml-quantize c4w --seq_length 64"
    rows = [
        row(
            "ExecuTorch's example, 135M, unsplit",
            peer,
            remembered("example", lambda: example(peer)),
        ),
        row(
            "135M, nearest, unsplit", *exported("135M", f"{c4w} --rounding nearest --max_splits 1")
        ),
        row("135M, defaults", *exported("135M", c4w)),
    ]
    for model in sys.argv[1:]:
        rows.append(row(f"{model}, defaults", *exported(model, "--coreml-quantize c4w")))
    table(
        "Export | Seconds | CPU seconds | Peak GB | Pieces, MB | MIL ops | Of rank 5 | Findings",
        rows,
    )
