"""How far weights are from the float model, and what to try when that is too far."""

import math

import torch
from torch import Tensor

from ane_llama.model.builder import Builder
from ane_llama.model.linear import WideProducts
from ane_llama.model.mixers.base import Context, SideInputs
from ane_llama.model.reference import Reference, embed
from ane_llama.model.scoring import Score
from ane_llama.model.spec import ModelConfig
from ane_llama.model.static import StaticSublayer
from ane_llama.model.weights import Weights
from ane_llama.progress import track
from ane_llama.pte.signature import Quality, Quantization
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.prose import PROSE

# Between llama.cpp's Q4_0 on a small model (0.2), which people accept, and rounding to nearest (1).
POOR_KL = 0.35
DIVERGED_KL = 1e6  # stands for one that is not finite, which JSON cannot hold
# Many times what fp16 costs a healthy model. KL alone would pass one whose predictions are flat.
FP16_KL, FP16_UPSETS = 0.005, 0.02
_PROSE_TOKENS = 200
_SKIPPED = 8  # as in `eval`, tokens with next to no context are left out
_SCORED_AT_ONCE = 256
FP16_ADVICE = (
    "This model diverges in fp16, most likely through large attention scores. Export with "
    "`dtype=fp32`, which runs on the CPU or GPU and not on the Neural Engine."
)


def _scored_texts(
    config: ModelConfig, samples: Tensor, tokenizer: Tokenizer | None
) -> list[Tensor]:
    """Batches of sequences: three parts prose to one of the model's samples, or samples alone."""
    if tokenizer is None:
        return [samples]
    texts = [tokenizer.with_bos(tokenizer.encode(passage)) for passage in PROSE]
    length = min(_PROSE_TOKENS, config.reach or _PROSE_TOKENS, *map(len, texts))
    return [torch.tensor([text[:length] for text in texts]), samples[: -(-len(samples) // 4)]]


def _scored_states(weights: Weights, texts: list[Tensor]) -> tuple[Tensor, ...]:
    reference = Reference(weights.config, weights.residual_scale)
    batches = [embed(weights.embedding, text) for text in texts]
    sides = [SideInputs(text, weights.table) for text in texts]
    for layer in weights.layers:
        batches = [reference.layer(layer, x, side) for x, side in zip(batches, sides, strict=True)]
    scored = [x[:, min(x.shape[1] // 2, _SKIPPED) :].flatten(0, 1) for x in batches]
    return torch.cat(scored).split(_SCORED_AT_ONCE)


@torch.no_grad()
def measure_quality(
    floats: Weights, weights: Weights, samples: Tensor, tokenizer: Tokenizer | None
) -> Quality:
    """Always on the CPU, so that it also shows a GPU that computed wrongly."""
    texts, score = _scored_texts(weights.config, samples, tokenizer), Score()
    states = [_scored_states(model, texts) for model in track((weights, floats), "Measuring", 2)]
    for ours, exact in zip(*states, strict=True):
        logits = Reference(weights.config, weights.residual_scale).logits(weights.head, ours)
        score.add(logits, reference=Reference(floats.config).logits(floats.head, exact))
    return _quality(score, on_prose=tokenizer is not None)


@torch.no_grad()
def measure_fp16_loss(weights: Weights, tokens: Tensor) -> Quality | None:
    """The static network in fp16 against the same weights in fp32, or None if it loses little.

    The tokens are one sequence, and one step with an empty cache.
    """
    config, scale = weights.config, weights.residual_scale
    reference, builder = (
        Reference(config, scale),
        Builder(config, tokens.shape[1], 0, "fp16", scale),
    )
    exact, side = embed(weights.embedding, tokens), SideInputs(tokens, weights.table)
    ours, given = exact.half(), {}
    for index, layer in enumerate(weights.layers):
        layer = layer.map(lambda _, matrix: matrix.widened())
        exact = reference.layer(layer, exact, side)
        for sublayer in layer.sublayers:
            static = StaticSublayer(sublayer, builder, index)
            context = Context(config, sublayer.vectors, side)
            for tensor in static.ports.inputs:
                if tensor.name not in given:
                    given[tensor.name] = sublayer.mixer.first_input(context, tensor).half()
            with WideProducts():
                ours = static(ours, given)[0]
    logits = reference.logits(weights.head, ours[0].float().nan_to_num(0, 0, 0))
    expected = reference.logits(weights.head, exact[0].nan_to_num(0, 0, 0))
    score = Score().add(logits, reference=expected)
    return (
        None
        if score.kl <= FP16_KL and score.upsets <= FP16_UPSETS
        else _quality(score, on_prose=False)
    )


def _quality(score: Score, on_prose: bool) -> Quality:
    kl = min(score.kl, DIVERGED_KL) if math.isfinite(score.kl) else DIVERGED_KL
    return Quality(round(kl, 5), round(score.top1, 4), score.tokens, on_prose)


def advice(quantization: Quantization) -> str:
    if quantization.linears in (None, "c8w"):
        return "Export with `embedding_quantize=8,0`, or with no quantization."
    if quantization.rounding == "nearest":
        return "Export with `rounding=calibrated`, or with `coreml_quantize=c8w`."
    if quantization.linears == "lut3" or quantization.three_bit:
        return "Three bits are too few for this model. Export with a larger `max_size`, or in lut4."
    return "Export with more `calibration_tokens`, a `max_size` that raises more matrices, or c8w."
