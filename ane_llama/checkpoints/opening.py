"""Open weights of any format, with their settings and any adapter, as one checkpoint."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.architecture import Architecture
from ane_llama.checkpoints.checkpoint import Checkpoint, describe
from ane_llama.checkpoints.families import family_of
from ane_llama.checkpoints.folding import Folding
from ane_llama.checkpoints.formats import StoredTensor, is_gguf, list_file
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.locate import find_model, open_tokenizer
from ane_llama.checkpoints.meta_shards import join_shards
from ane_llama.checkpoints.mlx_quantization import dequantized, quantized_as
from ane_llama.checkpoints.mlx_tensors import in_hf_layout
from ane_llama.checkpoints.params import apply_factor, check_params, find_settings
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.tensors import (
    HF,
    META_SHARD,
    Tensors,
    by_canonical_name,
    naming_style,
    split_fused,
)
from ane_llama.checkpoints.weight_sets import transformers_set
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer, find_tokenizer
from ane_llama.tokenizers.gguf_vocabulary import gguf_tokenizer

log = logging.getLogger(__name__)

_QUANTIZED_COPY = re.compile(
    r"(-unsloth)?[-_](bnb[-_])?([48]-?bit|int[48]|nf4|gptq|awq)\b.*", re.IGNORECASE
)

Opened = tuple[Checkpoint, Settings]


def open_checkpoint(
    source: str | Path,
    params: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    rope_scale_factor: float | None = None,
    adapter: str | Path | None = None,
) -> Checkpoint:
    """A file, a folder or a Hugging Face id. Names and shapes are checked; no weights are read."""
    files, lora = find_model(source, adapter)
    if lora and not files:
        checkpoint, settings = _open_base(lora, params, rope_scale_factor)
    else:
        checkpoint, settings = _open(files, params, rope_scale_factor)
    if lora:
        checkpoint = _with_adapter(checkpoint, settings, lora)
    return replace(
        checkpoint, named_tokenizer=None if tokenizer is None else open_tokenizer(tokenizer)
    )


def _open_base(adapter: Adapter, params: str | Path | None, factor: float | None) -> Opened:
    wanted = "base" if adapter.files.by_mlx else "float base"
    way_out = f"Give the {wanted} as `checkpoint`, and {adapter.folder} as `adapter`."
    base = adapter.base
    if base is None:
        raise AneLlamaError(f"{adapter.files.config} names no base model. {way_out}")
    suffix = _QUANTIZED_COPY.search(base)
    # Before gigabytes are downloaded. MLX's quantized copies are read.
    if suffix and not adapter.files.by_mlx and not Path(base).exists():
        raise AneLlamaError(
            f"the adapter's base, {base}, is a quantized copy, most likely of "
            f"{base[: suffix.start()]}. {way_out}"
        )
    try:
        files, other = find_model(base, None)
        if other:
            raise AneLlamaError(f"{other.folder} holds a LoRA adapter itself.")
        return _open(files, params, factor)
    except AneLlamaError as error:
        raise AneLlamaError(
            f"the adapter's base, {base}, cannot be used: {error} {way_out}"
        ) from error


def _with_adapter(base: Checkpoint, settings: Settings, adapter: Adapter) -> Checkpoint:
    leftovers = base.family.leftover_names(base.config.layers)
    vocab_size = adapter.fit(base.tensors, base.family, bool(settings.tied), leftovers)

    def tokenizer() -> Tokenizer | None:
        if is_gguf(base.weight_files[0]):
            return find_tokenizer(adapter.folder) or base.own_tokenizer()
        return find_tokenizer(base.folder, adapter.folder)

    config = replace(
        base.config,
        vocab_size=vocab_size,
        stop_ids=tuple(dict.fromkeys(base.config.stop_ids + adapter.stop_ids)),
        generation=adapter.generation(base.config.generation),
    )
    return replace(base, config=config, adapter=adapter, own_tokenizer=cache(tokenizer))


def _open(files: list[Path], params: str | Path | None, factor: float | None) -> Opened:
    if is_gguf(files[0]):
        return _open_gguf(Gguf.read(files), files, params, factor)
    listings, embedded = zip(*map(list_file, files), strict=True)
    style = naming_style(chain.from_iterable(listings))
    settings = find_settings(params, files[0].parent, style, embedded[0])
    settings = replace(settings, rope=apply_factor(settings, factor))
    is_meta_shard = META_SHARD.fullmatch(files[0].name)
    if style == HF and not is_meta_shard:
        return _open_hf(files, list(chain.from_iterable(listings)), settings), settings

    family = family_of(settings)
    if is_meta_shard:
        shards = [by_canonical_name(_spelled(listing), family, style) for listing in listings]
        tensors = join_shards(files, shards, settings)
    else:
        tensors = by_canonical_name(_spelled(chain.from_iterable(listings)), family, style)
    checkpoint = _checkpoint(files, tensors, settings, style)
    if style != HF:
        checkpoint = replace(
            checkpoint,
            interleaved=not settings.half_split,
            order_from="default" if settings.half_split is None else "settings",
        )
    return checkpoint, settings


def _spelled(tensors: Iterable[StoredTensor]) -> list[tuple[str, StoredTensor]]:
    return [(tensor.name, tensor) for tensor in tensors]


def _open_hf(files: list[Path], stored: list[StoredTensor], settings: Settings) -> Checkpoint:
    folder, family = files[0].parent, family_of(settings)
    if settings.half_split is False:
        log.info(
            'Hugging Face tensors have a known Q/K order, so "use_hf_rope": false is not used.'
        )
    restored = in_hf_layout(dequantized(stored, Path(settings.source)), family)
    tensors = by_canonical_name(_spelled(restored), family, HF)
    own_config = Path(settings.source).resolve() == (folder / "config.json").resolve()
    as_in_transformers = own_config and restored == stored and transformers_set(folder) == files
    return replace(
        _checkpoint(files, tensors, settings, HF),
        hf_folder=folder if as_in_transformers else None,
        quantized_as=quantized_as(tensors.values()),
    )


def _open_gguf(
    gguf: Gguf, files: list[Path], params: str | Path | None, factor: float | None
) -> Opened:
    if factor is not None:
        raise AneLlamaError(
            f"`rope_scale_factor` would have no effect: {gguf.path} states its RoPE. Leave it out."
        )
    settings = gguf.settings()
    tensors = by_canonical_name(gguf.hf_tensors(), family_of(settings), HF)
    checkpoint = _checkpoint(files, tensors, settings, HF)
    if params is not None:
        check_params(params, checkpoint.config)
    opened = replace(
        checkpoint,
        interleaved=gguf.form.interleaved,
        own_tokenizer=lambda: gguf_tokenizer(gguf.values, gguf.path) or checkpoint.own_tokenizer(),
        quantized_as=gguf.quantized_as,
    )
    return opened, settings


def _checkpoint(files: list[Path], tensors: Tensors, settings: Settings, style: int) -> Checkpoint:
    family = family_of(settings)
    tensors = split_fused(tensors, family, settings)
    shared = tensors.get("embedding") or tensors.get("head")
    if settings.tied and shared:
        tensors = {"embedding": shared, "head": shared} | tensors
    config = Architecture(tensors, settings, style, describe(files)).config()
    return Checkpoint(
        config=config,
        family=family,
        weight_files=tuple(files),
        settings_files=settings.files,
        tensors=tensors,
        folding=Folding.of(settings, config),
        rope=settings.rope,
        own_tokenizer=cache(partial(find_tokenizer, files[0].parent)),
    )
