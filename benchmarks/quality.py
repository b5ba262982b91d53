"""Quality against bytes: the table and the plot of docs/quantization.md.

    python benchmarks/quality.py wiki.test.raw [MODEL...]

A MODEL is 135M, granite, olmo or 1.7B-Instruct.
"""

import sys
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from harness import hub, remembered, revision, scratch, table, with_weights
from quality_peers import coremltools_gptq, llama_cpp
from quality_plot import plot
from scored_texts import LARGER, SMALLER, in_float32, scores, texts

from ane_llama.model.weights import Weights
from ane_llama.quantization.store import open_source, weights_of

RIVALS = {"IQ3_XS": "lut3", "IQ4_XS": "lut4", "Q4_K_M": "lut4"}  # ours, at each peer's size
FLOAT_BITS = 16


def bytes_per_call(weights: Weights) -> int:
    """Of every matrix but the embedding, as for the peer."""
    head = weights.head
    in_layers = (matrix for layer in weights.layers for matrix in layer.matrices.values())
    matrices = chain(in_layers, filter(None, (*head.blocks, head.whitening)))
    return sum(matrix.stored_bytes(FLOAT_BITS) for matrix in matrices)


def scored(model: str, path: Path, folder: Path, prose: Path) -> dict:
    weights = weights_of(open_source(folder))
    sizes = {"bytes": path.stat().st_size, "per_call": bytes_per_call(weights)}
    return sizes | scores(model, prose, in_float32(weights))


def _ours(model: str, flags: str, prose: Path) -> dict:
    return scored(model, *with_weights(model, f"--coreml-quantize {flags}"), prose)


def ours(model: str, flags: str, prose: Path) -> dict:
    measure = partial(_ours, model, flags, prose)
    return remembered(f"quality-{model}", measure, revision(model), texts(model, prose))


def rows_of(model: str, prose: Path) -> dict[str, dict]:
    rows = {"c4w": ours(model, "c4w", prose)}
    for kind, form in RIVALS.items():
        if form == "lut3" and model in SMALLER:
            continue
        rows[kind] = llama_cpp(model, kind, prose)
        flags = f"{form} --max_size {rows[kind]['bytes'] // 10**5 / 10}"
        rows[f"{form} at {kind}'s size"] = ours(model, flags, prose)
    if model == "135M":
        rows["c4w, rounded to nearest"] = ours(model, "c4w --rounding nearest", prose)
        rows["coremltools' GPTQ"] = coremltools_gptq(model, prose)
    return rows


def _line(name: str, row: dict) -> list[str]:
    sizes = [f"{row[key] / 1e6:.1f}" if key in row else "" for key in ("bytes", "per_call")]
    losses = [f"{row[kind]['kl']:.3f}" if kind in row else "" for kind in ("prose", "chat")]
    return [name, *sizes, *losses]


def report(found: dict[str, dict[str, dict]]) -> None:
    lines = []
    for model, rows in found.items():
        lines.append([f"**{hub(model).split('/')[1]}**", "", "", "", ""])
        lines += [_line(name, row) for name, row in rows.items()]
    table("Weights | File, MB | MB per call | KL, prose | KL, chat", lines)
    plot(found, scratch("quality.png"))
    print(f"The plot is in {scratch('quality.png')}.", file=sys.stderr)


@torch.no_grad()
def main(prose: Path, models: list[str]) -> None:
    report({model: rows_of(model, prose) for model in models or SMALLER + LARGER})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
