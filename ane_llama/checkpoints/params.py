"""Read a params file of either kind, and hold it against an exported model."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from ane_llama.checkpoints.hf_config import read_hf_config
from ane_llama.checkpoints.meta_params import read_meta_params
from ane_llama.checkpoints.rope import RopeRecipe
from ane_llama.checkpoints.settings import Settings
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_json


def read_settings(path: Path) -> Settings:
    values = read_json(path)
    if values.keys() & {"model_type", "hidden_size", "num_attention_heads"}:
        return read_hf_config(path, values)
    if values.keys() & {"dim", "n_heads"}:
        return read_meta_params(str(path), values)
    raise AneLlamaError(f'{path} has neither "n_heads" nor "num_attention_heads". Give the params.json or config.json.')


def check_params(path: str | Path, config: ModelConfig) -> None:
    """Raise if the file describes another model than the one exported with `config`."""
    settings = read_settings(Path(path).expanduser())

    def mismatch(stated: str, exported: str) -> AneLlamaError:
        return AneLlamaError(
            f"{path} has {stated}, but the model was exported with {exported}. "
            "Leave out --params: the .pte knows its own."
        )

    for size, value in settings.sizes.items():
        if value != getattr(config, size):
            raise mismatch(settings.quotes[size], f"{size} {getattr(config, size)}")
    if not math.isclose(settings.norm_eps, config.norm_eps, rel_tol=1e-6):
        raise mismatch(f"norm_eps {settings.norm_eps:g}", f"norm_eps {config.norm_eps:g}")

    recipe = settings.rope if settings.rope.factor_stated else _with_exported_factor(settings.rope, config)
    stated, exported = recipe.build(config.head_dim), config.rope
    if not np.allclose((*stated.frequencies, stated.amplitude), (*exported.frequencies, exported.amplitude), atol=0):
        # Scaling leaves the ratio of the two fastest channels alone.
        theta = (exported.frequencies[0] / exported.frequencies[:2][-1]) ** (config.head_dim / 2)
        raise mismatch(
            f"rope_theta {recipe.theta:.7g} and {recipe.kind} scaling "
            f"(slowest frequency {stated.frequencies[-1]:.4g}, amplitude {stated.amplitude:.4g})",
            f"rope_theta {theta:.7g} "
            f"(slowest frequency {exported.frequencies[-1]:.4g}, amplitude {exported.amplitude:.4g})",
        )


def _with_exported_factor(recipe: RopeRecipe, config: ModelConfig) -> RopeRecipe:
    """Recover --rope_scale_factor from the slowest frequency, which is linear in 1 / factor."""
    unscaled, floor = (
        replace(recipe, factor=factor).build(config.head_dim).frequencies[-1] for factor in (1, math.inf)
    )
    slowest = config.rope.frequencies[-1]
    if floor < slowest < unscaled * (1 - 1e-9):
        return replace(recipe, factor=(unscaled - floor) / (slowest - floor))
    return replace(recipe, factor=8)  # the export is not scaled this way, so any real factor shows it
