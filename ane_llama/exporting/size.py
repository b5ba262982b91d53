"""The size of a .pte before it is made, erring on the high side, for --max_size."""

import math

from ane_llama.config import ModelConfig, Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.exporting.options import ExportOptions
from ane_llama.quantization.budget import Budget, matrix_shapes, stored_bytes
from ane_llama.quantization.grid import Grid

_PER_LINEAR = 1500  # its ops, names and alignment
_PER_LAYER = 30_000
_PER_FILE = 30_000


def budget(config: ModelConfig, options: ExportOptions, grid: Grid, table: Grid, carried: int) -> Budget:
    """What --max_size leaves over. `carried` is the bytes of the tokenizer and the drafter."""
    assert options.max_size
    width = 2 if options.dtype == "fp16" else 4
    splitting, shapes = (Splitting(options.target_split_size, options.max_splits), matrix_shapes(config).values())
    smallest = carried + _PER_FILE + stored_bytes((config.vocab_size, config.dim), table, width)
    for shape in shapes:
        parts, biases = len(splitting.edges(shape[0])) - 1, shape[0] * width
        smallest += stored_bytes(shape, grid, width) + biases + parts * _PER_LINEAR
    norm_rows = options.seq_length * (2 + config.n_heads + config.n_kv_heads)
    smallest += config.n_layers * (_PER_LAYER + norm_rows * 32 * width)
    spare = int(options.max_size * 1e6) - smallest
    if spare < 0:
        raise AneLlamaError(
            f"--max_size {options.max_size:g} is too small: with every linear in 4 bits, the smallest possible "
            f"is {math.ceil(smallest / 1e4) / 100:g} MB."
        )
    return Budget(spare, _PER_LINEAR)
