"""Weights that need no calibration: floats, rounded to nearest, or with their trained integers."""

from dataclasses import replace

import torch

from ane_llama.checkpoints import read_head
from ane_llama.errors import AneLlamaError
from ane_llama.model.matrix import DTYPES, Matrix, stack
from ane_llama.model.weights import Head, Layer
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.trained import kept, with_own_integers
from ane_llama.quantization.transforms import FloatWeights


def _narrow(what: str, dtype: str, matrix: Matrix) -> Matrix:
    values = matrix.values.to(DTYPES[dtype])
    if not torch.stack(values.aminmax()).isfinite().all():
        raise AneLlamaError(
            f"{what} outgrows fp16 once its norm's weight is folded in. Use `dtype=fp32`."
        )
    return replace(matrix, values=values)


def uncalibrated_layer(
    floats: FloatWeights, recipe: Recipe, index: int, keep_integers: bool = False
) -> Layer:
    layer, scheme = floats.layer(index), recipe.linears
    if scheme is None:
        return layer.folded().map(lambda name, m: _narrow(f"a layer's {name}", recipe.dtype, m))
    # The norms' gains stay ops of their own: folded in, they would crowd out the small weights.
    rounded = kept if keep_integers else nearest
    in_floats = [name for sublayer in layer.sublayers for name in sublayer.mixer.float_readers]
    return layer.map(lambda name, m: m if name in in_floats else rounded(m, scheme))


def uncalibrated_head(floats: FloatWeights, recipe: Recipe) -> Head:
    if recipe.linears is None:
        blocks = (_narrow("the head", recipe.dtype, block) for block in floats.head_blocks())
        return Head(tuple(blocks), None)
    head = read_head(floats.checkpoint)
    return Head(tuple(nearest(block, recipe.linears) for block in head.blocks), head.gain)


def uncalibrated_embedding(
    floats: FloatWeights, recipe: Recipe, keep_integers: bool = False
) -> Matrix:
    blocks, scheme = floats.embedding_blocks(), recipe.embedding
    if scheme is None:
        return stack([_narrow("the embedding", recipe.dtype, block) for block in blocks])
    if not keep_integers:
        return stack([nearest(block, scheme) for block in blocks])
    scheme = replace(scheme, zero_points=False)
    return stack([with_own_integers(block, scheme) or nearest(block, scheme) for block in blocks])
