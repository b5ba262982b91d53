"""The tables and the plot of docs/quantization.md: python benchmarks/quality.py wiki.test.raw [ROW...]"""

import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
from harness import ane_llama, exported, hub, remembered, scratch, table

from ane_llama.checkpoints import LINEARS, open_checkpoint, open_tokenizer
from ane_llama.model.reference import Reference, embed, final_states
from ane_llama.model.scoring import Score
from ane_llama.model.weights import Head, Matrix, read_head, read_weights
from ane_llama.pte.container import read_contents
from ane_llama.quantization.samples import openings, sample
from ane_llama.tokenizers.text import windows

C4W = "--coreml-quantize c4w --seq_length 64"


def ours(model: str, flags: str, text: Path) -> dict:
    path, _ = exported(model, flags)
    own = read_contents(path).signature.quality
    found = ane_llama("eval", "-m", path, "--text", text, "--reference", hub(model))
    return found | {"bytes": path.stat().st_size, "own_kl": own and own.kl}


@cache
def _reference(text: Path) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.tensor(list(islice(windows(text, open_tokenizer(hub("135M")), 512), 16)))
    return ids, final_states(read_weights(open_checkpoint(hub("135M"))), ids)


def _score(logits_of: Callable[[torch.Tensor], torch.Tensor], text: Path) -> dict:
    """The protocol of `ane-llama eval`, for a peer."""
    checkpoint, score = open_checkpoint(hub("135M")), Score()
    head = read_head(checkpoint)
    for ids, states in zip(*_reference(text), strict=True):
        reference = Reference(checkpoint.config).logits(head, states[256:-1])
        score.add(logits_of(ids)[256:-1], targets=ids[257:], reference=reference)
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
    """Its GPTQ, per channel with activation order, on as many of the model's own samples as we use."""
    from coremltools.optimize.torch.layerwise_compression.algorithms import GPTQ, ModuleGPTQConfig

    settings = ModuleGPTQConfig(
        weight_dtype="uint4", granularity="per_channel", use_activation_order_heuristic=True
    )

    def compress(matrix: Matrix, inputs: torch.Tensor) -> Matrix:
        linear = torch.nn.Linear(*reversed(matrix.values.shape), bias=False)
        linear.weight.data = matrix.dense().clone()
        gptq = GPTQ(linear, settings)
        gptq.add_batch(inputs, inputs)
        gptq._inp1, gptq._out1 = (
            inputs[:1],
            linear(inputs[:1]),
        )  # only for its debug message; the head's are 3 GB
        gptq.compress()
        return Matrix(linear.weight.data)

    checkpoint = open_checkpoint(hub("135M"))
    tokens = sample(
        read_weights(checkpoint),
        openings(checkpoint.config, open_tokenizer(hub("135M")), 64, 0),
        256,
        0,
    ).tokens
    reference, weights, layers = Reference(checkpoint.config), read_weights(checkpoint), []
    x = embed(weights.embedding, tokens)
    for layer in weights.layers:
        seen = {}
        reference.layer(layer, x, watch=seen.__setitem__)
        rounded = {name: compress(getattr(layer, name), seen[f"{name}.in"]) for name in LINEARS}
        layers.append(layer.map(lambda name, _, rounded=rounded: rounded[name]))
        x = reference.layer(layers[-1], x)
    gain = weights.head.gain
    head = Head((compress(Matrix(checkpoint.read("head")), reference.norm(x, gain)),), gain)

    def logits_of(ids: torch.Tensor) -> torch.Tensor:
        x = embed(weights.embedding, ids[None])
        for layer in layers:
            x = reference.layer(layer, x)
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
    curves = {
        label: [name for name in found if name.startswith(label)] for label in ("c4w", "lut4")
    }
    for label, names in (curves | {"llama.cpp with an importance matrix": PEERS}).items():
        points = sorted(
            (found[name]["bytes"] / 1e6, found[name]["kl"], name) for name in names if name in found
        )
        axes.plot(
            [point[0] for point in points],
            [point[1] for point in points],
            "s" if names is PEERS else "o-",
            label=label,
        )
        for size, kl, name in points if names is PEERS else ():
            axes.annotate(name, (size, kl), (4, 4), textcoords="offset points", fontsize=8)
    axes.margins(0.1)
    axes.set(
        xlabel="File size, MB", ylabel="KL to float32", title="SmolLM2-135M on WikiText-2", ylim=0
    )
    axes.legend()
    axes.figure.savefig(path, dpi=100)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    found = {
        name: remembered(f"quality-{name}", partial(ROWS[name], Path(sys.argv[1])))
        for name in sys.argv[2:] or ROWS
    }
    rows = []
    for name, row in found.items():
        size = f"{row['bytes'] / 1e6:.1f}" if "bytes" in row else "-"
        rows.append(
            [
                name,
                size,
                f"{row['perplexity']:.2f}",
                f"{row['kl']:.5f}",
                f"{row['top1']:.1%}",
                row.get("own_kl"),
            ]
        )
    table("Method | MB | Perplexity | KL | Top-1 | The export's own KL", rows)
    plot(found, scratch("quality.png"))
