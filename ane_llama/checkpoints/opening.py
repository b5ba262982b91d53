"""Open weights of any format, with their settings and any adapter, as one checkpoint."""

import logging
import re
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.architecture import Architecture
from ane_llama.checkpoints.checkpoint import Checkpoint, describe
from ane_llama.checkpoints.families import family_of
from ane_llama.checkpoints.folding import Folding
from ane_llama.checkpoints.formats import is_gguf, list_file
from ane_llama.checkpoints.gguf_file import Gguf
from ane_llama.checkpoints.locate import find_model, open_tokenizer, transformers_set
from ane_llama.checkpoints.meta_shards import join_shards
from ane_llama.checkpoints.params import apply_factor, check_params, find_settings
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.tensors import (
    HF,
    META_SHARD,
    Tensors,
    by_canonical_name,
    hf_modules,
    naming_style,
    split_fused,
)
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer, find_tokenizer
from ane_llama.tokenizers.gguf_vocabulary import gguf_tokenizer

log = logging.getLogger(__name__)

_QUANTIZED_COPY = re.compile(
    r"(-unsloth)?[-_](bnb[-_])?([48]-?bit|int[48]|nf4|gptq|awq)\b.*", re.IGNORECASE
)


def open_checkpoint(
    source: str | Path,
    params: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    rope_scale_factor: float | None = None,
    adapter: str | Path | None = None,
) -> Checkpoint:
    """A file, a folder or a Hugging Face id. Names and shapes are checked; no weights are read."""
    files, folder = find_model(source, adapter)
    lora = Adapter(folder) if folder else None
    if lora and not files:
        checkpoint = _open_base(lora, params, rope_scale_factor)
    else:
        checkpoint = _open(files, params, rope_scale_factor)
    checkpoint = _with_adapter(checkpoint, lora) if lora else checkpoint
    return replace(
        checkpoint, named_tokenizer=None if tokenizer is None else open_tokenizer(tokenizer)
    )


def _open_base(adapter: Adapter, params: str | Path | None, factor: float | None) -> Checkpoint:
    way_out = f"Give the float base as `checkpoint`, and {adapter.folder} as `adapter`."
    base = adapter.base
    if base is None:
        raise AneLlamaError(f"{adapter.files[0]} names no base model. {way_out}")
    suffix = _QUANTIZED_COPY.search(base)
    if suffix and not Path(base).exists():  # before gigabytes are downloaded
        raise AneLlamaError(
            f"the adapter's base, {base}, is a quantized copy, most likely of "
            f"{base[: suffix.start()]}. {way_out}"
        )
    try:
        files, other = find_model(base, None)
        if other:
            raise AneLlamaError(f"{other} holds a LoRA adapter itself.")
        return _open(files, params, factor)
    except AneLlamaError as error:
        raise AneLlamaError(
            f"the adapter's base, {base}, cannot be used: {error} {way_out}"
        ) from error


def _with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    tied = base.tensors["head"] is base.tensors["embedding"]
    vocab_size = adapter.fit(base.tensors, tied, hf_modules(base.family))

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
    return replace(base, config=config, adapter=adapter, own_tokenizer=tokenizer)


def _open(files: list[Path], params: str | Path | None, factor: float | None) -> Checkpoint:
    if is_gguf(files[0]):
        return _open_gguf(Gguf.read(files), files, params, factor)
    folder = files[0].parent
    listings, embedded = zip(*map(list_file, files), strict=True)
    style = naming_style(tensor for listing in listings for tensor in listing)
    settings = find_settings(params, folder, style, embedded[0])
    settings = replace(settings, rope=apply_factor(settings, factor))
    family = family_of(settings)
    spelled = [[(tensor.name, tensor) for tensor in listing] for listing in listings]
    if META_SHARD.fullmatch(files[0].name):
        shards = [by_canonical_name(listing, family, style) for listing in spelled]
        tensors = join_shards(files, shards, settings)
    else:
        tensors = by_canonical_name(chain.from_iterable(spelled), family, style)
    checkpoint = _checkpoint(files, tensors, settings, style)
    if style != HF:
        is_silent = settings.half_split is None
        return replace(
            checkpoint,
            interleaved=not settings.half_split,
            order_from="default" if is_silent else "settings",
        )
    if settings.half_split is False:
        log.info(
            'Hugging Face tensors have a known Q/K order, so "use_hf_rope": false is not used.'
        )
    own_config = Path(settings.source).resolve() == (folder / "config.json").resolve()
    if own_config and transformers_set(folder) == files:
        return replace(checkpoint, hf_folder=folder)
    return checkpoint


def _open_gguf(
    gguf: Gguf, files: list[Path], params: str | Path | None, factor: float | None
) -> Checkpoint:
    if factor is not None:
        raise AneLlamaError(
            f"`rope_scale_factor` would have no effect: {gguf.path} states its RoPE. Leave it out."
        )
    settings = gguf.settings()
    tensors = by_canonical_name(gguf.hf_tensors(), family_of(settings), HF)
    checkpoint = _checkpoint(files, tensors, settings, HF)
    if params is not None:
        check_params(params, checkpoint.config)
    return replace(
        checkpoint,
        interleaved=gguf.form.interleaved,
        own_tokenizer=lambda: gguf_tokenizer(gguf.values, gguf.path) or checkpoint.own_tokenizer(),
        quantized_as=gguf.quantized_as,
    )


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
