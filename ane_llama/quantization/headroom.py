"""Powers of two that keep activations inside fp16, and that a later matrix or norm undoes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ane_llama.model.reference import RESIDUAL
from ane_llama.model.spec import ModelConfig, SublayerSpec
from ane_llama.model.weights import Layer, Sublayer

# A matmul result of 32768 is inf on the Neural Engine. Row norms bound every entry in any
# rotation, and a factor of 4 is left for text that the samples did not cover.
_LIMIT = 8192

Activation = tuple[int, str]  # a layer's number, and a name in it


def _shrink(peak: float) -> float:
    return 2.0 ** -math.ceil(math.log2(max(peak / _LIMIT, 1)))


def _bounded(sublayer: SublayerSpec) -> list[str]:
    mixer = sublayer.mixer
    names = [*mixer.watched(), *(mixer.linear_path.bounded if mixer.linear_path else ())]
    return [*names, mixer.writer] if sublayer.post_norm else names


def bounded_activations(config: ModelConfig) -> list[Activation]:
    """Those whose peaks `Headroom` needs."""
    found: list[Activation] = []
    for index, layer in enumerate(config.layers):
        names = [name for sublayer in layer.sublayers for name in _bounded(sublayer)]
        found += [(index, name) for name in (*names, RESIDUAL)]
    return found


@dataclass(frozen=True)
class Headroom:
    peaks: Mapping[Activation, float]  # the largest row norms
    residual_scale: float

    @staticmethod
    def of(peaks: Mapping[Activation, float]) -> "Headroom":
        largest = max(peak for (_, name), peak in peaks.items() if name == RESIDUAL)
        return Headroom(peaks, _shrink(largest))

    def layer(self, layer: Layer, index: int) -> Layer:
        inside = (self._inside(sublayer, index) for sublayer in layer.sublayers)
        return Layer(tuple(self._around(sublayer, index) for sublayer in inside))

    def _scale(self, index: int, names: Sequence[str], boost: float = 1) -> float:
        return _shrink(boost * max((self.peaks[index, name] for name in names), default=0))

    def _inside(self, sublayer: Sublayer, index: int) -> Sublayer:
        """Between the readers and the writer."""
        mixer, shrink = sublayer.mixer, partial(self._scale, index)
        scaled, vectors = mixer.with_headroom(sublayer.matrices, sublayer.vectors, shrink)
        matrices, path = dict(scaled), mixer.linear_path
        scale = shrink(path.bounded) if path else 1
        if path and scale != 1:
            matrices[path.reader] = matrices[path.reader].times(scale)
            matrices[mixer.writer] = sublayer.writer.map_inputs(lambda weight: weight / scale)
        return replace(sublayer, matrices=matrices, vectors=vectors)

    def _around(self, sublayer: Sublayer, index: int) -> Sublayer:
        """Where it meets the scaled stream. A norm after it would cancel a scale on its writer."""
        mixer, matrices = sublayer.mixer, dict(sublayer.matrices)
        stream = writer_scale = self.residual_scale
        if stream != 1 and not sublayer.spec.pre_norm:
            for name in mixer.readers():
                matrices[name] = matrices[name].map_inputs(lambda weight: weight / stream)
        if sublayer.post_gain is not None:
            writer_scale = self._scale(index, [mixer.writer])
            sublayer = replace(
                sublayer,
                post_gain=sublayer.post_gain * stream,
                writer_scale=torch.tensor(writer_scale),
            )
        if writer_scale != 1:
            matrices[mixer.writer] = sublayer.writer.times(writer_scale)
        return replace(sublayer, matrices=matrices)
