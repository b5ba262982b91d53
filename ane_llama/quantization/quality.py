"""How far quantized weights are from the float model, and what to try when that is too far."""

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.model.reference import Reference, embed, final_states
from ane_llama.model.scoring import Score
from ane_llama.model.weights import Weights, read_head
from ane_llama.progress import track
from ane_llama.pte.signature import Quality, Quantization

# Between llama.cpp's Q4_0 on a small model (0.2), which people accept, and rounding it to nearest (1).
POOR_KL = 0.35


@torch.no_grad()
def measure_quality(checkpoint: Checkpoint, weights: Weights, tokens: Tensor) -> Quality:
    reference, x = Reference(weights.config, weights.residual_scale), embed(weights.embedding, tokens)
    for layer in track(weights.layers, "Measuring", len(weights.layers)):
        x = reference.layer(layer, x)
    score, head = Score(), read_head(checkpoint)
    states = (t.flatten(0, 1).split(256) for t in (x, final_states(checkpoint, tokens)))
    for ours, exact in zip(*states, strict=True):
        score.add(reference.logits(weights.head, ours), reference=Reference(weights.config).logits(head, exact))
    return Quality(round(score.kl, 5), round(score.top1, 4), score.tokens)


def advice(quantization: Quantization) -> str:
    if quantization.linears in (None, "c8w"):
        return "Export with `embedding_quantize=8,0`, or with no quantization."
    if quantization.rounding == "nearest":
        return "Export with `rounding=calibrated`, or with `coreml_quantize=c8w`."
    return "Export with more `calibration_tokens`, a `max_size` that allows some 8-bit matrices, or c8w."
