"""An opened checkpoint: a settled config, and tensors read on demand under canonical names."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ane_llama.checkpoints.names import role
from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.config import ModelConfig
from ane_llama.errors import AneLlamaError

_FP16_MAX = torch.finfo(torch.float16).max
_ROTATED = {"q", "k", "q.bias", "k.bias", "q_norm", "k_norm"}


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    description: str  # which weight files are used
    folder: Path  # where to look for a tokenizer
    hf_folder: Path | None  # set when transformers could load this very checkpoint
    qk_layout_fix: str | None  # the setting that selects the other Q/K order; None when the order is certain
    interleaved: bool  # the files pair Q and K rows 2i and 2i + 1, as Meta does
    tensors: dict[str, StoredTensor] = field(repr=False)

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
        if self.interleaved and role(name) in _ROTATED:
            pairs = tensor.unflatten(0, (-1, self.config.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2).contiguous()
        return tensor

    def other_qk_layout(self) -> "Checkpoint":
        fix = self.qk_layout_fix and layout_setting(interleaved=self.interleaved)
        return replace(self, interleaved=not self.interleaved, hf_folder=None, qk_layout_fix=fix)


def layout_setting(*, interleaved: bool) -> str:
    return '"use_hf_rope": false' if interleaved else '"use_hf_rope": true'
