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
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.products import product
from ane_llama.model.table import Table
from ane_llama.model.weights import Head, Layer, Sublayer
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.moments import Moments
from ane_llama.quantization.rotation import (
    column_energy,
    fitted_rotation,
    has_fixed_stream,
    is_rotated_in_graph,
)
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import EIGHT_BIT, Scheme
from ane_llama.quantization.sensitivity import (
    FIRST_TOKEN_FLOOR,
    OUTPUT_DAMPING,
    Sensitivity,
    head_centre,
    token_weights,
    writer_weights,
)
from ane_llama.quantization.transforms import FloatWeights, is_whitened

ROWS = "rows"  # the residual stream, among a `Stream`'s tensors
_CHUNK_TOKENS = 1024
# Each scale that is tried costs about as much time as this many samples for each input.
_SAMPLES_PER_TRY, _MOST_TRIES = 4, 4
_WHITENING_FLOOR = 0.02  # of the mean variance


def _square_root(moment: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    relative = (values / values.mean().clamp(min=1e-30)).clamp(min=0)
    return vectors * (relative + _WHITENING_FLOOR).sqrt() @ vectors.T


class Stream:
    """The samples on their way through the layers. Its chunks advance in place."""

    def __init__(self, tokens: Tensor, table: Table | None, tensors: Mapping[str, Tensor]):
        """`tensors` has the residual stream, [sequences, length, dim], and what layers share."""
        shared = dict(tensors)
        self._rows = shared.pop(ROWS)
        per_chunk = max(_CHUNK_TOKENS // tokens.shape[1], 1)
        self.tokens = tokens.numel()
        self.chunks: list[tuple[Tensor, SideInputs]] = []
        for start in range(0, len(tokens), per_chunk):
            chunk = slice(start, start + per_chunk)
            own = {name: tensor[chunk] for name, tensor in shared.items()}
            self.chunks.append((self._rows[chunk], SideInputs(tokens[chunk], table, own)))

    def tensors(self) -> dict[str, Tensor]:
        shares = [side.shared for _, side in self.chunks]
        shared = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
        return {ROWS: self._rows, **shared}


class Calibration:
    """`ours` and `exact` are the streams before the next layer."""

    def __init__(
        self,
        floats: FloatWeights,
        sensitivity: Sensitivity,
        schemes: Mapping[str, Scheme],
        ours: Stream,
        exact: Stream,
    ):
        self._floats = floats
        self._reference, self._config = floats.reference, floats.checkpoint.config
        self._sensitivity = sensitivity
        self._schemes = schemes
        self.ours, self.exact = ours, exact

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
            for chunk, side in self.exact.chunks:
                self._advance_exact(exact, chunk, side)
            self._advance_ours(ours, self._our_writer_inputs(ours))

    def _sublayer(self, prefix: str, exact: Sublayer, gradients: Mapping[str, Tensor]) -> Sublayer:
        ours = self._with_rounded_readers(prefix, exact, gradients)
        inputs = self._our_writer_inputs(ours)
        writer = self._round_writer(prefix, exact, inputs, gradients)
        ours = replace(ours, matrices={**ours.matrices, exact.mixer.writer: writer})
        self._advance_ours(ours, inputs)
        return ours

    def _stream_moments(self, is_normed: bool = True) -> Moments:
        """From our stream, as readers see it, to what it lacks of the exact one."""

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for (ours, _), (exact, _) in zip(self.ours.chunks, self.exact.chunks, strict=True):
                if is_normed:
                    normed = self._reference.norm(ours, None)
                    yield normed, self._reference.norm(exact, None) - normed
                else:
                    weights = token_weights(exact)
                    yield ours * weights, (exact - ours) * weights

        return Moments.of(pairs())

    def _with_rounded_readers(
        self, prefix: str, sublayer: Sublayer, gradients: Mapping[str, Tensor]
    ) -> Sublayer:
        mixer, is_normed = sublayer.mixer, sublayer.spec.pre_norm
        moments, matrices, rotation = self._stream_moments(is_normed), dict(sublayer.matrices), None
        if has_fixed_stream(self._config):
            energy = column_energy(matrices[name] for name in mixer.readers())
            rotation = fitted_rotation(moments.inputs.diagonal(), energy, is_normed)
        for group in mixer.reader_groups():
            moments.count_first(self._first_token_weight(prefix + name for name in group))
            compensation, hessian = moments.regress(), moments.hessian(rotation)
            for name in group:
                weight = matrices[name].values + product(matrices[name].values, compensation)
                matrix = Matrix(
                    rotation.undone(weight) if rotation else weight, matrices[name].bias
                )
                if name not in mixer.float_readers:
                    matrix = self._round(prefix + name, matrix, hessian, gradients.get(name))
                matrices[name] = matrix
        return replace(sublayer, matrices=matrices, rotation=rotation)

    def _our_writer_inputs(self, ours: Sublayer) -> list[Tensor]:
        readers = {name: ours.matrices[name].widened() for name in ours.mixer.readers()}
        widened = replace(ours, matrices=readers)
        return [self._reference.read(widened, chunk, side) for chunk, side in self.ours.chunks]

    def _round_writer(
        self, prefix: str, exact: Sublayer, inputs: list[Tensor], gradients: Mapping[str, Tensor]
    ) -> Matrix:
        """The exact stream advances meanwhile, since it is what gives the targets."""
        name, bias = exact.mixer.writer, exact.writer.bias

        def weighted_pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for our_inputs, (chunk, side) in zip(inputs, self.exact.chunks, strict=True):
                written = self._advance_exact(exact, chunk, side)
                weights = writer_weights(self._config, exact, chunk, written)
                yield our_inputs * weights, (written if bias is None else written - bias) * weights

        moments, rotation = Moments.of(weighted_pairs()), None
        if is_rotated_in_graph(self._config, exact.mixer, name):
            energy = column_energy([exact.writer])
            rotation = fitted_rotation(moments.inputs.diagonal(), energy, is_normed=False)
        moments.count_first(self._first_token_weight([prefix + name]))
        matrix, hessian = exact.writer.map_inputs(moments.regress), moments.hessian(rotation)
        del moments  # the largest thing in memory
        if rotation:
            matrix = matrix.map_inputs(rotation.undone)
        rounded = self._round(prefix + name, matrix, hessian, gradients.get(name))
        return replace(rounded, rotation=rotation)

    def _advance_exact(self, sublayer: Sublayer, chunk: Tensor, side: SideInputs) -> Tensor:
        """Returns the writer's outputs."""
        written = sublayer.writer(self._reference.read(sublayer, chunk, side))
        chunk.copy_(self._reference.add(sublayer, chunk, written))
        return written

    def _advance_ours(self, sublayer: Sublayer, inputs: list[Tensor]) -> None:
        writer = sublayer.writer.widened()
        for (chunk, _), own_inputs in zip(self.ours.chunks, inputs, strict=True):
            chunk.copy_(self._reference.add(sublayer, chunk, writer(own_inputs)))

    def _first_token_weight(self, names: Iterable[str]) -> float:
        return max(FIRST_TOKEN_FLOOR, *(self._sensitivity.first_token[name] for name in names))

    def _round(
        self, name: str, matrix: Matrix, hessian: HessianFactor, gradient: Tensor | None
    ) -> Matrix:
        scheme = self._schemes[name]
        if scheme.bits > 4:  # little is left to gain
            return round_matrix(matrix, hessian, scheme, tries=1)
        affordable = self.ours.tokens // (_SAMPLES_PER_TRY * matrix.values.shape[1])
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
        rotation = floats.rotation.rotate(torch.eye(self._config.dim, device=floats.device))
        transform = rotation + rotation @ moments.regress()
        whitening = before = None
        if is_whitened(self._config):
            if has_fixed_stream(self._config):
                energies = moments.inputs.diagonal(), sensitivity.head_spread.diagonal()
                before = fitted_rotation(*energies, is_normed=True)
                transform, moments = before.undone(transform), moments.after(before(rotation).T)
            spread = transform.T @ sensitivity.head_spread @ transform
            root = Matrix(linear_algebra(_square_root, spread), rotation=before)
            whitening = nearest(root, EIGHT_BIT)
            transform = transform @ linear_algebra(torch.linalg.inv, whitening.dense())
            moments = moments.after(whitening.dense())

        unrotated, hessian = replace(floats, rotation=None), moments.hessian()
        centre = head_centre(unrotated.head_blocks(), sensitivity.token_shares)
        blocks = []
        for number, block in enumerate(unrotated.head_blocks()):
            centred = Matrix(product(block.values - centre, transform))
            blocks.append(round_matrix(centred, hessian, self._schemes[f"head.{number}"], tries=1))
        return Head(tuple(blocks), None, whitening, Matrix(centre[None] @ transform))
