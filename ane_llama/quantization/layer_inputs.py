"""Rounding the per-layer embeddings, a block of tokens at a time."""

import math
from collections.abc import Iterator

import torch

from ane_llama.errors import AneLlamaError
from ane_llama.model.matrix import DTYPES, Matrix
from ane_llama.model.spec import ModelConfig
from ane_llama.model.table import Table, TableFormat
from ane_llama.model.weights import BLOCK_ROWS
from ane_llama.progress import track
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import Scheme

_FOUR_BIT_GROUP = 32  # nothing calibrates these rows, so 4 bits need small groups


def table_format(config: ModelConfig, recipe: Recipe) -> TableFormat | None:
    """The bits are those of `embedding_quantize`, and are not traded for the linears'."""
    if config.table_shape is None:
        return None
    layers, width = config.table_shape
    if recipe.embedding is None:
        return TableFormat(layers, width, 8 * DTYPES[recipe.dtype].itemsize)
    if recipe.embedding.bits == 8 or width % 2:
        return TableFormat(layers, width, 8, groups=1)
    return TableFormat(layers, width, 4, groups=width // math.gcd(width, _FOUR_BIT_GROUP))


def table_bytes(config: ModelConfig, recipe: Recipe) -> int:
    form = table_format(config, recipe)
    return form.total_bytes(config.vocab_size) if form else 0


def packed_table(table: Table, form: TableFormat, vocab_size: int) -> Iterator[bytes]:
    blocks = torch.arange(vocab_size).split(BLOCK_ROWS)
    for tokens in track(blocks, "Per-layer embeddings", len(blocks)):
        rows = Matrix(table.look_up(tokens).flatten(0, 1))
        if not rows.values.half().isfinite().all():
            raise AneLlamaError(
                f"the per-layer embeddings of tokens {tokens[0]} to {tokens[-1]} are not "
                "finite and within fp16. The checkpoint is damaged, or training diverged."
            )
        if form.groups:
            group_size = form.width // form.groups if form.groups > 1 else None
            rows = nearest(rows, Scheme(form.bits, group_size))
        yield form.pack(rows)
