"""What a set of weights costs in bytes, and where spare bytes lower the KL most."""

from collections.abc import Mapping
from dataclasses import dataclass

from ane_llama.config import ModelConfig
from ane_llama.model.weights import BLOCK_ROWS, DTYPES
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.recipe import Recipe

LINEAR_BYTES = 1500  # a linear's ops, names and alignment in the file


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Every linear and block of the head, by the names that grids and costs use."""
    dim, hidden = config.dim, config.hidden_dim
    q, kv = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
    layer = {"q": (q, dim), "k": (kv, dim), "v": (kv, dim), "o": (dim, q)}
    layer |= {"gate": (hidden, dim), "up": (hidden, dim), "down": (dim, hidden)}
    shapes = {f"layers.{i}.{name}": shape for i in range(config.n_layers) for name, shape in layer.items()}
    for number, start in enumerate(range(0, config.vocab_size, BLOCK_ROWS)):
        shapes[f"head.{number}"] = (min(BLOCK_ROWS, config.vocab_size - start), dim)
    return shapes


@dataclass(frozen=True)
class Budget:
    """Bytes that may be spent on raising matrices from 4 bits to 8."""

    spare: int
    per_matrix: int = 0  # a raised matrix may no longer fuse with its neighbours, which adds ops

    def choose(self, shapes: Mapping[str, tuple[int, int]], costs: Mapping[str, float]) -> list[str]:
        """Greedily, by KL saved per byte. Eight bits remove nearly all of a matrix's cost."""
        prices = {name: rows * width // 2 + self.per_matrix for name, (rows, width) in shapes.items()}
        chosen, left = set(), self.spare
        for name in sorted(prices, key=lambda name: -costs[name] / prices[name]):
            if prices[name] <= left:
                chosen.add(name)
                left -= prices[name]
        return [name for name in shapes if name in chosen]


def weight_bytes(config: ModelConfig, recipe: Recipe) -> int:
    """In a .pte, with no matrix raised to 8 bits."""
    width = DTYPES[recipe.dtype].itemsize
    table = Grid(*recipe.embedding_format) if recipe.embedding else None
    grid = Grid(*recipe.linear_format) if recipe.linears else None
    linears = sum(_stored_bytes(shape, grid, width) + shape[0] * width for shape in matrix_shapes(config).values())
    return linears + _stored_bytes((config.vocab_size, config.dim), table, width)


def _stored_bytes(shape: tuple[int, int], grid: Grid | None, float_bytes: int) -> int:
    rows, width = shape
    if grid is None:
        return rows * width * float_bytes
    return rows * width * grid.bits // 8 + rows * (width // (grid.group_size or width)) * float_bytes
