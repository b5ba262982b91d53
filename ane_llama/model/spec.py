"""A model's architecture as data: each layer is a list of sublayers, and each of those a mixer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ane_llama.config import GLOBAL, GenerationDefaults, Rope
from ane_llama.model.interface import CacheGroup
from ane_llama.model.mixers import Mixer
from ane_llama.model.mixers.base import Shape
from ane_llama.model.released import with_layer_specs
from ane_llama.records import record


@dataclass(frozen=True)
class SublayerSpec:
    """A norm of the residual stream, a mixer, and an add back to the stream."""

    name: str
    mixer: Mixer

    @property
    def norm_name(self) -> str:
        return f"{self.name}_norm"


@dataclass(frozen=True)
class LayerSpec:
    """No two of its matrices or vectors have the same name."""

    sublayers: tuple[SublayerSpec, ...]

    def matrix_shapes(self, dim: int) -> dict[str, tuple[int, int]]:
        shapes: dict[str, tuple[int, int]] = {}
        for sublayer in self.sublayers:
            shapes |= sublayer.mixer.matrix_shapes(dim)
        return shapes

    def tensor_shapes(self, dim: int) -> dict[str, Shape]:
        """Of all that a checkpoint must hold for it. Any matrix may also have a bias."""
        shapes: dict[str, Shape] = {sublayer.norm_name: (dim,) for sublayer in self.sublayers}
        shapes |= self.matrix_shapes(dim)
        for sublayer in self.sublayers:
            shapes |= sublayer.mixer.vector_shapes()
        return shapes

    def to_json(self) -> dict[str, Any]:
        sublayers = [{"name": sub.name, "mixer": sub.mixer.to_json()} for sub in self.sublayers]
        return {"sublayers": sublayers}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "LayerSpec":
        sublayers = stored["sublayers"]
        return LayerSpec(
            tuple(SublayerSpec(sub["name"], Mixer.from_json(sub["mixer"])) for sub in sublayers)
        )


@dataclass(frozen=True)
class ModelConfig:
    dim: int
    vocab_size: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    ropes: Mapping[str, Rope]  # by cache group
    # By cache group: the most tokens that one was trained to see, where that is limited.
    windows: Mapping[str, int] = field(default_factory=dict)
    trained_length: int | None = None
    rope_limit: int | None = None  # beyond this many tokens, the model has other frequencies
    bos_id: int | None = None  # as the config names it; the tokenizer knows whether prompts use it
    stop_ids: tuple[int, ...] = ()
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def rope(self) -> Rope:
        return self.ropes[GLOBAL]

    @property
    def sliding_window(self) -> int | None:
        return self.windows.get(GLOBAL)

    @property
    def reach(self) -> int | None:
        """How many tokens, itself included, a token was trained to see."""
        return min(filter(None, (self.trained_length, self.sliding_window)), default=None)

    def mixers(self) -> Iterator[Mixer]:
        return (sublayer.mixer for layer in self.layers for sublayer in layer.sublayers)

    def __getattr__(self, name: str) -> int:
        """A size such as `head_dim`, from the first mixer that has it."""
        if not name.startswith("_") and name != "layers":
            for mixer in self.mixers():
                if type(getattr(mixer, name, None)) is int:
                    return getattr(mixer, name)
        raise AttributeError(f"no layer of the model has a size named {name}")

    def cache_groups(self, cache_size: int) -> dict[str, CacheGroup]:
        groups: dict[str, CacheGroup] = {}
        for mixer in self.mixers():
            groups |= mixer.cache_groups(self, cache_size)
        return groups

    def describe(self) -> str:
        mixers = ", ".join(dict.fromkeys(mixer.describe() for mixer in self.mixers()))
        return f"{self.n_layers} layers, dim {self.dim}, {mixers}, vocabulary {self.vocab_size}"

    def difference(self, other: "ModelConfig") -> str | None:
        """The first way in which the arithmetic differs, as "NAME is OURS, not THEIRS"."""
        return next(_differences(self, other), None)

    def to_json(self) -> dict[str, Any]:
        stored = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return stored | {
            "layers": [layer.to_json() for layer in self.layers],
            "ropes": {group: asdict(rope) for group, rope in self.ropes.items()},
            "generation": asdict(self.generation),
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "ModelConfig":
        stored = with_layer_specs(stored)
        return record(
            ModelConfig,
            stored,
            layers=tuple(LayerSpec.from_json(layer) for layer in stored["layers"]),
            ropes={group: record(Rope, rope) for group, rope in stored["ropes"].items()},
            generation=GenerationDefaults.from_json(stored.get("generation", {})),
        )


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _differences(ours: ModelConfig, theirs: ModelConfig) -> Iterator[str]:
    for name in ("dim", "n_layers", "vocab_size", "norm_eps"):
        if not _close(getattr(ours, name), getattr(theirs, name)):
            yield f"{name} is {getattr(ours, name)}, not {getattr(theirs, name)}"

    for index, (own, other) in enumerate(zip(ours.layers, theirs.layers, strict=True)):
        if len(own.sublayers) != len(other.sublayers):
            yield f"layer {index} has {len(own.sublayers)} sublayers, not {len(other.sublayers)}"
        for a, b in zip(own.sublayers, other.sublayers, strict=True):
            expected = b.mixer.to_json()
            for name, value in a.mixer.to_json().items():
                if None not in (value, expected[name]) and value != expected[name]:
                    yield f"{name} is {value}, not {expected[name]}, in layer {index}"

    for group, rope in ours.ropes.items():
        other_rope = theirs.ropes[group]
        same_angles = all(map(_close, rope.frequencies, other_rope.frequencies))
        if not same_angles or not _close(rope.amplitude, other_rope.amplitude):
            yield (
                f"RoPE's slowest frequency is {rope.frequencies[-1]:.3g}, not "
                f"{other_rope.frequencies[-1]:.3g} "
                "(see rope_theta, the scaling keys and `rope_scale_factor`)"
            )
