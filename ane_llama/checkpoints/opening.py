"""Bring weight files and their settings together as a checked `Checkpoint`."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from ane_llama.checkpoints.checkpoint import Checkpoint, layout_setting
from ane_llama.checkpoints.meta_params import read_model_args
from ane_llama.checkpoints.meta_shards import META_SHARD, check_shard_count, join_shards
from ane_llama.checkpoints.names import HF, by_canonical_name, naming_style
from ane_llama.checkpoints.params import read_settings
from ane_llama.checkpoints.rope import RopeRecipe
from ane_llama.checkpoints.safetensors_file import list_safetensors
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.shapes import check_names, settle_sizes
from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.checkpoints.torch_file import list_torch
from ane_llama.checkpoints.weight_files import find_weights, transformers_set
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes, refuse_placeholder

logger = logging.getLogger(__name__)


def open_checkpoint(
    source: str | Path, params: str | Path | None = None, *, rope_scale_factor: float | None = None
) -> Checkpoint:
    """Open a file, a folder or a Hugging Face id. Names and shapes are checked; no weights are read."""
    files = find_weights(source)
    folder = files[0].parent
    description = str(files[0]) + (f" to {files[-1].name}" if len(files) > 1 else "")
    listings, embedded = zip(*map(_list_file, files), strict=True)
    stored = [tensor for listing in listings for tensor in listing]
    style = naming_style(stored)
    settings = _find_settings(params, folder, style, embedded[0])
    recipe = _apply_factor(settings, rope_scale_factor)

    if META_SHARD.fullmatch(files[0].name):
        tensors = join_shards(files, [by_canonical_name(listing, style) for listing in listings])
        check_shard_count(files, tensors, settings)
    else:
        tensors = by_canonical_name(stored, style)
    if settings.tied and (shared := tensors.get("embedding") or tensors.get("head")):
        tensors = {"embedding": shared, "head": shared} | tensors
    n_layers = check_names(tensors, settings, style, description)
    sizes = settle_sizes(tensors, settings) | {"n_layers": n_layers}

    config = ModelConfig(
        **sizes,
        norm_eps=settings.norm_eps,
        rope=recipe.build(sizes["head_dim"]),
        trained_length=settings.trained_length,
        sliding_window=settings.sliding_window,
        bos_id=settings.bos_id,
        stop_ids=settings.stop_ids,
    )
    if style == HF:
        if settings.half_split is False:
            logger.info('Hugging Face tensors have a known Q/K order, so "use_hf_rope": false is not used.')
        own_config = Path(settings.source).resolve() == (folder / "config.json").resolve()
        hf_folder = folder if own_config and transformers_set(folder) == files else None
        return Checkpoint(config, description, folder, hf_folder, None, False, tensors)
    interleaved = not settings.half_split
    fix = layout_setting(interleaved=not interleaved)
    return Checkpoint(config, description, folder, None, fix, interleaved, tensors)


def _list_file(path: Path) -> tuple[list[StoredTensor], Settings | None]:
    """The file's tensors, and the settings that it carries itself. Its content decides the format."""
    start = read_bytes(path, 256)
    refuse_placeholder(start, path)
    if start.startswith((b"PK\x03\x04", b"\x80")) and start[8:9] != b"{":
        tensors, model_args = list_torch(path)
        return tensors, read_model_args(f"model_args of {path}", model_args) if model_args else None
    if start[8:9] == b"{":
        return list_safetensors(path), None
    raise AneLlamaError(
        f"{path} is neither safetensors nor a PyTorch checkpoint. It may be cut off, or in a format that is "
        "not read (GGUF, llama2.c's .bin). Use the .safetensors, .pth or .pt that it was made from."
    )


def _find_settings(params: str | Path | None, folder: Path, style: int, own: Settings | None) -> Settings:
    """The params file, held against and completed by what the weights say of themselves."""
    names = ("config.json", "params.json") if style == HF else ("params.json", "config.json")
    beside = next((folder / name for name in names if (folder / name).exists()), None)
    path = beside if params is None else Path(params).expanduser()
    if path is None:
        if own is None:
            raise AneLlamaError(f"{folder} has no params.json or config.json. Give one with --params.")
        return own
    settings = read_settings(path)
    if style == HF and beside and beside.name == "config.json" and path != beside and settings.tied is None:
        own = read_settings(beside)
    if own is None:
        return settings
    for size in sorted(own.sizes.keys() & settings.sizes.keys()):
        if own.sizes[size] != settings.sizes[size]:
            raise AneLlamaError(
                f"{path} has {settings.quotes[size]}, but {own.source} has {own.quotes[size]}. "
                "Give the params and weights of one model."
            )
    return replace(
        settings,
        tied=own.tied if settings.tied is None else settings.tied,
        trained_length=settings.trained_length or own.trained_length,
        bos_id=own.bos_id if settings.bos_id is None else settings.bos_id,
        stop_ids=tuple(dict.fromkeys(settings.stop_ids + own.stop_ids)),
    )


def _apply_factor(settings: Settings, factor: float | None) -> RopeRecipe:
    recipe = settings.rope
    if factor is None:
        if not recipe.factor_stated and recipe.factor == 1:
            raise AneLlamaError(
                f'{settings.source} has "use_scaled_rope" but no factor, and is not a model whose factor is '
                "known. Give --rope_scale_factor: Llama 3.1 uses 8, Llama 3.2 uses 32."
            )
        return recipe
    if recipe.factor_stated:
        reason = "has no RoPE scaling" if recipe.kind == "default" else f"states the factor {recipe.factor:g}"
        raise AneLlamaError(
            f"--rope_scale_factor {factor:g} would have no effect: {settings.source} {reason}. Leave it out."
        )
    if not 1 < factor < math.inf:
        raise AneLlamaError(f"--rope_scale_factor must be greater than 1, not {factor:g}.")
    return replace(recipe, factor=factor)
