"""What a step might cost on a Neural Engine: a roofline over figures that others published.

It is never a measurement. docs/cache.md gives the sources, and checks it against published timings.
"""

import math
import re
from dataclasses import dataclass

from ane_llama.coreml.lint import MAX_PIECE_BYTES
from ane_llama.errors import AneLlamaError
from ane_llama.model.mixers import Attention
from ane_llama.pte.signature import Quantization, Signature
from ane_llama.quantization.budget import matrix_shapes
from ane_llama.quantization.scheme import LINEAR_BITS

Range = tuple[float, float]  # the low end, then the high

# GB/s of weights. The Macs that others measured fall into two classes.
_NARROW, _WIDE = (51, 64), (119, 165)
_EITHER = (_NARROW[0], _WIDE[1])  # for a Mac with no figure, or with two that conflict
_PHONE = (28, 60)  # implied by published timings of whole models
_TERAFLOPS = (4, 12)
_SECONDS_PER_PIECE = 0.25e-3
_FP16_BITS, _FP16_BYTES = 16, 2
# Ours, from benchmarks/host.py and native_host.py: the C++ runner, then the Python one.
_HOST_SECONDS_PER_LOGIT = (1.5e-10, 5e-10)
# Ours, from benchmarks/speculation.py: what each doubling of the rows adds to the tokens per call.
_TOKENS_PER_DOUBLING = (0.26, 0.31)


@dataclass(frozen=True)
class Chip:
    name: str
    bandwidth: Range
    widened_bits: int = 8  # what a 4-bit weight may cost to read


CHIPS = (
    *(
        Chip(generation + kind, _NARROW, widened_bits=_FP16_BITS)
        for generation in ("M1", "M2")
        for kind in ("", " Pro", " Max", " Ultra")
    ),
    *(Chip(name, _NARROW) for name in ("M3", "M4")),
    *(Chip(name, _WIDE) for name in ("M3 Max", "M4 Pro", "M4 Max", "M5 Max", "M6")),
    *(Chip(name, _EITHER) for name in ("M3 Pro", "M5", "M5 Pro")),
    *(Chip(name, _PHONE) for name in ("A17 Pro", "A18", "A18 Pro", "A19 Pro")),
)


def find_chip(name: str) -> Chip:
    def plain(text: str) -> str:
        return re.sub(r"apple|[\W_]", "", text.lower())

    for chip in CHIPS:
        if plain(chip.name) == plain(name):
            return chip
    known = ", ".join(sorted(chip.name for chip in CHIPS))
    raise AneLlamaError(f"there are no figures for `chip` {name!r}. Choose from {known}.")


@dataclass(frozen=True)
class Estimate:
    chip: str
    call_ms: Range  # of a decode step, which runs the body and the head
    tokens_per_call: Range
    tokens_per_s: Range
    prefill_tokens_per_s: Range
    memory_bytes: tuple[int, int]

    def summary(self) -> dict[str, str]:
        rate = "{:.0f} to {:.0f} tokens/s".format(*self.tokens_per_s)
        return {
            "call": "{:.1f} to {:.1f} ms".format(*self.call_ms),
            "prompt": "{:,.0f} to {:,.0f} tokens/s".format(*self.prefill_tokens_per_s),
            "decoding": rate
            + ", at {:.1f} to {:.1f} tokens per call".format(*self.tokens_per_call),
            "memory": "{:,.0f} to {:,.0f} MB".format(*(size / 1e6 for size in self.memory_bytes)),
        }


@dataclass(frozen=True)
class _Work:
    """What one call of the body, or of the head, has to do."""

    rows: int
    weights: list[tuple[int, int]]  # of each matrix, its number of values and their bits
    cache_bytes: int = 0
    attention_products: int = 0  # multiplications for each row
    lookups: int = 0  # pieces with no matrix

    def weight_bytes(self, at_least_bits: int = 0) -> float:
        return sum(count * max(bits, at_least_bits) for count, bits in self.weights) / 8

    def seconds(self, chip: Chip) -> Range:
        quickest = self._seconds(self.weight_bytes(), chip.bandwidth[1], _TERAFLOPS[1])
        widened = self.weight_bytes(chip.widened_bits)
        return quickest, self._seconds(widened, chip.bandwidth[0], _TERAFLOPS[0])

    def _seconds(self, weight_bytes: float, gigabytes_per_s: float, teraflops: float) -> float:
        products = sum(count for count, _ in self.weights) + self.attention_products
        arithmetic = 2 * self.rows * products / (teraflops * 1e12)
        reading = (weight_bytes + self.cache_bytes) / (gigabytes_per_s * 1e9)
        # The cache is an input, so it is first copied to where the Neural Engine can read it.
        copying = self.cache_bytes / (gigabytes_per_s * 1e9)
        pieces = self.lookups + math.ceil(self.weight_bytes() / MAX_PIECE_BYTES)
        return pieces * _SECONDS_PER_PIECE + copying + max(reading, arithmetic)


