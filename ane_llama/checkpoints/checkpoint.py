"""A checkpoint: a settled config, and tensors read on demand under canonical names."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints.formats import StoredTensor, list_file
from ane_llama.checkpoints.locate import find_weights, open_tokenizer, transformers_set
from ane_llama.checkpoints.params import apply_factor, find_settings
from ane_llama.checkpoints.tensors import (
    HF,
    LINEARS,
    META_SHARD,
    ROLES,
    by_canonical_name,
    check_names,
    check_shard_count,
    join_shards,
    naming_style,
    role,
    settle_sizes,
)
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer, find_tokenizer

_FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    description: str  # which weight files are used
    files: tuple[Path, ...]  # the weights, then the settings
    weight_count: int
    hf_folder: Path | None  # set when transformers could load this very checkpoint
    qk_layout_fix: str | None  # the setting that selects the other Q/K order; None when the order is certain
    interleaved: bool  # the files pair Q and K rows 2i and 2i + 1, as Meta does
    tensors: dict[str, StoredTensor] = field(repr=False)
    named_tokenizer: Tokenizer | None = None

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def weight_files(self) -> list[Path]:
        return list(self.files[: self.weight_count])

    @property
    def reading(self) -> dict[str, Any]:
        """What turns those files into weights, beside the config."""
        return {"interleaved": self.interleaved}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """For work that can do without one: the folder may hold none, or another model's."""
        tokenizer = self.named_tokenizer or find_tokenizer(self.folder)
        try:
            if tokenizer:
                tokenizer.fit_to(self.config.vocab_size)
        except AneLlamaError as error:
            if self.named_tokenizer:
                raise
            log.warning("the tokenizer in %s is not used. %s", self.folder, error)
            return None
        return tokenizer

    def required_tokenizer(self) -> Tokenizer:
        if (tokenizer := self.named_tokenizer or find_tokenizer(self.folder)) is None:
            raise AneLlamaError(f"there is no tokenizer in {self.folder}. Name one with `tokenizer`.")
        tokenizer.fit_to(self.config.vocab_size)
        return tokenizer

    def has(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str) -> torch.Tensor:
        """A fresh copy in the stored dtype. Matrices are [out, in]; Q and K rows are in half-split order."""
        stored = self.tensors[name]
        tensor = stored.load()
        peak = torch.stack(tensor.aminmax()).abs().max().item()
        if not peak <= _FP16_MAX:
            raise AneLlamaError(
                f"Tensor {stored.name} in {stored.file} holds a value of size {peak:g}; weights must be "
                f"finite and within fp16's {_FP16_MAX:g}. The file is damaged, or training diverged."
            )
        if self.interleaved and ROLES[role(name)].follows_rope:
            pairs = tensor.unflatten(0, (-1, self.config.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2).contiguous()
        return tensor

    def other_qk_layout(self) -> "Checkpoint":
        fix = self.qk_layout_fix and layout_setting(interleaved=self.interleaved)
        return replace(self, interleaved=not self.interleaved, hf_folder=None, qk_layout_fix=fix)


def layout_setting(*, interleaved: bool) -> str:
    return '"use_hf_rope": false' if interleaved else '"use_hf_rope": true'


log = logging.getLogger(__name__)


def open_checkpoint(
    source: str | Path,
    params: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    rope_scale_factor: float | None = None,
) -> Checkpoint:
    """Open a file, a folder or a Hugging Face id. Names and shapes are checked; no weights are read."""
    files = find_weights(source)
    folder = files[0].parent
    description = str(files[0]) + (f" to {files[-1].name}" if len(files) > 1 else "")
    listings, embedded = zip(*map(list_file, files), strict=True)
    stored = [tensor for listing in listings for tensor in listing]
    style = naming_style(stored)
    settings = find_settings(params, folder, style, embedded[0])
    rope = apply_factor(settings, rope_scale_factor)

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
        rope=rope.build(sizes["head_dim"]),
        trained_length=settings.trained_length,
        sliding_window=settings.sliding_window,
        bos_id=settings.bos_id,
        stop_ids=settings.stop_ids,
    )
    inputs = (*files, *settings.files)
    given = None if tokenizer is None else open_tokenizer(tokenizer)
    if style == HF:
        if settings.half_split is False:
            log.info('Hugging Face tensors have a known Q/K order, so "use_hf_rope": false is not used.')
        own_config = Path(settings.source).resolve() == (folder / "config.json").resolve()
        hf_folder = folder if own_config and transformers_set(folder) == files else None
        return Checkpoint(config, description, inputs, len(files), hf_folder, None, False, tensors, given)
    interleaved = not settings.half_split
    fix = layout_setting(interleaved=not interleaved)
    return Checkpoint(config, description, inputs, len(files), None, fix, interleaved, tensors, given)


def fingerprint(checkpoint: Checkpoint) -> tuple[float, ...]:
    """A number of size about 1 per matrix kind, which another format or dtype of the same weights keeps."""

    def project(name: str) -> float:
        blocks = checkpoint.read(name).split(2048)
        rows, columns = (
            torch.arange(n, dtype=torch.float64).square().sin().float() for n in (2048, blocks[0].shape[1])
        )
        total = sum((rows[: len(block)] @ block.float() @ columns).item() for block in blocks)
        size = math.hypot(*(block.float().norm().item() for block in blocks))
        return 2 * total / (size or 1)

    layers = range(checkpoint.config.n_layers)
    kinds = [sum(project(f"layers.{i}.{name}") for i in layers) / len(layers) ** 0.5 for name in LINEARS]
    return tuple(round(value, 4) for value in (project("embedding"), *kinds, project("head")))
