"""Quantize layer after layer, each linear on the inputs that the quantized model so far really gives it.

Two residual streams run side by side, the float model's and ours. Before a matrix is rounded, a ridge
regression moves it towards giving the float outputs from our inputs, which repairs earlier errors.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ane_llama.model.reference import embed
from ane_llama.model.weights import BLOCK_ROWS, Head, Layer, Matrix
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.sensitivity import Sensitivity
from ane_llama.quantization.transforms import FloatWeights

_CHUNK_TOKENS = 1024
# Shares of the typical input's variance, at 16 samples per input. Both guard against fitting the samples.
_DAMPING = 0.25
_RIDGE = 1.5


def _padded(moment: Tensor, amount: Tensor) -> Tensor:
    result = moment.clone()
    # The relative part keeps a factorization stable beside the sink token's huge activations.
    result.diagonal().mul_(1 + 1e-4).add_(amount.clamp(min=1e-20))
    return result


@dataclass(frozen=True)
class _Moments:
    inputs: Tensor  # XᵀX
    cross: Tensor  # YᵀX
    unit: Tensor  # the size of a typical diagonal entry, shrinking as the samples grow

    @staticmethod
    def of(xs: Sequence[Tensor], ys: Iterable[Tensor], first_token: float) -> "_Moments":
        width = xs[0].shape[-1]
        inputs, cross, typical = torch.zeros(width, width), torch.zeros(()), torch.zeros(width)
        for x, y in zip(xs, ys, strict=True):
            typical += x[:, 1:].square().sum((0, 1))
            weighted = x.clone()
            weighted[:, 0] *= first_token
            inputs.addmm_(x.flatten(0, 1).T, weighted.flatten(0, 1))
            cross = cross + y.flatten(0, 1).T @ weighted.flatten(0, 1)
        per_input = sum(x.shape[0] * x.shape[1] for x in xs) / width
        return _Moments(inputs, cross, typical.median() * (16 / per_input) ** 0.5)

    def regress(self, cross: Tensor) -> Tensor:
        return torch.cholesky_solve(cross.T, torch.linalg.cholesky(_padded(self.inputs, _RIDGE * self.unit))).T

    def hessian(self) -> HessianFactor:
        return HessianFactor.of(_padded(self.inputs, _DAMPING * self.unit))


class Calibration:
    def __init__(
        self,
        floats: FloatWeights,
        embedding: Matrix,
        tokens: Tensor,
        sensitivity: Sensitivity,
        grids: Mapping[str, Grid],
    ):
        self._floats, self._reference, self._sensitivity, self._grids = floats, floats.reference, sensitivity, grids
        per_chunk = max(_CHUNK_TOKENS // tokens.shape[1], 1)
        self._exact = list(floats.embed(tokens).split(per_chunk))
        self._ours = list(embed(embedding, tokens).split(per_chunk))
        self._tokens = tokens.numel()

    def _round(self, name: str, matrix: Matrix, hessian: HessianFactor) -> Matrix:
        # Trying more scales is kept to a small share of the time that the samples take.
        tries = min(max(self._tokens // (4 * matrix.values.shape[1]), 1), 6)
        outputs = self._sensitivity.outputs.get(name)
        if outputs is not None:
            outputs = _padded(outputs, 0.3 * outputs.diagonal().median())
        return round_matrix(matrix, hessian, self._grids[name], tries, outputs)

    def _first_token(self, names: Iterable[str]) -> float:
        return max(0.05, *(self._sensitivity.first_token[name] for name in names))

    def _normed(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self._reference.norm(x, None) for x in self._ours], [self._reference.norm(x, None) for x in self._exact]

    def _readers(
        self, matrices: Iterable[tuple[str, Matrix]], ours: list[Tensor], exact: list[Tensor], first_token: float
    ) -> Iterator[Matrix]:
        """Round matrices that read the residual stream. One regression on their shared input serves all."""
        moments = _Moments.of(ours, (f - x for f, x in zip(exact, ours, strict=True)), first_token)
        repair, hessian = moments.regress(moments.cross), moments.hessian()
        for name, matrix in matrices:
            yield self._round(name, matrix.map_inputs(lambda w: w + w @ repair), hessian)

    def _writer(self, name: str, matrix: Matrix, inputs: list[Tensor], outputs: list[Tensor]) -> Matrix:
        """Round a matrix that adds to the residual stream, given the float outputs, and advance both streams."""
        bias = 0 if matrix.bias is None else matrix.bias
        moments = _Moments.of(inputs, (y - bias for y in outputs), self._first_token([name]))
        repaired = matrix.map_inputs(lambda w: w + moments.regress(moments.cross - w @ moments.inputs))
        rounded = self._round(name, repaired, moments.hessian())
        widened = rounded.widened()
        for ours, exact, x, y in zip(self._ours, self._exact, inputs, outputs, strict=True):
            ours += widened(x)
            exact += y
        return rounded

    @torch.no_grad()
    def layer(self, index: int) -> Layer:
        layer, prefix = self._floats.layer(index), f"layers.{index}."
        done: dict[str, Matrix] = {}
        for sublayer in self._reference.sublayers(layer):
            ours, exact = self._normed()
            # V gets its own moments: every token reads the first one's value, so its error counts many times.
            for _, names in groupby(sublayer.readers, lambda name: name == "v"):
                group = {prefix + name: getattr(layer, name) for name in names}
                done.update(
                    zip(group, self._readers(group.items(), ours, exact, self._first_token(group)), strict=True)
                )
            rounded = [done[prefix + name].widened() for name in sublayer.readers]
            readers, writer = [getattr(layer, name) for name in sublayer.readers], getattr(layer, sublayer.writer)
            inputs = [sublayer.mix(*(matrix(x) for matrix in rounded)) for x in ours]
            outputs = [writer(sublayer.mix(*(matrix(x) for matrix in readers))) for x in exact]
            done[prefix + sublayer.writer] = self._writer(prefix + sublayer.writer, writer, inputs, outputs)
        return layer.map(lambda name, _: done[prefix + name])

    @torch.no_grad()
    def head(self) -> Head:
        """Call after the last layer."""
        blocks, shares = self._floats.head_blocks, self._sensitivity.token_shares
        # Softmax ignores what all rows share, so take out what the likely rows have in common.
        centre = sum(s @ block.values for s, block in zip(shares.split(BLOCK_ROWS), blocks(), strict=True))
        centred = ((f"head.{i}", Matrix(block.values - centre)) for i, block in enumerate(blocks()))
        return Head(tuple(self._readers(centred, *self._normed(), 0.05)), None)
