"""RoPE's keys in a Hugging Face config.json: flat, nested, or nested by the type of layer."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ane_llama.checkpoints.families import Family
from ane_llama.checkpoints.settings import FULL, SLIDING, Keys, RopeSettings
from ane_llama.errors import AneLlamaError

_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
}
# These may stand at the top, or nested with the scaling.
POSITION_KEYS = ("rope_theta", "original_max_position_embeddings")
ROPE_KEYS = (*POSITION_KEYS, "partial_rotary_factor")
NESTS = ("rope_scaling", "rope_parameters")


@dataclass(frozen=True)
class StatedRope:
    """The keys for one type of layer, each in one spelling."""

    keys: Keys
    family: Family

    @staticmethod
    def by_layer_type(model: Keys, family: Family) -> dict[str, "StatedRope"]:
        nests = {name: model.values.get(name) or {} for name in NESTS}
        for name, nest in nests.items():
            if not isinstance(nest, dict):
                raise model.invalid(name, "an object or null")
        entries = (entry for nest in nests.values() for entry in nest.items())
        by_type = {kind: keys for kind, keys in entries if isinstance(keys, dict)}
        unknown = by_type.keys() - {FULL, SLIDING}
        if unknown:
            raise AneLlamaError(
                f'{model.source} sets RoPE by layer type ("{min(unknown)}"), and only "{FULL}" and '
                f'"{SLIDING}" are implemented.'
            )
        flat = {name: _without(nest, by_type) for name, nest in nests.items()}
        top = {key: model.values.get(key) for key in ROPE_KEYS}
        full = _merged(model, family, top, flat | {FULL: by_type.get(FULL, {})})
        sliding = family.sliding_rope(model, full)
        if SLIDING in by_type:
            stated = _merged(model, family, {}, {SLIDING: by_type[SLIDING]})
            sliding = {"rope_theta": sliding.get("rope_theta")} | stated
        defaults = {key: family.defaults.get(key) for key in ROPE_KEYS}
        return {
            kind: StatedRope(Keys(model.source, defaults | values), family)
            for kind, values in ((FULL, full), (SLIDING, sliding))
        }

    @property
    def scaling(self) -> str:
        return self.keys.values.get("rope_type") or "default"

    @property
    def implemented(self) -> dict[str, tuple]:
        """The keys of which only some values are."""
        only: dict[str, tuple] = {"rope_type": tuple(_SCALING_KEYS)}
        # In such a family only the scalings read a partial factor, and then do not fit the heads.
        if self.scaling not in ("default", "proportional") and not self.family.partial_rope:
            only["partial_rotary_factor"] = (1,)
        return only

    @property
    def read(self) -> tuple[str, ...]:
        return ("rope_type", *POSITION_KEYS, *_SCALING_KEYS[self.scaling], *self.family.keys)

    def settings(self, model: Keys) -> RopeSettings:
        keys = self.keys
        rope = replace(_scaled(keys, self.scaling, model), theta_stated="rope_theta" in keys)
        if self.family.partial_rope and self.scaling != "proportional":
            rope = replace(rope, share=keys.number("partial_rotary_factor", 1, high=1))
        growth = self.family.query_growth
        if growth and keys.values.get(growth):
            period = keys.size("original_max_position_embeddings")
            rope = replace(rope, query_growth=keys.number(growth, high=10), query_period=period)
        return rope


def _without(nest: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in nest.items() if key not in keys}


def _merged(
    model: Keys, family: Family, top: dict[str, Any], nests: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    merged = {key: value for key, value in top.items() if value is not None}
    for name, nest in nests.items():
        for spelling, value in nest.items():
            key = "rope_type" if spelling == "type" else spelling
            value = family.scalings.get(str(value), value) if key == "rope_type" else value
            if value is not None and merged.setdefault(key, value) != value:
                raise AneLlamaError(
                    f'{model.source} has a conflict: "{key}" is {merged[key]}, but "{spelling}" in '
                    f'"{name}" is {value}. Remove the wrong one.'
                )
    return merged


def _scaled(keys: Keys, kind: str, model: Keys) -> RopeSettings:
    theta = keys.number("rope_theta", 10000, low=1)
    if kind == "default":
        return RopeSettings(theta)
    if kind == "linear":
        return RopeSettings(theta, kind, keys.number("factor", low=1e-3))
    if kind == "proportional":
        proportion = keys.number("partial_rotary_factor", 1, high=1)
        return RopeSettings(theta, kind, keys.number("factor", 1, low=1e-3), proportion=proportion)
    original = keys.optional_size("original_max_position_embeddings")
    length = original or model.size("max_position_embeddings")
    implied = None
    if kind != "llama3" and "factor" not in keys:
        implied = model.size("max_position_embeddings") / length
    factor = keys.number("factor", implied, low=1e-3)
    if kind == "llama3":
        slow, fast = keys.number("low_freq_factor"), keys.number("high_freq_factor")
        return RopeSettings(
            theta, kind, factor, original_length=length, slow_cycles=slow, fast_cycles=fast
        )
    if kind == "longrope":
        short, long = keys.numbers("short_factor"), keys.numbers("long_factor")
        usual = math.sqrt(1 + math.log(max(factor, 1), max(length, 2)))
        amplitude = keys.number("attention_factor", usual, high=100)
        return RopeSettings(
            theta,
            kind,
            amplitude=amplitude,
            divisors=short,
            limit=None if short == long else length,
        )
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if keys.values.get("mscale") and keys.values.get("mscale_all_dim"):
        amplitude = 1 + growth * keys.number("mscale")
        amplitude /= 1 + growth * keys.number("mscale_all_dim")
    return RopeSettings(
        theta,
        kind,
        factor,
        original_length=length,
        slow_cycles=keys.number("beta_slow", 1),
        fast_cycles=keys.number("beta_fast", 32),
        whole_channels=keys.flag("truncate", True),
        amplitude=keys.number("attention_factor", amplitude, high=100),
    )
