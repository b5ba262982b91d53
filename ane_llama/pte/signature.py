"""The contract between the exporter and every runner, stored in the .pte as JSON.

docs/runner-contract.md specifies it. A reader ignores the keys that it does not know.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError
from ane_llama.model.interface import PREFILL, Interface, Method
from ane_llama.model.matrix import DTYPES
from ane_llama.model.spec import ModelConfig
from ane_llama.model.table import Table, TableFormat
from ane_llama.model.weights import Weights
from ane_llama.pte.released import in_current_format
from ane_llama.records import frozen, record

FORMAT_VERSION = 4


@dataclass(frozen=True)
class Quality:
    """The exported weights against the float model, on text that calibration did not see."""

    kl: float
    top1: float
    tokens: int
    on_prose: bool | None = None  # or on the model's own samples alone. Older files do not say.

    def __str__(self) -> str:
        return f"KL {self.kl:.3f}, top-1 agreement {self.top1:.0%} on {self.tokens} held-out tokens"

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> "Quality | None":
        return record(Quality, stored) if stored else None


@dataclass(frozen=True)
class Quantization:
    linears: str | None = None  # c4w, lut4, lut3, b4w or c8w
    group_size: int | None = None
    embedding: str | None = None  # BITS,GROUP
    rounding: str | None = None
    calibration_tokens: int = 0
    eight_bit: tuple[str, ...] = ()  # matrices that have 8 bits, where `linears` names others
    six_bit: tuple[str, ...] = ()
    four_bit: tuple[str, ...] = ()
    three_bit: tuple[str, ...] = ()
    zero_points: bool = False

    @property
    def other_bits(self) -> dict[int, tuple[str, ...]]:
        listed = {8: self.eight_bit, 6: self.six_bit, 4: self.four_bit, 3: self.three_bit}
        return {bits: names for bits, names in listed.items() if names}

    def describe(self, dtype: str) -> str:
        traits = [self.linears, str(self.rounding)] if self.linears else [dtype]
        if self.zero_points:
            traits.append("zero points")
        for bits, names in self.other_bits.items():
            traits.append(f"{len(names)} matrices in {bits} bits")
        return f"{', '.join(traits)}; embedding {self.embedding or dtype}"


@dataclass(frozen=True)
class WeightBytes:
    """What one call reads. The embedding is only looked up."""

    body: int = 0
    head: int = 0

    @staticmethod
    def of(weights: Weights, dtype: str) -> "WeightBytes":
        float_bits = 8 * DTYPES[dtype].itemsize
        body = sum(layer.stored_bytes(float_bits) for layer in weights.layers)
        return WeightBytes(body, weights.head.stored_bytes(float_bits))


@dataclass(frozen=True, kw_only=True)
class Signature:
    # What a runner needs.
    interface: Interface
    vocab_size: int
    seq_length: int
    cache_size: int
    max_seq_length: int
    dtype: str
    backend: str
    prefill_length: int | None = None  # the rows of a prompt's step, if over `seq_length`
    flexible: bool = False  # whether a method also takes fewer rows and fewer slots
    row_cost: float = 0.0  # a row's time as a share of a call's, where drafts are cut to pay
    weight_bytes: WeightBytes = WeightBytes()
    stop_ids: tuple[int, ...] = ()
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    rope_limit: int | None = None  # beyond this many tokens, the model has other frequencies
    # The per-layer embeddings: how the file's last bytes hold them, and those rows once it is open.
    table_format: TableFormat | None = None
    table: Table | None = field(default=None, compare=False, repr=False)

    # How the file was made.
    stored_config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    compute_units: str | None = None
    quantization: Quantization = Quantization()
    residual_scale: float = 1.0
    quality: Quality | None = None
    fp16_loss: Quality | None = None  # against the same weights in fp32, where fp16 diverges
    fingerprint: tuple[float, ...] = ()  # of the checkpoint's weights, for `verify`
    format_version: int = FORMAT_VERSION
    upgraded_from: int | None = None  # the format that it was exported in

    @staticmethod
    def of(config: ModelConfig, seq_length: int, cache_size: int, **others: Any) -> "Signature":
        """For a network that is still to be built, and so has no methods yet."""
        from_config = {
            "interface": Interface(groups=config.cache_groups(cache_size)),
            "vocab_size": config.vocab_size,
            "stop_ids": config.stop_ids,
            "generation": config.generation,
            "rope_limit": config.rope_limit,
            "stored_config": frozen(config.to_json()),
        }
        return Signature(seq_length=seq_length, cache_size=cache_size, **from_config | others)

    @cached_property
    def config(self) -> ModelConfig:
        """Read only when asked for, so that a file runs even if this release lacks its mixers."""
        return ModelConfig.from_json(self.stored_config)

    @property
    def logit_parts(self) -> tuple[int, ...]:
        return self.interface.logit_parts

    @property
    def most_rows(self) -> int:
        return self.prefill_length or self.seq_length

    def rows_for(self, count: int) -> int:
        """Of the smallest step that takes that many tokens."""
        if self.flexible:
            return count
        return self.seq_length if count <= self.seq_length else self.most_rows

    def method_for(self, rows: int) -> str:
        is_wide = rows > self.seq_length and not self.flexible
        return PREFILL if is_wide else self.interface.step_method

    @property
    def program_methods(self) -> dict[str, Method]:
        """As the program declares them. A flexible one has its largest shapes."""
        methods, name = dict(self.interface.methods), self.method_for(self.most_rows)
        return methods | {name: self.interface.step.grown(self.most_rows - self.seq_length)}

    def in_one_shape(self) -> "Signature":
        """With only `seq_length` rows and all the slots, which every file takes."""
        return replace(self, prefill_length=None, flexible=False, row_cost=0.0)

    def cache_shape(self, length: int) -> tuple[int, ...]:
        """Of the first attention layer's K or V, for `length` tokens."""
        keys = next(state.inputs[0] for state in self.interface.states if state.kind == "kv")
        first = next(tensor for tensor in self.interface.step.inputs if tensor.name == keys)
        batch, heads, _, head_dim = first.shape
        return (batch, heads, length, head_dim)

    def widened(self) -> "Signature":
        """The same network with fp32 in place of fp16."""
        return replace(self, dtype="fp32", interface=self.interface.widened())

    def check_rope_limit(self, cache_size: int, max_seq_length: int = 0) -> None:
        """Refuse sizes at which the network would no longer be the model."""
        length = max(cache_size + 1, max_seq_length)
        if self.rope_limit and length > self.rope_limit:
            raise AneLlamaError(
                f"the model's longrope changes its factors after {self.rope_limit} tokens, so "
                f"{length} would need both sets, and a static model has one. "
                f"Use `max_seq_length` {self.rope_limit} or less, and a `cache_size` below that."
            )

    def to_json(self) -> str:
        stored = asdict(replace(self, table=None))
        del stored["table"]
        stored["config"] = stored.pop("stored_config")
        stored |= stored.pop("interface")
        return json.dumps(stored)

    @staticmethod
    def from_json(text: str) -> "Signature":
        stored = json.loads(text)
        if stored["format_version"] > FORMAT_VERSION:
            raise AneLlamaError(
                f"the file has format version {stored['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade ane-llama, or export again with this release."
            )
        stored = in_current_format(stored)
        form = stored.get("table_format")
        return record(
            Signature,
            stored,
            interface=Interface.from_json(stored),
            generation=GenerationDefaults.from_json(stored.get("generation", {})),
            stored_config=frozen(stored["config"]),
            weight_bytes=record(WeightBytes, stored.get("weight_bytes", {})),
            table_format=record(TableFormat, form) if form else None,
            table=None,
            quantization=record(Quantization, stored["quantization"]),
            quality=Quality.from_json(stored.get("quality")),
            fp16_loss=Quality.from_json(stored.get("fp16_loss")),
        )

    def summary(self) -> dict[str, str]:
        target = (self.backend, self.dtype, self.compute_units)
        prefill = f"prefill_length {self.prefill_length}, " if self.prefill_length else ""
        lines = {
            "model": self.config.describe(),
            "shapes": f"seq_length {self.seq_length}, {prefill}cache_size {self.cache_size}, "
            f"max_seq_length {self.max_seq_length}",
            "target": ", ".join(filter(None, target)),
            "weights": self.quantization.describe(self.dtype),
        }
        if self.quality:
            lines["quality"] = str(self.quality)
        if self.fp16_loss:
            lines["fp16 loss"] = str(self.fp16_loss)
        return lines