def _slots(signature: Signature, name: str, cache_size: int, step_rows: int) -> int:
    """Of a cache group with K and V, at another `cache_size` and with a step's rows."""
    window = signature.interface.groups[name].window
    return min(cache_size, window or cache_size) + step_rows


def cache_bytes(signature: Signature, cache_size: int, step_rows: int = 0) -> int:
    """Of all the states at this `cache_size`, in fp16, as a device holds them."""
    interface, values = signature.interface, 0
    shapes = {
        tensor.name: tensor.shape for tensor in interface.step.inputs if tensor.role == "state"
    }
    for state in interface.states:
        own = sum(math.prod(shapes[name]) for name in state.inputs if name in shapes)
        if state.kind == "kv":
            exported = interface.groups[state.group].slots
            own = own // exported * _slots(signature, state.group, cache_size, step_rows)
        values += own
    return _FP16_BYTES * values


def _attention_products(signature: Signature, rows: int) -> int:
    """For each row: scores, then values."""
    sizes = (signature.cache_size, rows)
    layers = (mixer for mixer in signature.config.mixers() if isinstance(mixer, Attention))
    return sum(2 * layer.mixed_width() * _slots(signature, layer.group, *sizes) for layer in layers)


def check_estimable(quantization: Quantization) -> None:
    if quantization.linears == "b4w" or quantization.group_size:
        raise AneLlamaError(
            "weights in groups do not run on the Neural Engine, so leave out `chip`, or use c4w."
        )


def _body_and_head(signature: Signature, rows: int) -> tuple[_Work, _Work]:
    made = signature.quantization
    usual_bits = LINEAR_BITS[made.linears] if made.linears else _FP16_BITS
    other_bits = {name: bits for bits, names in made.other_bits.items() for name in names}
    body: list[tuple[int, int]] = []
    head: list[tuple[int, int]] = []
    for name, shape in matrix_shapes(signature.config).items():
        method = head if name.startswith("head") else body
        method.append((math.prod(shape), other_bits.get(name, usual_bits)))

    cache, attention = (
        cache_bytes(signature, signature.cache_size, rows),
        _attention_products(signature, rows),
    )
    return _Work(rows, body, cache, attention, lookups=1), _Work(rows, head)


def _memory(signature: Signature, body: _Work, head: _Work, chip: Chip) -> tuple[int, int]:
    embedding = signature.quantization.embedding
    embedding_bits = int(embedding.partition(",")[0]) if embedding else _FP16_BITS
    table = signature.vocab_size * signature.config.dim * embedding_bits / 8
    tensors = body.cache_bytes + _FP16_BYTES * signature.seq_length * signature.vocab_size
    stored = body.weight_bytes() + head.weight_bytes()
    # At the worst, Core ML holds the weights widened, and its own copy of the inputs and outputs.
    widened = body.weight_bytes(chip.widened_bits) + head.weight_bytes(chip.widened_bits)
    if signature.prefill_length:  # Core ML loads each shape as a model of its own
        stored += body.weight_bytes()
        widened += body.weight_bytes(chip.widened_bits)
    return int(table + stored + tensors), int(table + widened + 2 * tensors)


def estimate(signature: Signature, chip: Chip) -> Estimate:
    """For the signature's `seq_length` and `cache_size`, whatever shapes its tensors have."""
    check_estimable(signature.quantization)
    rows = signature.seq_length
    body, head = _body_and_head(signature, rows)
    (quick_body, slow_body), (quick_head, slow_head) = body.seconds(chip), head.seconds(chip)
    quick_call, slow_call = quick_body + quick_head, slow_body + slow_head

    # A prompt's chunks skip the head, except in a file whose one method always runs it.
    has_head_apart = len(signature.interface.methods) > 1
    chunk, _ = _body_and_head(signature, signature.most_rows)
    quick_chunk, slow_chunk = chunk.seconds(chip) if has_head_apart else (quick_call, slow_call)
    quick_host, slow_host = (rows * signature.vocab_size * s for s in _HOST_SECONDS_PER_LOGIT)
    few, many = (1 + gain * math.log2(rows) for gain in _TOKENS_PER_DOUBLING)
    return Estimate(
        chip=chip.name,
        call_ms=(1000 * quick_call, 1000 * slow_call),
        tokens_per_call=(few, many),
        tokens_per_s=(few / (slow_call + slow_host), many / (quick_call + quick_host)),
        prefill_tokens_per_s=(chunk.rows / slow_chunk, chunk.rows / quick_chunk),
        memory_bytes=_memory(signature, body, head, chip),
    )
