"""What a set of weights costs in bytes, and where spare bytes lower the KL most."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from ane_llama.config import ModelConfig
from ane_llama.model.weights import BLOCK_ROWS, DTYPES
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.transforms import is_whitened

LINEAR_BYTES = 1500  # a linear's ops, names and alignment in the file
# With no bytes to spare, a file still grows by up to this share, for matrices that lose that many times the usual.
_ALLOWANCE, _DIRE = 0.04, 4


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Every linear and block of the head, by the names that grids and costs use."""
    dim, hidden = config.dim, config.hidden_dim
    q, kv = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
    layer = {"q": (q, dim), "k": (kv, dim), "v": (kv, dim), "o": (dim, q)}
    layer |= {"gate": (hidden, dim), "up": (hidden, dim), "down": (dim, hidden)}
    shapes = {
        f"layers.{i}.{name}": shape for i in range(config.n_layers) for name, shape in layer.items()
    }
    for number, start in enumerate(range(0, config.vocab_size, BLOCK_ROWS)):
        shapes[f"head.{number}"] = (min(BLOCK_ROWS, config.vocab_size - start), dim)
    return shapes


def smallest_grids(config: ModelConfig, recipe: Recipe, traded: bool) -> dict[str, Grid]:
    """Of every matrix that is quantized, the embedding included."""
    grids = dict.fromkeys(matrix_shapes(config), Grid.of_linears(recipe)) if recipe.linears else {}
    if recipe.embedding:
        grids["embedding"] = (
            replace(Grid.of_embedding(recipe), bits=4) if traded else Grid.of_embedding(recipe)
        )
    return grids


def _sizes(config: ModelConfig, recipe: Recipe, grids: Mapping[str, Grid]) -> dict[str, int]:
    width, shapes = DTYPES[recipe.dtype].itemsize, matrix_shapes(config)
    return {
        name: grids[name].stored_bytes(shape, width) if name in grids else math.prod(shape) * width
        for name, shape in (shapes | {"embedding": (config.vocab_size, config.dim)}).items()
    }


def weight_bytes(config: ModelConfig, recipe: Recipe, traded: bool = False) -> int:
    """In a .pte, with no matrix raised. Core ML gives every linear a bias."""
    biases = sum(rows for rows, _ in matrix_shapes(config).values()) * DTYPES[recipe.dtype].itemsize
    whitening = (
        config.dim * (config.dim + 8)
        if recipe.rounding == "calibrated" and is_whitened(config)
        else 0
    )
    return (
        sum(_sizes(config, recipe, smallest_grids(config, recipe, traded)).values())
        + biases
        + whitening
    )


def choose(prices: Mapping[str, int], costs: Mapping[str, float], spare: int) -> set[str]:
    """Greedily, by KL saved per byte. Raising a matrix removes nearly all of its cost."""
    chosen = set()
    for name in sorted(prices, key=lambda name: -costs[name] / prices[name]):
        if prices[name] <= spare:
            chosen.add(name)
            spare -= prices[name]
    return chosen


def allot(
    config: ModelConfig, recipe: Recipe, costs: Mapping[str, float], room: int | None
) -> dict[str, Grid]:
    """Each matrix's grid. `room` is what `max_size` leaves for the weights."""
    grids = smallest_grids(config, recipe, recipe.trades_embedding)
    if not recipe.is_four_bit:
        return grids
    raised = {
        name: grid.raised()
        for name, grid in grids.items()
        if name != "embedding" or recipe.trades_embedding
    }
    small, large = _sizes(config, recipe, grids), _sizes(config, recipe, raised)
    prices = {name: large[name] - small[name] + _apart_bytes(name) for name in raised}
    least = weight_bytes(config, recipe, recipe.trades_embedding)
    if room is not None:
        return grids | {name: raised[name] for name in choose(prices, costs, room - least)}
    usual = sum(costs[name] for name in prices) / sum(prices.values())
    dire = sum(price for name, price in prices.items() if costs[name] > _DIRE * usual * price)
    spare = max(weight_bytes(config, recipe) - least, min(dire, int(_ALLOWANCE * least)))
    return grids | {name: raised[name] for name in choose(prices, costs, spare)}


def _apart_bytes(name: str) -> int:
    """A raised matrix may no longer fuse with its neighbours, which adds ops."""
    return LINEAR_BYTES if name.startswith("head.") or name.endswith((".q", ".k", ".v")) else 0


def listed(names: Iterable[str]) -> str:
    """Such as "down of layers 2-3, 11; blocks 0-1 of the head"."""
    places: dict[str, list[int]] = defaultdict(list)
    for name in names:
        kind, number, *linear = name.split(".")
        places[
            f"{linear[0]} of layer%s %s" if kind == "layers" else "block%s %s of the head"
        ].append(int(number))
    return "; ".join(
        form % ("s" * (len(numbers) > 1), _runs(numbers)) for form, numbers in places.items()
    )


def _runs(numbers: Sequence[int]) -> str:
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
