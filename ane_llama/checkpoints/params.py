"""Find and read a model's params file, and hold it against the weights or an exported model."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from ane_llama.checkpoints.hf_config import read_hf_config
from ane_llama.checkpoints.meta_params import read_meta_params
from ane_llama.checkpoints.settings import RopeSettings, Settings
from ane_llama.checkpoints.tensors import HF
from ane_llama.config import Rope
from ane_llama.errors import AneLlamaError
from ane_llama.files import named, read_json
from ane_llama.model.spec import ModelConfig


def read_settings(path: Path) -> Settings:
    values = read_json(path)
    if values.keys() & {"model_type", "hidden_size", "num_attention_heads"}:
        return read_hf_config(path, values)
    if values.keys() & {"dim", "n_heads"}:
        return replace(read_meta_params(str(path), values), files=(path,))
    raise AneLlamaError(
        f'{path} has neither "n_heads" nor "num_attention_heads". '
        "Give the params.json or config.json."
    )


def check_params(path: str | Path, config: ModelConfig) -> None:
    """Raise if the file describes another model than the one exported with `config`."""
    settings = read_settings(Path(path).expanduser())

    def mismatch(stated: str, exported: str) -> AneLlamaError:
        return AneLlamaError(
            f"{path} has {stated}, but the model was exported with {exported}. "
            "Leave out `params`: the model's file knows its own."
        )

    for size, value in settings.sizes.items():
        if value != getattr(config, size):
            raise mismatch(settings.quotes[size], f"{size} {getattr(config, size)}")
    if not math.isclose(settings.norm_eps, config.norm_eps, rel_tol=1e-6):
        raise mismatch(f"norm_eps {settings.norm_eps:g}", f"norm_eps {config.norm_eps:g}")

    # What the file leaves open, the export may have been told or have found.
    rope, exported = settings.rope, config.rope
    if not rope.theta_stated:
        rope = replace(rope, theta=_theta(exported))
    if not rope.factor_stated:
        rope = _with_exported_factor(rope, config)
    stated = rope.build(2 * len(exported.frequencies))
    ours, theirs = ((*each.frequencies, each.amplitude) for each in (stated, exported))
    if not np.allclose(ours, theirs, atol=0):
        raise mismatch(
            f"rope_theta {rope.theta:.7g} and {rope.kind} scaling ({_in_words(stated)})",
            f"rope_theta {_theta(exported):.7g} ({_in_words(exported)})",
        )


def _theta(rope: Rope) -> float:
    """Scaling leaves the ratio of the two fastest channels alone."""
    rotary = [frequency for frequency in rope.frequencies if frequency]
    return (rotary[0] / rotary[:2][-1]) ** len(rotary)


def _in_words(rope: Rope) -> str:
    return f"slowest frequency {rope.frequencies[-1]:.4g}, amplitude {rope.amplitude:.4g}"


def _with_exported_factor(rope: RopeSettings, config: ModelConfig) -> RopeSettings:
    """Recover `rope_scale_factor` from the slowest frequency, which is linear in 1 / factor."""
    unscaled, floor = (
        replace(rope, factor=factor).build(config.head_dim).frequencies[-1]
        for factor in (1, math.inf)
    )
    slowest = config.rope.frequencies[-1]
    if floor < slowest < unscaled * (1 - 1e-9):
        return replace(rope, factor=(unscaled - floor) / (slowest - floor))
    return replace(rope, factor=8)  # the export is not scaled so, which any real factor shows


def find_settings(
    params: str | Path | None, folder: Path, style: int, own: Settings | None
) -> Settings:
    """The params file, held against and completed by what the weights say of themselves."""
    names = ("config.json", "params.json") if style == HF else ("params.json", "config.json")
    beside = next(filter(None, (named(folder, name) for name in names)), None)
    path = beside if params is None else Path(params).expanduser()
    if path is None:
        if own is None:
            raise AneLlamaError(
                f"{folder} has no params.json or config.json. Give one with `params`."
            )
        return own
    settings = read_settings(path)
    has_own_config = beside is not None and beside.name.lower() == "config.json" and path != beside
    if beside and style == HF and has_own_config and settings.model_type is None:
        own = read_settings(beside)
    if own is None:
        return settings
    for size in sorted(own.sizes.keys() & settings.sizes.keys()):
        if own.sizes[size] != settings.sizes[size]:
            raise AneLlamaError(
                f"{path} has {settings.quotes[size]}, but {own.source} has {own.quotes[size]}. "
                "Give the params and weights of one model."
            )
    rope = settings.rope
    if not rope.theta_stated and own.rope.theta_stated:
        rope = replace(rope, theta=own.rope.theta, theta_stated=True)
    return replace(
        settings,
        rope=rope,
        generation=settings.generation if settings.model_type else own.generation,
        files=settings.files + own.files,
        tied=own.tied if settings.tied is None else settings.tied,
        trained_length=settings.trained_length or own.trained_length,
        bos_id=own.bos_id if settings.bos_id is None else settings.bos_id,
        stop_ids=tuple(dict.fromkeys(settings.stop_ids + own.stop_ids)),
    )


def apply_factor(settings: Settings, factor: float | None) -> RopeSettings:
    rope = settings.rope
    if factor is None:
        if not rope.factor_stated and rope.factor == 1:
            raise AneLlamaError(
                f'{settings.source} has "use_scaled_rope" but no factor, and is not a model whose '
                "factor is known. Give `rope_scale_factor`: Llama 3.1 uses 8, Llama 3.2 uses 32."
            )
        return rope
    if rope.factor_stated:
        reason = f"states the factor {rope.factor:g}"
        if rope.kind == "default":
            reason = "has no RoPE scaling"
        raise AneLlamaError(
            f"`rope_scale_factor` {factor:g} would have no effect: {settings.source} {reason}. "
            "Leave it out."
        )
    return replace(rope, factor=factor)
