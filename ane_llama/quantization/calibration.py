"""Quantize layer after layer, each linear on the inputs that the quantized model so far gives it.

Two residual streams run side by side, the float model's and ours. Before a matrix is rounded, a
ridge regression moves it towards giving the float outputs from our inputs. That compensates for the
errors of the layers before it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra, moved
from ane_llama.model.matrix import Matrix
from ane_llama.model.weights import Head, Layer, Sublayer
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.moments import Moments
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import EIGHT_BIT, Scheme
from ane_llama.quantization.sensitivity import (
    FIRST_TOKEN_FLOOR,
    OUTPUT_DAMPING,
    Sensitivity,
    head_centre,
    token_weights,
)
from ane_llama.quantization.transforms import FloatWeights, is_whitened

_CHUNK_TOKENS = 1024
# Each scale that is tried costs about as much time as this many samples for each input.
_SAMPLES_PER_TRY, _MOST_TRIES = 4, 4
_WHITENING_FLOOR = 0.02  # of the mean variance


def _square_root(moment: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    relative = (values / values.mean().clamp(min=1e-30)).clamp(min=0)
    return vectors * (relative + _WHITENING_FLOOR).sqrt() @ vectors.T


class Calibration:
    """`ours` and `exact` are the streams before the next layer, [sequences, length, dim].

    They advance in place.
    """

    def __init__(
        self,
        floats: FloatWeights,
        sensitivity: Sensitivity,
        schemes: Mapping[str, Scheme],
        ours: Tensor,
        exact: Tensor,
    ):
        self._floats = floats
        self._reference = floats.reference
        self._sensitivity = sensitivity
        self._schemes = schemes
        self.ours = ours.to(floats.device)
        self.exact = exact.to(floats.device)
        sequences, length, _ = ours.shape
        self._tokens = sequences * length
        per_chunk = max(_CHUNK_TOKENS // length, 1)
        self._our_chunks = self.ours.split(per_chunk)
        self._exact_chunks = self.exact.split(per_chunk)

    @torch.no_grad()
    def layer(self, index: int, gradients: Mapping[str, Tensor]) -> Layer:
        """Round a layer, and advance the streams through it.

        `gradients` has the second moment of the gradient at a linear's outputs, where it is known.
        """
        prefix = f"layers.{index}."
        sublayers = self._floats.layer(index).sublayers
        return Layer(tuple(self._sublayer(prefix, sub, gradients) for sub in sublayers))

    @torch.no_grad()
    def replay(self, index: int, rounded: Layer) -> None:
        """Advance the streams through a rounded layer, bit for bit as `layer` did."""
        exact_layer, rounded = self._floats.layer(index), moved(rounded, self._floats.device)
        for exact, ours in zip(exact_layer.sublayers, rounded.sublayers, strict=True):
            for chunk in self._exact_chunks:
                self._advance_exact(exact, chunk)
            self._advance_ours(ours.writer, self._our_writer_inputs(ours))

    def _sublayer(self, prefix: str, exact: Sublayer, gradients: Mapping[str, Tensor]) -> Sublayer:
        readers = self._round_readers(prefix, exact, gradients)
        ours = replace(exact, matrices={**exact.matrices, **readers})
        inputs = self._our_writer_inputs(ours)
        writer = self._round_writer(prefix, exact, inputs, gradients)
        self._advance_ours(writer, inputs)
        return replace(ours, matrices={**ours.matrices, exact.mixer.writer: writer})

    def _stream_moments(self) -> Moments:
        """From our normed stream to what it lacks of the exact one. It serves all the readers."""

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for ours, exact in zip(self._our_chunks, self._exact_chunks, strict=True):
                normed = self._reference.norm(ours, None)
                yield normed, self._reference.norm(exact, None) - normed

        return Moments.of(pairs())

    def _round_readers(
        self, prefix: str, sublayer: Sublayer, gradients: Mapping[str, Tensor]
    ) -> dict[str, Matrix]:
        moments, rounded = self._stream_moments(), {}
        for group in sublayer.mixer.reader_groups():
            moments.count_first(self._first_token_weight(prefix + name for name in group))
            compensation, hessian = moments.regress(), moments.hessian()
            for name in group:
                matrix = sublayer.matrices[name]
                compensated = Matrix(matrix.values.addmm(matrix.values, compensation), matrix.bias)
                rounded[name] = self._round(
                    prefix + name, compensated, hessian, gradients.get(name)
                )
        return rounded

    def _our_writer_inputs(self, ours: Sublayer) -> list[Tensor]:
        readers = {name: ours.matrices[name].widened() for name in ours.mixer.readers()}
        widened = replace(ours, matrices=readers)
        return [self._reference.read(widened, chunk) for chunk in self._our_chunks]

    def _round_writer(
        self, prefix: str, exact: Sublayer, inputs: list[Tensor], gradients: Mapping[str, Tensor]
    ) -> Matrix:
        """The exact stream advances meanwhile, since it is what gives the targets."""

        def weighted_pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for our_inputs, chunk in zip(inputs, self._exact_chunks, strict=True):
                target = self._advance_exact(exact, chunk)
                weights = token_weights(chunk)
                yield our_inputs * weights, target * weights

        name = exact.mixer.writer
        moments = Moments.of(weighted_pairs())
        moments.count_first(self._first_token_weight([prefix + name]))
        compensated, hessian = exact.writer.map_inputs(moments.regress), moments.hessian()
        del moments  # the largest thing in memory
        return self._round(prefix + name, compensated, hessian, gradients.get(name))

    def _advance_exact(self, sublayer: Sublayer, chunk: Tensor) -> Tensor:
        """Returns what the writer added, without its bias."""
        added = self._reference.read(sublayer, chunk) @ sublayer.writer.values.T
        chunk += added
        if sublayer.writer.bias is not None:
            chunk += sublayer.writer.bias
        return added

    def _advance_ours(self, writer: Matrix, inputs: list[Tensor]) -> None:
        widened = writer.widened()
        for chunk, own_inputs in zip(self._our_chunks, inputs, strict=True):
            chunk += widened(own_inputs)

    def _first_token_weight(self, names: Iterable[str]) -> float:
        return max(FIRST_TOKEN_FLOOR, *(self._sensitivity.first_token[name] for name in names))

    def _round(
        self, name: str, matrix: Matrix, hessian: HessianFactor, gradient: Tensor | None
    ) -> Matrix:
        scheme = self._schemes[name]
        if scheme.bits > 4:  # little is left to gain
            return round_matrix(matrix, hessian, scheme, tries=1)
        affordable = self._tokens // (_SAMPLES_PER_TRY * matrix.values.shape[1])
        tries = min(max(affordable, 1), _MOST_TRIES)
        outputs = None
        if gradient is not None:
            outputs = HessianFactor.damped(gradient.to(self._floats.device), OUTPUT_DAMPING)
        return round_matrix(matrix, hessian, scheme, tries, outputs)

    @torch.no_grad()
    def head(self) -> Head:
        """Call after the last layer."""
        floats, sensitivity = self._floats, moved(self._sensitivity, self._floats.device)
        assert floats.rotation
        moments = self._stream_moments()
        moments.count_first(FIRST_TOKEN_FLOOR)
        # One product rotates, compensates and whitens the rows.
        rotation = floats.rotation.residual
        transform = rotation + rotation @ moments.regress()
        whitening = None
        if is_whitened(floats.checkpoint.config):
            spread = transform.T @ sensitivity.head_spread @ transform
            whitening = nearest(Matrix(linear_algebra(_square_root, spread)), EIGHT_BIT)
            transform = transform @ linear_algebra(torch.linalg.inv, whitening.dense())
            moments = moments.after(whitening.dense())

        unrotated, hessian = replace(floats, rotation=None), moments.hessian()
        centre = head_centre(unrotated.head_blocks(), sensitivity.token_shares)
        blocks = []
        for number, block in enumerate(unrotated.head_blocks()):
            centred = Matrix((block.values - centre) @ transform)
            blocks.append(round_matrix(centred, hessian, self._schemes[f"head.{number}"], tries=1))
        return Head(tuple(blocks), None, whitening, Matrix(centre[None] @ transform))
