"""What a set of weights costs in bytes, and where spare bytes lower the KL most."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ane_llama.errors import AneLlamaError
from ane_llama.model.matrix import DTYPES
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import BLOCK_ROWS
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.rotation import has_fixed_stream
from ane_llama.quantization.scheme import FEWEST_TABLE_BITS, Scheme
from ane_llama.quantization.transforms import is_whitened

LINEAR_BYTES = 1500  # a linear's ops, names and alignment in the file
# With no bytes to spare, a file still grows by up to this share, for the matrices that lose this
# many times as much per byte as the average.
_ALLOWANCE = 0.04
_URGENT = 4
_EMBEDDING_GROUP = 32  # the lookup runs on the CPU, which allows groups


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Every linear and block of the head, by the names that schemes and costs use."""
    shapes = {
        f"layers.{index}.{name}": shape
        for index, layer in enumerate(config.layers)
        for name, shape in layer.matrix_shapes(config.dim).items()
    }
    for number, start in enumerate(range(0, config.vocab_size, BLOCK_ROWS)):
        shapes[f"head.{number}"] = (min(BLOCK_ROWS, config.vocab_size - start), config.dim)
    return shapes


def float_matrices(config: ModelConfig) -> set[str]:
    """Those that no recipe rounds."""
    return {
        f"layers.{index}.{name}"
        for index, layer in enumerate(config.layers)
        for sublayer in layer.sublayers
        for name in sublayer.mixer.float_readers
    }


def check_groups(config: ModelConfig, recipe: Recipe) -> None:
    widths = sorted({columns for _, columns in matrix_shapes(config).values()})
    group_size = recipe.linears and recipe.linears.group_size
    if group_size and any(width % group_size for width in widths):
        raise AneLlamaError(
            f"groups of {group_size} do not divide the model's widths {widths}. "
            "Choose a `group_size` that does, or per-channel c4w."
        )
    if recipe.embedding and config.dim % (recipe.embedding.group_size or config.dim):
        raise AneLlamaError(
            f"the group in `embedding_quantize` {recipe.embedding.name} does not divide the "
            f"model's width {config.dim}. Choose one that does, or 0 for a scale per row."
        )


def traded_embedding(config: ModelConfig, zero_points: bool = False) -> Scheme:
    """In 4 bits. Rows that are not rotated keep their outliers, and so get small groups."""
    in_groups = has_fixed_stream(config) and config.dim % _EMBEDDING_GROUP == 0
    return Scheme(4, _EMBEDDING_GROUP if in_groups else None, zero_points)


def _smallest_schemes(config: ModelConfig, recipe: Recipe, traded: bool) -> dict[str, Scheme]:
    """Of every matrix that is quantized, the embedding included."""
    linears, in_floats = recipe.linears, float_matrices(config)
    if linears and linears.tabled and recipe.max_size:
        linears = replace(linears, bits=FEWEST_TABLE_BITS)
    rounded = [name for name in matrix_shapes(config) if name not in in_floats]
    schemes = dict.fromkeys(rounded, linears) if linears else {}
    if recipe.embedding and not traded:
        schemes["embedding"] = recipe.embedding
    elif linears and linears.tabled and not has_fixed_stream(config):
        schemes["embedding"] = linears
    elif recipe.embedding:
        schemes["embedding"] = traded_embedding(config, recipe.zero_points)
    return schemes


def _shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    return matrix_shapes(config) | {"embedding": (config.vocab_size, config.dim)}


def _sizes(config: ModelConfig, recipe: Recipe, schemes: Mapping[str, Scheme]) -> dict[str, int]:
    float_bytes = DTYPES[recipe.dtype].itemsize
    shapes = _shapes(config)
    sizes = {name: math.prod(shape) * float_bytes for name, shape in shapes.items()}
    for name, scheme in schemes.items():
        sizes[name] = scheme.stored_bytes(shapes[name], float_bytes)
    return sizes


