"""Quantize layer after layer, each linear on the inputs that the float model gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ane_llama.model.devices import linear_algebra, moved
from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import SideInputs
from ane_llama.model.products import product
from ane_llama.model.table import Table
from ane_llama.model.weights import Head, Layer, Sublayer
from ane_llama.quantization.emphasis import Observed, unmeasured_emphasis
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.moments import Moment, MomentSum
from ane_llama.quantization.narrow_linear import quickest
from ane_llama.quantization.rotation import (
    column_energy,
    fitted_rotation,
    has_fixed_stream,
    is_rotated_in_graph,
)
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.scheme import EIGHT_BIT, Scheme
from ane_llama.quantization.sensitivity import (
    LayerSensitivity,
    Sensitivity,
    head_centre,
    output_factor,
)
from ane_llama.quantization.transforms import FloatWeights, is_whitened

ROWS = "rows"  # the residual stream, among a `Stream`'s tensors
_CHUNK_TOKENS = 2048
# Each scale that is tried costs about as much time as this many samples for each input.
_SAMPLES_PER_TRY, _MOST_TRIES = 8, 4
_WHITENING_FLOOR = 0.02  # of the mean variance


def _square_root(moment: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    relative = (values / values.mean().clamp(min=1e-30)).clamp(min=0)
    return vectors * (relative + _WHITENING_FLOOR).sqrt() @ vectors.T


@dataclass(frozen=True)
class _Chunk:
    sequences: slice
    rows: Tensor
    side: SideInputs


class Stream:
    """The samples on their way through the layers. Its chunks advance in place."""

    def __init__(self, tokens: Tensor, table: Table | None, tensors: Mapping[str, Tensor]):
        """`tensors` has the residual stream, [sequences, length, dim], and what layers share."""
        shared = dict(tensors)
        self.tokens, self._rows = tokens, shared.pop(ROWS)
        per_chunk = max(_CHUNK_TOKENS // tokens.shape[1], 1)
        self.chunks: list[_Chunk] = []
        for start in range(0, len(tokens), per_chunk):
            run = slice(start, start + per_chunk)
            own = {name: tensor[run] for name, tensor in shared.items()}
            self.chunks.append(_Chunk(run, self._rows[run], SideInputs(tokens[run], table, own)))

    def tensors(self) -> dict[str, Tensor]:
        shares = [chunk.side.shared for chunk in self.chunks]
        shared = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
        return {ROWS: self._rows, **shared}


class Calibration:
    """`stream` is the one before the next layer."""

    def __init__(
        self,
        floats: FloatWeights,
        sensitivity: Sensitivity,
        schemes: Mapping[str, Scheme],
        stream: Stream,
    ):
        self._floats = floats
        self._reference, self._config = floats.reference, floats.checkpoint.config
        self._sensitivity = sensitivity
        self._schemes = schemes
        self.stream = stream

    @torch.no_grad()
    def layer(self, index: int, measured: LayerSensitivity) -> Layer:
        """Round a layer, and advance the stream through it."""
        prefix = f"layers.{index}."
        sublayers = self._floats.layer(index).sublayers
        return Layer(tuple(self._sublayer(prefix, sublayer, measured) for sublayer in sublayers))

    @torch.no_grad()
    def skip(self, index: int) -> None:
        """Advance the stream through a layer that is rounded already."""
        for sublayer in self._floats.layer(index).sublayers:
            self._advance(sublayer, {})

    def _advance(self, sublayer: Sublayer, emphases: Mapping[str, Tensor]) -> dict[str, Moment]:
        """Returns the moments of the inputs of the linears in `emphases`."""
        widths = {name: sublayer.matrices[name].values.shape[1] for name in emphases}
        sums = {name: MomentSum(width, self._floats.device) for name, width in widths.items()}
        quick = sublayer.map(lambda _, matrix: quickest(matrix))
        for chunk in self.stream.chunks:
            observed = Observed.of(self._reference, quick, chunk.rows, chunk.side)
            for name, emphasis in emphases.items():
                sums[name].add(observed.weighted_inputs(name), emphasis[chunk.sequences])
            chunk.rows.copy_(observed.stream)
            del observed  # before the next chunk's activations are made
        return {name: total.finish() for name, total in sums.items()}

    def _sublayer(self, prefix: str, sublayer: Sublayer, measured: LayerSensitivity) -> Sublayer:
        mixer, tokens = sublayer.mixer, self.stream.tokens
        groups = mixer.input_groups()
        emphases = {first: measured.emphasis_on(first, tokens) for first, *_ in groups}
        moments = self._advance(sublayer, emphases)

        readers, writer = list(mixer.readers()), mixer.writer
        before_readers = self._rotation(sublayer, readers, moments[readers[0]])
        before_writer = self._rotation(sublayer, [writer], moments[writer])
        matrices = dict(sublayer.matrices)
        for group in groups:
            rotation = before_writer if writer in group else before_readers
            hessian = moments.pop(group[0]).hessian(rotation)
            for name in group:
                if rotation:
                    matrices[name] = matrices[name].map_inputs(rotation.undone)
                if name not in mixer.float_readers:
                    gradient = measured.gradients.get(name)
                    matrices[name] = self._round(prefix + name, matrices[name], hessian, gradient)
        matrices[writer] = replace(matrices[writer], rotation=before_writer)
        return replace(sublayer, matrices=matrices, rotation=before_readers)

    def _rotation(
        self, sublayer: Sublayer, names: list[str], moment: Moment
    ) -> InputRotation | None:
        """The one that the graph makes before these linears."""
        mixer = sublayer.mixer
        if not is_rotated_in_graph(self._config, mixer, names[0]):
            return None
        energy = column_energy(sublayer.matrices[name] for name in names)
        is_normed = sublayer.spec.pre_norm and mixer.writer not in names
        return fitted_rotation(moment.energies, energy, is_normed)

    def _round(
        self, name: str, matrix: Matrix, hessian: HessianFactor, gradient: Tensor | None
    ) -> Matrix:
        scheme = self._schemes[name]
        if scheme.bits == 8:  # little is left to gain
            return round_matrix(matrix, hessian, scheme, tries=1)
        affordable = self.stream.tokens.numel() // (_SAMPLES_PER_TRY * matrix.values.shape[1])
        tries = min(max(affordable, 1), _MOST_TRIES)
        outputs = None
        if gradient is not None:
            outputs = output_factor(gradient.to(self._floats.device), matrix.values)
        return round_matrix(matrix, hessian, scheme, tries, outputs)

    def _final_moment(self) -> Moment:
        total = MomentSum(self._config.dim, self._floats.device)
        emphasis = unmeasured_emphasis(self.stream.tokens)
        for chunk in self.stream.chunks:
            total.add(self._reference.norm(chunk.rows, None), emphasis[chunk.sequences])
        return total.finish()

    @torch.no_grad()
    def head(self) -> Head:
        """Call after the last layer."""
        floats, sensitivity = self._floats, moved(self._sensitivity, self._floats.device)
        assert floats.rotation
        moment = self._final_moment()
        # One product rotates and whitens the rows.
        transform = floats.rotation.rotate(torch.eye(self._config.dim, device=floats.device))
        whitening = before = None
        if is_whitened(self._config):
            if has_fixed_stream(self._config):
                energies = moment.energies, sensitivity.head_spread.diagonal()
                before = fitted_rotation(*energies, is_normed=True)
                moment = moment.after(before(transform).T)
                transform = before.undone(transform)
            spread = product(product(transform.T, sensitivity.head_spread), transform)
            root = Matrix(linear_algebra(_square_root, spread), rotation=before)
            whitening = nearest(root, EIGHT_BIT)
            transform = product(transform, linear_algebra(torch.linalg.inv, whitening.dense()))
            moment = moment.after(whitening.dense())

        unrotated, hessian = replace(floats, rotation=None), moment.hessian()
        centre = head_centre(unrotated.head_blocks(), sensitivity.token_shares)
        blocks = []
        for number, block in enumerate(unrotated.head_blocks()):
            centred = Matrix(product(block.values - centre, transform))
            blocks.append(round_matrix(centred, hessian, self._schemes[f"head.{number}"], tries=1))
        return Head(tuple(blocks), None, whitening, Matrix(centre[None] @ transform))
