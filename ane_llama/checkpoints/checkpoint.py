"""A checkpoint: a settled config, and tensors read on demand under canonical names."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.folding import Folding
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.tensors import LINEARS, ROLES, role
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_FP16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    weight_files: tuple[Path, ...]
    settings_files: tuple[Path, ...]
    interleaved: bool  # the files pair Q and K rows 2i and 2i + 1, as Meta does
    tensors: dict[str, StoredTensor] = field(repr=False)
    folding: Folding
    own_tokenizer: Callable[[], Tokenizer | None]
    named_tokenizer: Tokenizer | None = None
    adapter: Adapter | None = None
    hf_folder: Path | None = None  # set when transformers could load these very weights
    qk_layout_fix: str | None = (
        None  # the setting that selects the other Q/K order; None when the order is certain
    )
    quantized_as: str | None = None  # a GGUF's type, unless that is a float

    @property
    def folder(self) -> Path:
        return self.weight_files[0].parent

    @property
    def description(self) -> str:
        return describe(self.weight_files) + (
            f" with the adapter {self.adapter.folder}" if self.adapter else ""
        )

    @property
    def deciding_files(self) -> tuple[Path, ...]:
        """Those whose bytes decide the weights, beside the config and `reading`."""
        return (*self.weight_files, *(self.adapter.files if self.adapter else ()))

    @property
    def reading(self) -> dict[str, Any]:
        folded = self.folding.factors or self.folding.turning != self.folding.head_dim
        return {"interleaved": self.interleaved} | (asdict(self.folding) if folded else {})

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
        if (tokenizer := self.named_tokenizer or self.own_tokenizer()) is None:
            raise AneLlamaError(
                f"there is no tokenizer in {self.folder}. Name one with `tokenizer`."
            )
        tokenizer.fit_to(self.config.vocab_size)
        return tokenizer

    def has(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str) -> torch.Tensor:
        """A fresh copy, as a plain Llama has it. Matrices are [out, in]; Q and K rows are in half-split order."""
        tensor = self.folding.apply(
            name, self.adapter.merged(name, self._base) if self.adapter else self._base(name)
        )
        peak = torch.stack(tensor.aminmax()).abs().max().item()
        if not peak <= _FP16_MAX:
            stored, merged = (
                self.tensors[name],
                f", merged with {self.adapter.folder}," if self.adapter else "",
            )
            raise AneLlamaError(
                f"Tensor {stored.name} in {stored.file}{merged} holds a value of size {peak:g}; weights must be "
                f"finite and within fp16's {_FP16_MAX:g}. The file is damaged, or training diverged."
            )
        return tensor

    def _base(self, name: str) -> torch.Tensor:
        tensor = self.tensors[name].load()
        if self.interleaved and ROLES[role(name)].follows_rope:
            pairs = tensor.unflatten(0, (-1, self.config.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2).contiguous()
        return tensor

    def other_qk_layout(self) -> "Checkpoint":
        fix = self.qk_layout_fix and layout_setting(interleaved=self.interleaved)
        return replace(self, interleaved=not self.interleaved, hf_folder=None, qk_layout_fix=fix)


def describe(files: Sequence[Path]) -> str:
    return str(files[0]) + (f" to {files[-1].name}" if len(files) > 1 else "")


def layout_setting(*, interleaved: bool) -> str:
    return '"use_hf_rope": false' if interleaved else '"use_hf_rope": true'


def fingerprint(checkpoint: Checkpoint) -> tuple[float, ...]:
    """A number of size about 1 per matrix kind, which another format or dtype of the same weights keeps."""

    def project(name: str) -> float:
        blocks = checkpoint.read(name).split(2048)
        rows, columns = (
            torch.arange(n, dtype=torch.float64).square().sin().float()
            for n in (2048, blocks[0].shape[1])
        )
        total = sum((rows[: len(block)] @ block.float() @ columns).item() for block in blocks)
        size = math.hypot(*(block.float().norm().item() for block in blocks))
        return 2 * total / (size or 1)

    layers = range(checkpoint.config.n_layers)
    kinds = [
        sum(project(f"layers.{i}.{name}") for i in layers) / len(layers) ** 0.5 for name in LINEARS
    ]
    return tuple(round(value, 4) for value in (project("embedding"), *kinds, project("head")))
