"""What a call might cost on a Neural Engine: a roofline over figures that others published. It is never a measurement.

docs/cache.md gives the sources, and checks the range against published timings.
"""

import math
import re
from dataclasses import dataclass

from ane_llama.errors import AneLlamaError
from ane_llama.exporting.lowering import PIECE_BYTES
from ane_llama.pte.signature import Signature
from ane_llama.quantization.budget import matrix_shapes


@dataclass(frozen=True)
class Chip:
    name: str
    bandwidth: tuple[float, float]  # GB/s of weights, slow and fast
    compute: tuple[float, float] = (4, 12)  # fp16 TFLOP/s
    widened_bits: int = 8  # what a 4-bit weight may cost to read


CHIPS = (
    *(Chip(f"M1{kind}", (51, 61), widened_bits=16) for kind in ("", " Pro", " Max", " Ultra")),
    *(Chip(f"M2{kind}", (60, 62), widened_bits=16) for kind in ("", " Pro", " Max", " Ultra")),
    Chip("M3", (63, 63)),
    Chip("M3 Pro", (63, 120)),
    Chip("M3 Max", (120, 120)),
    Chip("M4", (64, 64), (4, 19)),
    Chip("M4 Pro", (126, 126), (4, 19)),
    Chip("M4 Max", (119, 119), (4, 19)),
    Chip("M5", (70, 145), (4, 19)),
    Chip("M5 Pro", (70, 159), (4, 19)),
    Chip("M5 Max", (145, 159), (4, 19)),
    Chip("M6", (125, 165), (4, 19)),
    Chip("A17 Pro", (28, 46)),
    *(Chip(f"A18{kind}", (28, 60)) for kind in ("", " Pro")),
    Chip("A19 Pro", (40, 60)),
)
_PIECE_SECONDS = (0.25e-3, 0.13e-3)
_HOST_SECONDS_PER_LOGIT = (5e-10, 2.4e-10)  # the Python and the C++ runner on a server
# The lowest and the highest in docs/benchmarks.md: what each doubling of the rows adds to the tokens per call.
_GAIN_PER_DOUBLING = (0.26, 0.31)


def find_chip(name: str) -> Chip:
    def plain(text: str) -> str:
        return re.sub(r"apple|[\W_]", "", text.lower())

    if chip := next((chip for chip in CHIPS if plain(chip.name) == plain(name)), None):
        return chip
    raise AneLlamaError(
        f"there are no figures for `chip` {name!r}. Choose from {', '.join(c.name for c in CHIPS)}."
    )


@dataclass(frozen=True)
class Estimate:
    """Each pair is the low end, then the high."""

    chip: str
    call_ms: tuple[float, float]
    tokens_per_call: tuple[float, float]
    tokens_per_s: tuple[float, float]
    memory_bytes: tuple[int, int]

    def summary(self) -> dict[str, str]:
        return {
            "call": "{:.1f} to {:.1f} ms".format(*self.call_ms),
            "decoding": "{:.0f} to {:.0f} tokens/s, at {:.1f} to {:.1f} tokens per call".format(
                *self.tokens_per_s, *self.tokens_per_call
            ),
            "memory": "{:,.0f} to {:,.0f} MB".format(*(size / 1e6 for size in self.memory_bytes)),
        }


def cache_bytes(signature: Signature, length: int) -> int:
    """In fp16, as a device holds it."""
    return 2 * 2 * signature.config.n_layers * math.prod(signature.cache_shape(length))


def _weight_bytes(signature: Signature, at_least_bits: int) -> float:
    """Of the linears and the head: the embedding is only looked up."""
    made = signature.quantization
    usual = {None: 16, "c8w": 8}.get(made.linears, 4)
    bits = dict.fromkeys(made.six_bit, 6) | dict.fromkeys(made.eight_bit, 8)
    shapes = matrix_shapes(signature.config).items()
    return sum(
        math.prod(shape) * max(bits.get(name, usual), at_least_bits) / 8 for name, shape in shapes
    )


def estimate(signature: Signature, chip: Chip) -> Estimate:
    config, rows, made = signature.config, signature.seq_length, signature.quantization
    if made.linears == "b4w" or made.group_size:
        raise AneLlamaError(
            "weights in groups do not run on the Neural Engine, so leave out `chip`, or use c4w."
        )
    weights = (_weight_bytes(signature, chip.widened_bits), _weight_bytes(signature, 0))
    cache, logits = cache_bytes(signature, signature.cache_size + rows), rows * config.vocab_size
    attention = (
        2 * config.n_layers * config.n_heads * config.head_dim * (signature.cache_size + rows)
    )
    operations = 2 * rows * (_weight_bytes(signature, 16) / 2 + attention)
    pieces = 2 + math.ceil(weights[1] / PIECE_BYTES)
    calls = [
        pieces * piece
        + max(read / bandwidth / 1e9, operations / compute / 1e12)
        + 2 * cache / bandwidth / 1e9
        for piece, read, bandwidth, compute in zip(
            _PIECE_SECONDS, weights, chip.bandwidth, chip.compute, strict=True
        )
    ]
    few, many = (1 + gain * math.log2(rows) for gain in _GAIN_PER_DOUBLING)
    slow, fast = (
        call + logits * host for call, host in zip(calls, _HOST_SECONDS_PER_LOGIT, strict=True)
    )
    embedding = config.vocab_size * config.dim * int((made.embedding or "16").partition(",")[0]) / 8
    # At the worst, Core ML holds the weights widened, and a copy of its own of the inputs and outputs.
    step = cache + 2 * logits
    memory = (int(weights[1] + embedding + step), int(weights[0] + embedding + 2 * step))
    return Estimate(
        chip.name,
        (1000 * calls[1], 1000 * calls[0]),
        (few, many),
        (few / slow, many / fast),
        memory,
    )
