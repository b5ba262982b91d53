"""The contract between the exporter and every runner, stored in the .pte as JSON.

docs/runner-contract.md specifies it. Fields are only ever added, with defaults, so older files open.
"""

import json
from dataclasses import asdict, dataclass, fields, replace

from ane_llama.config import GenerationDefaults, ModelConfig
from ane_llama.errors import AneLlamaError

FORMAT_VERSION = 3  # a file states the lowest version that reads it right

# Finite because the Neural Engine's softmax mishandles -inf; small enough that adding a score cannot overflow.
MASKED = -30000.0


@dataclass(frozen=True)
class Quality:
    """The exported weights against the float model, on text that calibration did not see."""

    kl: float
    top1: float
    tokens: int

    def __str__(self) -> str:
        return f"KL {self.kl:.3f}, top-1 agreement {self.top1:.0%} on {self.tokens} held-out tokens"


@dataclass(frozen=True)
class Quantization:
    linears: str | None = None  # c4w, lut4, b4w or c8w
    group_size: int | None = None
    embedding: str | None = None  # BITS,GROUP
    rounding: str | None = None
    calibration_tokens: int = 0
    eight_bit: tuple[str, ...] = ()  # matrices that have 8 bits in place of 4
    six_bit: tuple[str, ...] = ()
    zero_points: bool = False


@dataclass(frozen=True)
class Signature:
    config: ModelConfig
    seq_length: int
    cache_size: int
    max_seq_length: int
    dtype: str
    backend: str
    logit_parts: tuple[int, ...] = ()  # widths of the outputs that together hold the logits
    stop_ids: tuple[int, ...] = ()
    compute_units: str | None = None
    quantization: Quantization = Quantization()
    residual_scale: float = 1.0
    quality: Quality | None = None
    fingerprint: tuple[float, ...] = ()  # of the checkpoint's weights, for `verify`
    key_offsets: tuple[
        tuple[float, ...], ...
    ] = ()  # by layer, what the graph takes off every key after RoPE
    fp16_loss: Quality | None = None  # against the same weights in fp32, where fp16 loses the model

    @property
    def generation(self) -> GenerationDefaults:
        return self.config.generation

    def cache_shape(self, length: int) -> tuple[int, ...]:
        return (1, self.config.n_kv_heads, length, self.config.head_dim)

    def _kv(self, kind: str, length: int) -> dict[str, tuple[int, ...]]:
        layers = range(self.config.n_layers)
        return {f"{kv}_{kind}_{i}": self.cache_shape(length) for i in layers for kv in "kv"}

    def inputs(self) -> dict[str, tuple[int, ...]]:
        """Names and shapes in argument order. `tokens` is int32; the rest have the signature's dtype."""
        rows, table = self.seq_length, (self.seq_length, self.config.head_dim)
        step = {
            "tokens": (1, rows),
            "cos": table,
            "sin": table,
            "mask": (rows, self.cache_size + rows),
        }
        return step | self._kv("cache", self.cache_size)

    def outputs(self) -> dict[str, tuple[int, ...]]:
        logits = {
            f"logits_{i}": (1, self.seq_length, width) for i, width in enumerate(self.logit_parts)
        }
        return {**logits, **self._kv("new", self.seq_length)}

    def to_json(self) -> str:
        order = {"inputs": list(self.inputs()), "outputs": list(self.outputs())}
        version = 3 if self.config.layers_without_rope else 2 if self.key_offsets else 1
        config = replace(self.config, rope_limit=None).to_json()  # the shapes keep to it
        order["generation"] = config.pop("generation")
        return json.dumps({"format_version": version, **asdict(self), "config": config, **order})

    @staticmethod
    def from_json(text: str) -> "Signature":
        data = json.loads(text, object_hook=tuples)
        if data["format_version"] > FORMAT_VERSION:
            raise AneLlamaError(
                f"the file has format version {data['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade ane-llama, or export again with this release."
            )
        data["config"] = ModelConfig.from_json(
            data["config"] | {"generation": data.get("generation", {})}
        )
        data["quantization"] = Quantization(**data["quantization"])
        data |= {key: Quality(**data[key]) for key in ("quality", "fp16_loss") if data.get(key)}
        data["key_offsets"] = tuple(map(tuple, data.get("key_offsets", ())))
        return Signature(
            **{field.name: data[field.name] for field in fields(Signature) if field.name in data}
        )

    def summary(self) -> dict[str, str]:
        c, q = self.config, self.quantization
        weights = f"{q.linears}, {q.rounding}" if q.linears else self.dtype
        weights += ", zero points" * q.zero_points
        for bits, names in ((8, q.eight_bit), (6, q.six_bit)):
            weights += f", {len(names)} matrices in {bits} bits" * bool(names)
        return {
            "model": f"{c.n_layers} layers, dim {c.dim}, {c.n_heads} heads over {c.n_kv_heads} KV heads, "
            f"vocabulary {c.vocab_size}",
            "shapes": f"seq_length {self.seq_length}, cache_size {self.cache_size}, "
            f"max_seq_length {self.max_seq_length}",
            "target": ", ".join(filter(None, (self.backend, self.dtype, self.compute_units))),
            "weights": f"{weights}; embedding {q.embedding or self.dtype}",
        } | {
            name: str(value)
            for name, value in (("quality", self.quality), ("fp16 loss", self.fp16_loss))
            if value
        }


def tuples(data: dict) -> dict:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
