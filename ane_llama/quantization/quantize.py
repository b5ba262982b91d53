"""From a checkpoint to the weights that are exported. This is the slow half of an export, and it needs no shapes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, fingerprint
from ane_llama.errors import AneLlamaError
from ane_llama.model.scoring import wrong_qk_order
from ane_llama.model.weights import DTYPES, Head, Matrix, Weights, read_head, stack
from ane_llama.progress import track
from ane_llama.pte.ngram_table import most_bytes, pack_ngram_table
from ane_llama.pte.signature import Quality, Quantization
from ane_llama.quantization.budget import Budget, matrix_shapes
from ane_llama.quantization.calibration import Calibration
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.quality import measure_fp16_loss, measure_quality
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.samples import fixed, openings, sample
from ane_llama.quantization.sensitivity import measure_sensitivity
from ane_llama.quantization.transforms import FloatWeights, Headroom, Rotation
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.text import PASSAGE, file_ids

log = logging.getLogger(__name__)

_HELD_OUT_TOKENS = 1024


@dataclass(frozen=True)
class Quantized:
    """The weights, and all else that a .pte takes from the checkpoint."""

    weights: Weights
    dtype: str
    quantization: Quantization
    quality: Quality | None
    fp16_loss: Quality | None
    fingerprint: tuple[float, ...]
    stop_ids: tuple[int, ...]
    tokenizer: bytes | None
    ngram_table: bytes


def quantize(checkpoint: Checkpoint, recipe: Recipe) -> Quantized:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    recipe.check_groups(config)
    packed = tokenizer.pack() if tokenizer else None
    # Sampling is quick only with many sequences at once, so fewer tokens make shorter sequences.
    length = min(
        max(recipe.calibration_tokens // 64, 64), config.trained_length or 256, config.sliding_window or 256, 256
    )
    count, held_out = -(-recipe.calibration_tokens // length), -(-_HELD_OUT_TOKENS // length)
    text = _read_text(recipe.calibration, tokenizer, count, length) if recipe.calibration else []
    budget = Budget.of(config, recipe, most_bytes((count + held_out) * length, config.vocab_size) + len(packed or b""))

    log.info("Exporting %s", checkpoint.description)
    if tokenizer is None:
        log.info("The .pte will carry no tokenizer, so running it will need `tokenizer`.")
    elif problem := wrong_qk_order(checkpoint, tokenizer.encode_prompt(PASSAGE)):
        log.warning("%s", problem)
    scripts = [*map(fixed, text), *openings(config, tokenizer, count + held_out - len(text), recipe.seed)]
    samples = sample(checkpoint, scripts, length, recipe.seed)
    ngram_table = pack_ngram_table(samples.tokens, samples.top_ids, samples.top_logits, checkpoint.read("embedding"))

    headroom = Headroom(samples.peaks) if recipe.dtype == "fp16" else None
    floats = FloatWeights(checkpoint, headroom, Rotation.random(config, recipe.seed) if count else None)
    weights, raised = round_weights(floats, recipe, samples.tokens[:count], budget)
    quantized = recipe.linears or recipe.embedding
    return Quantized(
        weights,
        recipe.dtype,
        Quantization(recipe.linears, recipe.group_size, recipe.embedding, recipe.rounding, count * length, raised),
        measure_quality(checkpoint, weights, samples.tokens[count:]) if quantized else None,
        measure_fp16_loss(weights, samples.tokens[count:].reshape(1, -1)[:, :256]) if headroom else None,
        fingerprint(checkpoint),
        tuple(sorted({*config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())})),
        packed,
        ngram_table,
    )


def _read_text(path: Path, tokenizer: Tokenizer | None, count: int, length: int) -> list[list[int]]:
    if tokenizer is None:
        raise AneLlamaError("`calibration` needs a tokenizer to read the text. Name one with `tokenizer`.")
    bos = tokenizer.with_bos([])
    step = length - len(bos)
    ids = list(islice(file_ids(path, tokenizer), count * step))
    if len(ids) < step:
        raise AneLlamaError(f"{path} has {len(ids)} tokens, and calibration needs {step}. Give a longer text.")
    if len(ids) < count * step:
        made_up = "%s has only %d tokens; the model's own samples make up the %d for calibration."
        log.warning(made_up, path, len(ids), count * length)
    return [bos + ids[i : i + step] for i in range(0, len(ids), step)]


def _narrow(name: str, dtype: str, matrix: Matrix) -> Matrix:
    values = matrix.values.to(DTYPES[dtype])
    if not torch.stack(values.aminmax()).isfinite().all():
        raise AneLlamaError(f"{name} outgrows fp16 once its norm's weight is folded in. Use `dtype=fp32`.")
    return replace(matrix, values=values)


def round_weights(
    floats: FloatWeights, recipe: Recipe, tokens: Tensor, budget: Budget
) -> tuple[Weights, tuple[str, ...]]:
    """Left float, rounded to nearest, or calibrated on `tokens`; and the matrices that the budget raised to 8 bits."""
    config = floats.checkpoint.config
    raised: tuple[str, ...] = ()
    table = (
        Grid(*recipe.embedding_format).nearest if recipe.embedding else partial(_narrow, "the embedding", recipe.dtype)
    )
    embedding, grid = stack([table(block) for block in floats.embedding_blocks()]), Grid(*recipe.linear_format)

    def indices(label: str) -> Iterable[int]:
        return track(range(config.n_layers), label, config.n_layers)

    if recipe.linears is None:
        layers = [
            floats.layer(i).folded().map(lambda name, matrix: _narrow(f"a layer's {name}", recipe.dtype, matrix))
            for i in indices("Preparing")
        ]
        head = Head(tuple(_narrow("the head", recipe.dtype, block) for block in floats.head_blocks()), None)
    elif recipe.rounding == "nearest":
        # The norms' gains stay ops of their own: folded in, they would crowd out the small weights.
        layers = [floats.layer(i).map(lambda _, matrix: grid.nearest(matrix)) for i in indices("Rounding")]
        head = read_head(floats.checkpoint)
        head = Head(tuple(map(grid.nearest, head.blocks)), head.gain)
    else:
        # An odd stride meets both the plain samples and the dialogues, which alternate.
        sensitivity = measure_sensitivity(floats, tokens[:: 7 if len(tokens) > 14 else 1], recipe.seed)
        shapes = matrix_shapes(config)
        raised = tuple(budget.choose(shapes, sensitivity.costs))
        grids = dict.fromkeys(shapes, grid) | dict.fromkeys(raised, Grid(8))
        calibration = Calibration(floats, embedding, tokens, sensitivity, grids)
        layers = [calibration.layer(i) for i in indices("Quantizing")]
        head = calibration.head()
    return Weights(config, embedding, tuple(layers), head, floats.reference.residual_scale), raised