def weight_bytes(config: ModelConfig, recipe: Recipe, traded: bool = False) -> int:
    """In a .pte, with no matrix raised."""
    total = sum(_sizes(config, recipe, _smallest_schemes(config, recipe, traded)).values())
    # Core ML gives every linear a bias.
    outputs = sum(rows for rows, _ in matrix_shapes(config).values())
    total += outputs * DTYPES[recipe.dtype].itemsize
    if recipe.rounding == "calibrated" and is_whitened(config):
        total += config.dim * (config.dim + 8)  # 8-bit, with a scale and a bias for each row
    return total


@dataclass(frozen=True)
class Step:
    """Raising a matrix to the next larger scheme."""

    scheme: Scheme
    price: int  # in bytes
    gain: float  # the KL that it saves, up to one constant


def choose(ladders: Mapping[str, Sequence[Step]], spare: int) -> dict[str, Scheme]:
    """Greedily, by KL saved per byte. Each step of a ladder saves less than the one before."""
    steps = [(name, height, step) for name in ladders for height, step in enumerate(ladders[name])]
    chosen, heights = {}, dict.fromkeys(ladders, 0)
    for name, height, step in sorted(steps, key=lambda each: -each[2].gain / each[2].price):
        if height == heights[name] and step.price <= spare:
            chosen[name], heights[name] = step.scheme, height + 1
            spare -= step.price
    return chosen


def _fused_matrices(config: ModelConfig) -> set[str]:
    """Raised, one of these no longer fuses with its neighbours, which adds a linear."""
    fused = {name for name in matrix_shapes(config) if name.startswith("head.")}
    for index, layer in enumerate(config.layers):
        for sublayer in layer.sublayers:
            if sublayer.mixer.fuses_readers:
                fused |= {f"layers.{index}.{name}" for name in sublayer.mixer.readers()}
    return fused


def _ladders(
    config: ModelConfig, recipe: Recipe, schemes: Mapping[str, Scheme], costs: Mapping[str, float]
) -> dict[str, list[Step]]:
    shapes, fused = _shapes(config), _fused_matrices(config)
    float_bytes = DTYPES[recipe.dtype].itemsize
    ladders: dict[str, list[Step]] = defaultdict(list)
    for name, scheme in schemes.items():
        if name == "embedding" and not recipe.trades_embedding:
            continue
        while raised := scheme.raised():
            before, after = (s.stored_bytes(shapes[name], float_bytes) for s in (scheme, raised))
            price = after - before + (LINEAR_BYTES if name in fused else 0)
            gain = costs[name] * (scheme.error - raised.error)
            ladders[name].append(Step(raised, price, gain))
            scheme = raised
    return ladders


def _urgent_bytes(ladders: Mapping[str, Sequence[Step]]) -> int:
    first_steps = [ladder[0] for ladder in ladders.values()]
    average = sum(step.gain for step in first_steps) / sum(step.price for step in first_steps)
    return sum(step.price for step in first_steps if step.gain > _URGENT * average * step.price)


def allot(
    config: ModelConfig, recipe: Recipe, costs: Mapping[str, float], room: int | None
) -> dict[str, Scheme]:
    """Each matrix's scheme. `room` is what `max_size` leaves for the weights."""
    schemes = _smallest_schemes(config, recipe, recipe.trades_embedding)
    if not recipe.mixes_bits:
        return schemes
    ladders = _ladders(config, recipe, schemes, costs)
    least = weight_bytes(config, recipe, recipe.trades_embedding)
    if room is None:
        saved_on_embedding = weight_bytes(config, recipe) - least
        spare = max(saved_on_embedding, min(_urgent_bytes(ladders), int(_ALLOWANCE * least)))
    else:
        spare = room - least
    return schemes | choose(ladders, spare)


def listed(names: Iterable[str]) -> str:
    """Such as "down of layers 2-3, 11; blocks 0-1 of the head"."""
    places: dict[str, list[int]] = defaultdict(list)
    for name in names:
        _, number, *linear = name.split(".")
        places[linear[0] if linear else "head"].append(int(number))
    phrases = []
    for kind, numbers in places.items():
        plural = "s" if len(numbers) > 1 else ""
        if kind == "head":
            phrases.append(f"block{plural} {_runs(numbers)} of the head")
        else:
            phrases.append(f"{kind} of layer{plural} {_runs(numbers)}")
    return "; ".join(phrases)


def _runs(numbers: Sequence[int]) -> str:
    spans = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        spans.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ", ".join(spans)
