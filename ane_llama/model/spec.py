"""A model's architecture as data: each layer is a list of sublayers, and each of those a mixer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ane_llama.config import GLOBAL, GenerationDefaults, Rope
from ane_llama.model.interface import CacheGroup
from ane_llama.model.mixers import LayerInput, Mixer
from ane_llama.model.mixers.base import Shape
from ane_llama.model.released import with_layer_specs
from ane_llama.records import record


@dataclass(frozen=True)
class SublayerSpec:
    """A mixer on the residual stream, with its norms, and an add back to the stream."""

    name: str
    mixer: Mixer
    pre_norm: bool = True
    post_norm: bool = False  # between the mixer and the add
    scales_stream: bool = False  # by a learned number, after the add

    def own_tensors(self) -> dict[str, str]:
        """The checkpoint's names for those that it has, by their fields in a `Sublayer`."""
        present = {
            "gain": self.pre_norm and f"{self.name}_norm",
            "post_gain": self.post_norm and f"{self.name}_post_norm",
            "stream_scale": self.scales_stream and "stream_scale",
        }
        return {field: name for field, name in present.items() if name}

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"mixer": self.mixer.to_json()}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "SublayerSpec":
        return record(SublayerSpec, stored, mixer=Mixer.from_json(stored["mixer"]))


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
        shapes: dict[str, Shape] = {
            name: (1,) if field == "stream_scale" else (dim,)
            for sublayer in self.sublayers
            for field, name in sublayer.own_tensors().items()
        }
        shapes |= self.matrix_shapes(dim)
        for sublayer in self.sublayers:
            shapes |= sublayer.mixer.vector_shapes()
        return shapes

    def to_json(self) -> dict[str, Any]:
        return {"sublayers": [sublayer.to_json() for sublayer in self.sublayers]}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "LayerSpec":
        return LayerSpec(tuple(map(SublayerSpec.from_json, stored["sublayers"])))


@dataclass(frozen=True)
class ModelConfig:
    dim: int
    vocab_size: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    ropes: Mapping[str, Rope]  # by cache group
    # By cache group: the most tokens that one was trained to see, where that is limited.
    windows: Mapping[str, int] = field(default_factory=dict)
    logit_cap: float | None = None  # a logit x becomes cap * tanh(x / cap)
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

    def sublayers(self) -> Iterator[SublayerSpec]:
        return (sublayer for layer in self.layers for sublayer in layer.sublayers)

    def mixers(self) -> Iterator[Mixer]:
        return (sublayer.mixer for sublayer in self.sublayers())

    @property
    def table_shape(self) -> tuple[int, int] | None:
        """Of a token's per-layer embeddings: how many layers have one, and its width."""
        widths = [mixer.width for mixer in self.mixers() if isinstance(mixer, LayerInput)]
        return (len(widths), widths[0]) if widths else None

    def __getattr__(self, name: str) -> int:
        """A size such as `head_dim`, from the first mixer that has it."""
        if not name.startswith("_") and name != "layers":
            for mixer in self.mixers():
                if type(getattr(mixer, name, None)) is int:
                    return getattr(mixer, name)
        raise AttributeError(f"no layer of the model has a size named {name}")

    def cache_groups(self, cache_size: int) -> dict[str, CacheGroup]:
        """The global one comes first, and stands for the cache where one must."""
        groups: dict[str, CacheGroup] = {}
        for mixer in self.mixers():
            groups |= mixer.cache_groups(self, cache_size)
        return dict(sorted(groups.items(), key=lambda entry: entry[0] != GLOBAL))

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

    for name in ("logit_cap", "windows"):
        if getattr(ours, name) != getattr(theirs, name):
            yield f"{name} is {getattr(ours, name)}, not {getattr(theirs, name)}"

    for index, (own, other) in enumerate(zip(ours.layers, theirs.layers, strict=True)):
        if len(own.sublayers) != len(other.sublayers):
            yield f"layer {index} has {len(own.sublayers)} sublayers, not {len(other.sublayers)}"
        for a, b in zip(own.sublayers, other.sublayers, strict=True):
            expected = b.to_json() | b.mixer.to_json()
            stated = a.to_json() | a.mixer.to_json()
            del stated["mixer"]
            for name, value in stated.items():
                if None not in (value, expected[name]) and value != expected[name]:
                    yield f"{name} is {value}, not {expected[name]}, in layer {index}"

    for group, rope in ours.ropes.items():
        other_rope = theirs.ropes[group]
        if rope.query_growth != other_rope.query_growth:
            yield f"the queries' growth is {rope.query_growth}, not {other_rope.query_growth}"
        same_angles = all(map(_close, rope.frequencies, other_rope.frequencies))
        if not same_angles or not _close(rope.amplitude, other_rope.amplitude):
            yield (
                f"RoPE's slowest frequency is {rope.frequencies[-1]:.3g}, not "
                f"{other_rope.frequencies[-1]:.3g} "
                "(see rope_theta, the scaling keys and `rope_scale_factor`)"
            )
