"""Changes of basis that spread outliers, so that one scale can serve a whole row of weights.

Where it can, a rotation folds into the weights on both of its sides, and costs nothing. A norm
after a sublayer rules that out for the residual stream, since its gain would become a dense matrix.
The stream then stays as it is, and the graph rotates each linear's inputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers import Mixer
from ane_llama.model.products import product
from ane_llama.model.spec import ModelConfig
from ane_llama.model.weights import Layer

_LOWEST_SCALE, _HIGHEST_SCALE = 1 / 16, 4  # against the median channel's
_TINY = 1e-30


def has_fixed_stream(config: ModelConfig) -> bool:
    return any(sublayer.post_norm for sublayer in config.sublayers())


def is_rotated_in_graph(config: ModelConfig, mixer: Mixer, name: str) -> bool:
    """Whether a linear's inputs are."""
    return has_fixed_stream(config) or (name == mixer.writer and mixer.gates_output)


def column_energy(matrices: Iterable[Matrix]) -> Tensor:
    """Each input's sum of squares, with every matrix counting alike."""
    energies = [matrix.values.square().sum(0) for matrix in matrices]
    return torch.stack([energy / energy.sum().clamp(min=_TINY) for energy in energies]).sum(0)


def fitted_rotation(inputs: Tensor, weights: Tensor, is_normed: bool) -> InputRotation:
    """From each channel's sum of squares in the inputs, and in the weights that read them.

    Rounding loses the product of the two totals, which is least when a channel's shares of them are
    equal (as in QuIP). No scale exceeds 1, or for rows of length 1 the root of their width.
    """
    balanced = (weights.clamp(min=_TINY).log() - inputs.clamp(min=_TINY).log()) / 4
    sizes = (balanced - balanced.median()).exp().clamp(_LOWEST_SCALE, _HIGHEST_SCALE)
    largest = len(inputs) ** 0.5 if is_normed else 1
    signs = torch.randn(len(inputs), generator=torch.Generator().manual_seed(0)).sign()
    scales = sizes * signs.to(sizes.device) * (largest / _HIGHEST_SCALE)
    return InputRotation.of(scales.half().float())


@dataclass(frozen=True)
class Rotation:
    """The orthogonal matrices that fold into the weights. A fixed stream has none."""

    residual: Tensor | None  # [dim, dim]
    inner: dict[int, Tensor]  # by size, for the mixers that allow one between a reader and writer

    @staticmethod
    def random(config: ModelConfig, seed: int) -> "Rotation":
        if has_fixed_stream(config):
            return Rotation(None, {})
        generator = torch.Generator().manual_seed(seed)

        def orthogonal(size: int) -> Tensor:
            return torch.linalg.qr(torch.randn(size, size, generator=generator)).Q

        residual = orthogonal(config.dim)
        paths = filter(None, (mixer.linear_path for mixer in config.mixers()))
        sizes = dict.fromkeys(path.rotation_size for path in paths)
        return Rotation(residual, {size: orthogonal(size) for size in sizes if size})

    def rotate(self, rows: Tensor) -> Tensor:
        return rows if self.residual is None else product(rows, self.residual)

    def _inner(self, mixer: Mixer) -> Tensor | None:
        return self.inner.get(mixer.linear_path.rotation_size or 0) if mixer.linear_path else None

    def _rotate_inner(self, mixer: Mixer, rows: Tensor) -> Tensor:
        inner = self._inner(mixer)
        return rows if inner is None else (rows.unflatten(-1, (-1, len(inner))) @ inner).flatten(-2)

    def has_outputs(self, mixer: Mixer, name: str) -> bool:
        """Whether a linear's outputs are rotated."""
        if name == mixer.writer:
            return self.residual is not None
        path = mixer.linear_path
        return path is not None and name == path.reader and self._inner(mixer) is not None

    def outputs(self, mixer: Mixer, name: str, rows: Tensor) -> Tensor:
        """A linear's outputs, or their gradient, in the new basis."""
        if name == mixer.writer:
            return self.rotate(rows)
        return self._rotate_inner(mixer, rows) if self.has_outputs(mixer, name) else rows

    def inputs(self, mixer: Mixer, name: str, rows: Tensor) -> Tensor:
        return self._rotate_inner(mixer, rows) if name == mixer.writer else self.rotate(rows)

    def layer(self, layer: Layer) -> Layer:
        # A norm commutes with a rotation only once its gain is gone.
        sublayers = layer.folded().sublayers
        return Layer(tuple(sub.map(partial(self._matrix, sub.mixer)) for sub in sublayers))

    def _matrix(self, mixer: Mixer, name: str, matrix: Matrix) -> Matrix:
        if self.has_outputs(mixer, name):
            matrix = matrix.map_outputs(partial(self.outputs, mixer, name))
        return matrix.map_inputs(partial(self.inputs, mixer, name))
