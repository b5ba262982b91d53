"""The tables and the plot of docs/quantization.md.

python benchmarks/quality.py wiki.test.raw [ROW...]
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
from harness import ane_llama, exported, hub, remembered, revision, scratch, table

from ane_llama.checkpoints import open_checkpoint, open_tokenizer, read_head, read_weights
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.reference import Reference, embed, final_states
from ane_llama.model.scoring import Score
from ane_llama.model.weights import Head
from ane_llama.pte.container import read_contents
from ane_llama.quantization.samples import openings, sample
from ane_llama.tokenizers.text import windows

C4W = "--coreml-quantize c4w --seq_length 64"
WINDOWS, WINDOW_SIZE = 16, 512  # as `ane-llama eval` has them
HALF = WINDOW_SIZE // 2
SAMPLES, SAMPLE_TOKENS = 64, 256


def ours(model: str, flags: str, text: Path) -> dict:
    path, _ = exported(model, flags)
    own = read_contents(path).signature.quality
    found = ane_llama("eval", "-m", path, "--text", text, "--reference", hub(model))
    return found | {"bytes": path.stat().st_size, "own_kl": own and own.kl}


@cache
def _reference(text: Path) -> tuple[torch.Tensor, torch.Tensor]:
    every_window = windows(text, open_tokenizer(hub("135M")), WINDOW_SIZE)
    ids = torch.tensor(list(islice(every_window, WINDOWS)))
    return ids, final_states(read_weights(open_checkpoint(hub("135M"))), ids)


def _score(logits_of: Callable[[torch.Tensor], torch.Tensor], text: Path) -> dict:
    """The protocol of `ane-llama eval`, for a peer."""
    checkpoint, score = open_checkpoint(hub("135M")), Score()
    head = read_head(checkpoint)
    for ids, states in zip(*_reference(text), strict=True):
        reference = Reference(checkpoint.config).logits(head, states[HALF:-1])
        score.add(logits_of(ids)[HALF:-1], targets=ids[HALF + 1 :], reference=reference)
    return {"perplexity": score.perplexity, "kl": score.kl, "top1": score.top1}


def llama_cpp(kind: str, text: Path) -> dict:
    from llama_cpp_peer import load

    model, path = load("135M", kind, logits_all=True)

    def logits_of(ids: torch.Tensor) -> torch.Tensor:
        model.reset()
        model.eval(ids.tolist())
        return torch.tensor(model.scores[: len(ids)])

    return _score(logits_of, text) | {"bytes": path.stat().st_size}


def coremltools_gptq(text: Path) -> dict:
    """Its GPTQ, per channel with activation order, on as many samples as we use."""
    from coremltools.optimize.torch.layerwise_compression.algorithms import GPTQ, ModuleGPTQConfig

    settings = ModuleGPTQConfig(
        weight_dtype="uint4", granularity="per_channel", use_activation_order_heuristic=True
    )

    def compress(matrix: Matrix, inputs: torch.Tensor) -> Matrix:
        linear = torch.nn.Linear(*reversed(matrix.values.shape), bias=False)
        linear.weight.data = matrix.dense().clone()
        gptq = GPTQ(linear, settings)
        gptq.add_batch(inputs, inputs)
        # It keeps these only for a debug message, and the head's would take 3 GB.
        gptq._inp1, gptq._out1 = inputs[:1], linear(inputs[:1])
        gptq.compress()
        return Matrix(linear.weight.data)

    checkpoint = open_checkpoint(hub("135M"))
    reference, weights = Reference(checkpoint.config), read_weights(checkpoint)
    scripts = openings(checkpoint.config, checkpoint.tokenizer, SAMPLES, 0)
    tokens = sample(weights, scripts, SAMPLE_TOKENS, 0).tokens
    layers = []
    x, side = embed(weights.embedding, tokens), SideInputs(tokens)
    for layer in weights.layers:
        seen, stream = {}, x
        for sublayer in layer.sublayers:
            stream = reference.sublayer(sublayer, stream, side, seen.__setitem__)
        rounded = {name: compress(m, seen[f"{name}.in"]) for name, m in layer.matrices.items()}
        layers.append(layer.map(lambda name, _, rounded=rounded: rounded[name]))
        x = reference.layer(layers[-1], x, side)
    gain = weights.head.gain
    head = Head((compress(Matrix(checkpoint.read("head")), reference.norm(x, gain)),), gain)

    def logits_of(ids: torch.Tensor) -> torch.Tensor:
        x = embed(weights.embedding, ids[None])
        for layer in layers:
            x = reference.layer(layer, x, SideInputs(ids[None]))
        return reference.logits(head, x[0])

    return _score(logits_of, text)


PEERS = ("Q3_K_M", "Q4_0", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M")
LUT4 = C4W.replace("c4w", "lut4")
ROWS = {
    "fp16": partial(ours, "135M", "--seq_length 64"),
    "c4w": partial(ours, "135M", C4W),
    "c4w-105": partial(ours, "135M", f"{C4W} --max_size 105"),
    "c4w-small": partial(ours, "135M", f"{C4W} -E 4,0"),
    "lut4": partial(ours, "135M", LUT4),
    "lut4-105": partial(ours, "135M", f"{LUT4} --max_size 105"),
    "zero_points": partial(ours, "135M", f"{C4W} --zero_points"),
    "nearest": partial(ours, "135M", f"{C4W} --rounding nearest --max_splits 1"),
    "coremltools": coremltools_gptq,
    **{kind: partial(llama_cpp, kind) for kind in PEERS},
    "granite": partial(ours, "granite", C4W),
}


def plot(found: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 4), layout="constrained").subplots()

    def draw(label: str, names: list[str], style: str) -> None:
        names = sorted(names, key=points.get)
        sizes, kls = ([points[name][axis] for name in names] for axis in (0, 1))
        axes.plot(sizes, kls, style, label=label)

    points = {
        name: (row["bytes"] / 1e6, row["kl"]) for name, row in found.items() if "bytes" in row
    }
    for form in ("c4w", "lut4"):
        draw(form, [name for name in points if name.startswith(form)], "o-")
    peers = [name for name in points if name in PEERS]
    draw("llama.cpp with an importance matrix", peers, "s")
    for name in peers:
        axes.annotate(name, points[name], (4, 4), textcoords="offset points", fontsize=8)
    axes.margins(0.1)
    axes.set(xlabel="File size, MB", ylabel="KL to float32", ylim=0)
    axes.set_title("SmolLM2-135M on WikiText-2")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def measured(name: str, text: Path) -> dict:
    model = "granite" if name == "granite" else "135M"
    return remembered(f"quality-{name}", partial(ROWS[name], text), revision(model))


@torch.no_grad()
def main(text: Path, names: list[str]) -> None:
    found = {name: measured(name, text) for name in names or ROWS}
    lines = []
    for name, row in found.items():
        size = f"{row['bytes'] / 1e6:.1f}" if "bytes" in row else "-"
        scores = [f"{row['perplexity']:.2f}", f"{row['kl']:.5f}", f"{row['top1']:.1%}"]
        lines.append([name, size, *scores, row.get("own_kl")])
    table("Method | MB | Perplexity | KL | Top-1 | The export's own KL", lines)
    plot(found, scratch("quality.png"))
    print(f"The plot is in {scratch('quality.png')}.", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
