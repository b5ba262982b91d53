"""Keeping activations inside fp16 by scaling weights with powers of two, which changes no result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ane_llama.model.weights import Layer

# A matmul result of 32768 is inf on the Neural Engine. Row norms bound every entry in any rotation, and a
# factor of 4 is left for text that the samples did not cover.
_LIMIT = 8192


def _shrink(peak: float) -> float:
    return 2.0 ** -math.ceil(math.log2(max(peak / _LIMIT, 1)))


@dataclass(frozen=True)
class Headroom:
    peaks: Mapping[tuple[int, str], float]

    @property
    def residual_scale(self) -> float:
        return _shrink(max(peak for (_, name), peak in self.peaks.items() if name in ("o", "down", "residual")))

    def apply(self, layer: Layer, index: int) -> Layer:
        v = _shrink(self.peaks[index, "v"])
        up = _shrink(max(self.peaks[index, "up"], self.peaks[index, "down.in"]))
        residual = self.residual_scale
        return replace(
            layer,
            v=layer.v.times(v),
            o=layer.o.map_inputs(lambda w: w / v).times(residual),
            up=layer.up.times(up),
            down=layer.down.map_inputs(lambda w: w / up).times(residual),
        )
