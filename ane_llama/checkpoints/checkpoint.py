"""A checkpoint: a config, and tensors that are read on demand by its names for them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.families import Family
from ane_llama.checkpoints.folding import Folding
from ane_llama.checkpoints.formats import SafetensorsEntry
from ane_llama.checkpoints.settings import RopeSettings
from ane_llama.checkpoints.tensors import Tensors, role
from ane_llama.config import GLOBAL
from ane_llama.errors import AneLlamaError
from ane_llama.model.spec import ModelConfig
from ane_llama.model.table import Table
from ane_llama.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    config: ModelConfig
    family: Family = field(repr=False)
    weight_files: tuple[Path, ...]
    settings_files: tuple[Path, ...]
    tensors: Tensors = field(repr=False)
    folding: Folding
    rope: RopeSettings  # that the config's was built from
    interleaved: bool = False  # the files pair Q and K rows 2i and 2i + 1, as Meta does
    # How that is known: the settings may be wrong, and the default is a guess.
    order_from: Literal["format", "settings", "default", "weights"] = "format"
    own_tokenizer: Callable[[], Tokenizer | None]
    named_tokenizer: Tokenizer | None = None
    adapter: Adapter | None = None
    hf_folder: Path | None = None  # set when transformers could load these very weights
    quantized_as: str | None = None  # a GGUF's type, unless that is a float
    fault: str | None = None  # that was found in its settings, and overridden

    @property
    def folder(self) -> Path:
        return self.weight_files[0].parent

    @property
    def description(self) -> str:
        base = describe(self.weight_files)
        return f"{base} with the adapter {self.adapter.folder}" if self.adapter else base

    @property
    def deciding_files(self) -> tuple[Path, ...]:
        """Those whose bytes decide the weights, beside the config and `reading`."""
        return (*self.weight_files, *(self.adapter.files if self.adapter else ()))

    @property
    def reading(self) -> dict[str, Any]:
        return {"interleaved": self.interleaved, **asdict(self.folding)}

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.deciding_files, *self.settings_files)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """For work that can do without one: the folder may hold none, or another model's."""
        tokenizer = self.named_tokenizer or self.own_tokenizer()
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
        tokenizer = self.named_tokenizer or self.own_tokenizer()
        if tokenizer is None:
            raise AneLlamaError(
                f"there is no tokenizer in {self.folder}. Name one with `tokenizer`."
            )
        tokenizer.fit_to(self.config.vocab_size)
        return tokenizer

    @cached_property
    def table(self) -> Table | None:
        """The per-layer embeddings."""
        form = self.family.table
        if form is None or self.config.table_shape is None:
            return None
        return form.open(self.config, self.read, self._mapped)

    def has(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str) -> torch.Tensor:
        """A fresh copy, with the family's constants folded in.

        Matrices are [out, in], and Q and K rows are in half-split order.
        """
        tensor = self.adapter.merged(name, self._base) if self.adapter else self._base(name)
        tensor = self.folding.apply(role(name), tensor, self._follows_rope(name))
        peak = torch.stack(tensor.aminmax()).abs().max().item()
        if not peak <= _FP16_MAX:
            stored = self.tensors[name]
            merged = f", merged with {self.adapter.folder}," if self.adapter else ""
            raise AneLlamaError(
                f"Tensor {stored.name} in {stored.file}{merged} holds a value of size {peak:g}; "
                f"weights must be finite and within fp16's {_FP16_MAX:g}. The file is damaged, or "
                "training diverged."
            )
        return tensor

    def _mapped(self, name: str) -> torch.Tensor:
        """For a tensor with nothing to fold in. Where it can be, only the rows in use are read."""
        load = self.tensors[name].load
        is_adapted = self.adapter is not None and self.adapter.changes(name)
        if isinstance(load, SafetensorsEntry) and not is_adapted:
            return load.mapped()
        return self.read(name)

    def _follows_rope(self, name: str) -> bool:
        return self.family.roles[role(name)].follows_rope

    def _base(self, name: str) -> torch.Tensor:
        tensor = self.tensors[name].load()
        if self.interleaved and self._follows_rope(name):
            pairs = tensor.unflatten(0, (-1, self.folding.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2).contiguous()
        return tensor

    def in_other_order(self) -> "Checkpoint":
        return replace(self, interleaved=not self.interleaved, hf_folder=None)

    def with_theta(self, theta: float) -> "Checkpoint":
        rope = replace(self.rope, theta=theta)
        ropes = {**self.config.ropes, GLOBAL: rope.build(self.folding.head_dim)}
        return replace(self, rope=rope, config=replace(self.config, ropes=ropes), hf_folder=None)


def describe(files: Sequence[Path]) -> str:
    return f"{files[0]} to {files[-1].name}" if len(files) > 1 else str(files[0])
