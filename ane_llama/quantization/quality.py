"""How far quantized weights are from the float model, and what to try when that is too far."""

import torch
from torch import Tensor

from ane_llama.config import ModelConfig, Splitting
from ane_llama.model.reference import Reference, embed
from ane_llama.model.rope import rope_tables
from ane_llama.model.scoring import Score
from ane_llama.model.static import Block, Layers, WideProducts
from ane_llama.model.weights import Weights
from ane_llama.progress import track
from ane_llama.pte.signature import MASKED, Quality, Quantization
from ane_llama.quantization.prose import PROSE
from ane_llama.tokenizers import Tokenizer

# Between llama.cpp's Q4_0 on a small model (0.2), which people accept, and rounding it to nearest (1).
POOR_KL = 0.35
# Many times what fp16 costs a healthy model. KL alone would pass a model whose predictions are flat.
FP16_KL, FP16_UPSETS = 0.005, 0.02
_PROSE_TOKENS, _SKIPPED = 200, 8
FP16_ADVICE = (
    "fp16 loses this model, most likely to large attention scores. Export with `dtype=fp32`, which runs on the CPU or "
    "GPU and not on the Neural Engine."
)


def _scored_texts(
    config: ModelConfig, samples: Tensor, tokenizer: Tokenizer | None
) -> list[Tensor]:
    """Batches of sequences: three parts prose to one of the model's own samples, or samples alone."""
    if tokenizer is None:
        return [samples]
    texts = [tokenizer.with_bos(tokenizer.encode(passage)) for passage in PROSE]
    length = min(_PROSE_TOKENS, config.trained_length or _PROSE_TOKENS, *map(len, texts))
    length = min(length, config.sliding_window or length)
    return [torch.tensor([text[:length] for text in texts]), samples[: -(-len(samples) // 4)]]


@torch.no_grad()
def measure_quality(
    floats: Weights, weights: Weights, samples: Tensor, tokenizer: Tokenizer | None
) -> Quality:
    """Always on the CPU, so that it also shows a GPU that computed wrongly."""
    score, reference = Score(), Reference(weights.config, weights.residual_scale)
    texts, states = _scored_texts(weights.config, samples, tokenizer), []
    for model in track((weights, floats), "Measuring", 2):
        batches = [embed(model.embedding, text) for text in texts]
        for layer in model.layers:
            batches = [
                Reference(model.config, model.residual_scale).layer(layer, x) for x in batches
            ]
        # As in `eval`, tokens with next to no context are left out.
        states.append(
            torch.cat(
                [x[:, min(x.shape[1] // 2, _SKIPPED) :].flatten(0, 1) for x in batches]
            ).split(256)
        )
    for ours, exact in zip(*states, strict=True):
        score.add(
            reference.logits(weights.head, ours),
            reference=Reference(floats.config).logits(floats.head, exact),
        )
    return _quality(score)


@torch.no_grad()
def measure_fp16_loss(weights: Weights, tokens: Tensor) -> Quality | None:
    """The static network in fp16 against the same weights in fp32, on one sequence; None if it loses little."""
    config, rows = weights.config, tokens.shape[1]
    reference, exact = Reference(config, weights.residual_scale), embed(weights.embedding, tokens)
    ours, mask = exact.half(), torch.full((rows, rows), MASKED).triu(1)
    step = [tensor.half() for tensor in (*rope_tables(config.rope, range(rows)), mask)]
    empty = torch.zeros(1, config.n_kv_heads, 0, config.head_dim).half()
    for layer in weights.layers:
        layer = layer.map(lambda _, matrix: matrix.widened())
        exact = reference.layer(layer, exact)
        with WideProducts():
            ours = Layers({0: Block(layer, weights, rows, Splitting(), torch.float16)}, config)(
                ours, *step, empty, empty
            )[0]
    logits, expected = (
        reference.logits(weights.head, x[0].float().nan_to_num(0, 0, 0)) for x in (ours, exact)
    )
    score = Score().add(logits, reference=expected)
    return _quality(score) if score.kl > FP16_KL or score.upsets > FP16_UPSETS else None


def _quality(score: Score) -> Quality:
    return Quality(round(score.kl, 5), round(score.top1, 4), score.tokens)


def advice(quantization: Quantization) -> str:
    if quantization.linears in (None, "c8w"):
        return "Export with `embedding_quantize=8,0`, or with no quantization."
    if quantization.rounding == "nearest":
        return "Export with `rounding=calibrated`, or with `coreml_quantize=c8w`."
    return "Export with more `calibration_tokens`, a `max_size` that raises more matrices, or c8w."
