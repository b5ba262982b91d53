"""The shapes of a static network, and the parts that it is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ane_llama.config import Splitting
from ane_llama.model import activations
from ane_llama.model.input_rotation import InputRotation, StaticRotation
from ane_llama.model.interface import Method, TensorSpec
from ane_llama.model.linear import Linear, SplitLinear
from ane_llama.model.matrix import DTYPES, Matrix, stacked_runs
from ane_llama.model.norm import Norm

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig


@dataclass(frozen=True)
class Builder:
    """A backend that needs another linear, norm or activation overrides that method."""

    config: "ModelConfig"
    rows: int  # of a step
    slots: int  # of the cache
    dtype: str
    residual_scale: float = 1.0
    splitting: Splitting = field(default_factory=Splitting)

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    def tensor(
        self, name: str, shape: Sequence[int], role: str, group: str | None = None
    ) -> TensorSpec:
        return TensorSpec(name, tuple(shape), self.dtype, role, group)

    @property
    def tokens(self) -> TensorSpec:
        return TensorSpec("tokens", (1, self.rows), "int32", "tokens")

    @property
    def hidden(self) -> TensorSpec:
        return self.tensor("hidden", (1, self.rows, self.config.dim), "hidden")

    @property
    def embedding(self) -> Method:
        return Method((self.tokens,), (self.hidden,))

    def linear(self, matrix: Matrix) -> nn.Module:
        return Linear(matrix, self.torch_dtype)

    def norm(self, shape: Sequence[int], eps: float, gain: Tensor | None) -> nn.Module:
        return Norm(shape, eps, gain, self.torch_dtype)

    def activation(self, name: str, scale: float = 1) -> activations.Activation:
        return activations.static(name, scale)

    def rotation(self, rotation: InputRotation | None) -> nn.Module:
        return StaticRotation(rotation, self.torch_dtype) if rotation else nn.Identity()

    def residual_norm(self, gain: Tensor | None) -> nn.Module:
        return self.norm(self.hidden.shape, self.config.norm_eps * self.residual_scale**2, gain)

    def parts(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """Neighbours of one format are fused, then split."""
        return [
            run[start:end]
            for run in stacked_runs(matrices)
            for start, end in pairwise(self.splitting.edges(len(run)))
        ]

    def split_linear(self, *matrices: Matrix) -> nn.Module:
        """Their outputs side by side. Only a matrix that stands alone has a rotation."""
        linear = SplitLinear(self.linear(part) for part in self.parts(matrices))
        rotation = matrices[0].rotation
        return nn.Sequential(self.rotation(rotation), linear) if rotation else linear
