"""Quantize layer after layer, each linear on the inputs that the quantized model so far really gives it.

Two residual streams run side by side, the float model's and ours. Before a matrix is rounded, a ridge
regression moves it towards giving the float outputs from our inputs, which repairs earlier errors.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS
from ane_llama.model.devices import linear_algebra, moved
from ane_llama.model.reference import Sublayer
from ane_llama.model.weights import Head, Layer, Matrix
from ane_llama.quantization.gptq import HessianFactor, cholesky_, padding, round_matrix
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.sensitivity import (
    FIRST_TOKEN_FLOOR,
    OUTPUT_DAMPING,
    Sensitivity,
    head_centre,
    token_weights,
)
from ane_llama.quantization.transforms import FloatWeights, is_whitened

_CHUNK_TOKENS = 1024
_STRIP = 256
# Shares of the typical input's variance, at 16 samples per input. Both guard against fitting the samples.
_DAMPING = 0.25
_RIDGE = 1.5


def _solve(lower: Tensor, rows: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(lower, rows.T, upper=False)
    return torch.linalg.solve_triangular(lower.T, half, upper=True).T


def _root(moment: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    return (
        vectors * ((values / values.mean().clamp(min=1e-30)).clamp(min=0) + 0.02).sqrt() @ vectors.T
    )


@dataclass
class _Moments:
    """Of inputs X and targets Y. Each sequence's first token is counted apart, by `count_first`."""

    inputs: Tensor  # XᵀX
    cross: Tensor  # YᵀX
    unit: Tensor  # the size of a typical diagonal entry, shrinking as the samples grow
    first: tuple[Tensor, Tensor]
    first_weight: float = 0.0

    @staticmethod
    def of(pairs: Iterable[tuple[Tensor, Tensor]]) -> "_Moments":
        firsts: list[tuple[Tensor, Tensor]] = []
        tokens = 0
        for x, y in pairs:
            if not firsts:
                width = x.shape[-1]
                inputs, cross = x.new_zeros(width, width), x.new_zeros(y.shape[-1], width)
            firsts.append((x[:, 0].clone(), y[:, 0].clone()))
            tokens += x.shape[:2].numel()
            x, y = x[:, 1:].flatten(0, 1), y[:, 1:].flatten(0, 1)
            cross.addmm_(y.T, x)
            for start in range(0, width, _STRIP):  # one triangle: torch has no symmetric product
                end = start + _STRIP
                inputs[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        for start in range(_STRIP, width, _STRIP):
            inputs[:start, start : start + _STRIP] = inputs[start : start + _STRIP, :start].T
        first_x, first_y = (torch.cat(rows) for rows in zip(*firsts, strict=True))
        return _Moments(
            inputs,
            cross,
            inputs.diagonal().median() * (16 * width / tokens) ** 0.5,
            (first_x, first_y),
        )

    def count_first(self, weight: float) -> None:
        x, y = self.first
        self.inputs.addmm_(x.T, x, alpha=weight - self.first_weight)
        self.cross.addmm_(y.T, x, alpha=weight - self.first_weight)
        self.first_weight = weight

    def regress(self, prior: Tensor | None = None) -> Tensor:
        """The matrix that best gives Y from X, drawn towards `prior`, or else towards zero."""
        ridge, padded = padding(self.inputs, _RIDGE * self.unit), self.inputs.clone()
        padded.diagonal().add_(ridge)
        return linear_algebra(
            _solve, cholesky_(padded), self.cross if prior is None else self.cross + prior * ridge
        )

    def hessian(self) -> HessianFactor:
        return HessianFactor.of(self.inputs, padding(self.inputs, _DAMPING * self.unit))


class Calibration:
    """`ours` and `exact` are the streams before the next layer, [sequences, length, dim]. They advance in place."""

    def __init__(
        self,
        floats: FloatWeights,
        sensitivity: Sensitivity,
        grids: Mapping[str, Grid],
        ours: Tensor,
        exact: Tensor,
    ):
        self._floats, self._reference, self._sensitivity, self._grids = (
            floats,
            floats.reference,
            sensitivity,
            grids,
        )
        self.ours, self.exact = ours.to(floats.device), exact.to(floats.device)
        per_chunk = max(_CHUNK_TOKENS // ours.shape[1], 1)
        self._ours, self._exact = self.ours.split(per_chunk), self.exact.split(per_chunk)

    def _round(
        self, name: str, matrix: Matrix, hessian: HessianFactor, outputs: Tensor | None = None
    ) -> Matrix:
        if (grid := self._grids[name]).bits > 4:  # little is left to gain
            return round_matrix(matrix, hessian, grid, 1)
        # Trying more scales is kept to a small share of the time that the samples take.
        tries = min(
            max(self.ours.shape[:2].numel() // (4 * matrix.values.shape[1]), 1),
            1 if "head" in name else 4,
        )
        between = (
            None
            if outputs is None
            else HessianFactor.damped(outputs.to(self._floats.device), OUTPUT_DAMPING)
        )
        return round_matrix(matrix, hessian, grid, tries, between)

    def _first_token(self, names: Iterable[str]) -> float:
        return max(FIRST_TOKEN_FLOOR, *(self._sensitivity.first_token[name] for name in names))

    def _normed(self, stream: Iterable[Tensor]) -> Iterator[Tensor]:
        return (self._reference.norm(x, None) for x in stream)

    def _reader_moments(self) -> _Moments:
        """One regression on the residual stream serves all the matrices that read it."""
        return _Moments.of(
            (x, f - x)
            for x, f in zip(self._normed(self._ours), self._normed(self._exact), strict=True)
        )

    def _readers(
        self, prefix: str, layer: Layer, names: Iterable[str], outputs: Mapping[str, Tensor]
    ) -> dict[str, Matrix]:
        moments, rounded = self._reader_moments(), {}
        # V gets its own weighting: every token reads the first one's value, so its error counts many times.
        for group in (list(run) for _, run in groupby(names, lambda name: name == "v")):
            moments.count_first(self._first_token(prefix + name for name in group))
            repair, hessian = moments.regress(), moments.hessian()
            for name in group:
                matrix = getattr(layer, name)
                repaired = Matrix(matrix.values.addmm(matrix.values, repair), matrix.bias)
                rounded[name] = self._round(prefix + name, repaired, hessian, outputs.get(name))
        return rounded

    def _mixed(
        self, sublayer: Sublayer, readers: list[Matrix], stream: Iterable[Tensor]
    ) -> Iterator[Tensor]:
        return (sublayer.mix(*(matrix(x) for matrix in readers)) for x in self._normed(stream))

    def _advance_exact(self, layer: Layer, sublayer: Sublayer) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields what the float writer adds to each chunk, less its bias, and what each token counts for."""
        readers, writer = (
            [getattr(layer, name) for name in sublayer.readers],
            getattr(layer, sublayer.writer),
        )
        for exact, mixed in zip(
            self._exact, self._mixed(sublayer, readers, self._exact), strict=True
        ):
            exact += (added := mixed @ writer.values.T)
            if writer.bias is not None:
                exact += writer.bias
            yield added, token_weights(exact)

    def _writer(
        self, name: str, matrix: Matrix, moments: _Moments, outputs: Tensor | None
    ) -> Matrix:
        moments.count_first(self._first_token([name]))
        repaired, hessian = matrix.map_inputs(moments.regress), moments.hessian()
        del moments  # the largest thing in memory
        return self._round(name, repaired, hessian, outputs)

    @torch.no_grad()
    def layer(self, index: int, outputs: Mapping[str, Tensor], known: Layer | None = None) -> Layer:
        """Round a layer and advance the streams. With its rounding `known`, only advance them, bit for bit alike."""
        layer, prefix = self._floats.layer(index), f"layers.{index}."
        done = (
            {name: moved(getattr(known, name), self._floats.device) for name in LINEARS}
            if known
            else {}
        )
        for sublayer in self._reference.sublayers(layer):
            if not known:
                done |= self._readers(prefix, layer, sublayer.readers, outputs)
            inputs = list(
                self._mixed(
                    sublayer, [done[name].widened() for name in sublayer.readers], self._ours
                )
            )
            advanced, name = (
                zip(inputs, self._advance_exact(layer, sublayer), strict=True),
                sublayer.writer,
            )
            pairs = ((x * weights, y * weights) for x, (y, weights) in advanced)
            if known:
                deque(pairs, maxlen=0)
            else:
                done[name] = self._writer(
                    prefix + name, getattr(layer, name), _Moments.of(pairs), outputs.get(name)
                )
            writer = done[name].widened()
            for ours, x in zip(self._ours, inputs, strict=True):
                ours += writer(x)
        return layer.map(lambda name, _: done[name])

    @torch.no_grad()
    def head(self) -> Head:
        """Call after the last layer."""
        floats, shares = self._floats, self._sensitivity.token_shares.to(self._floats.device)
        assert floats.rotation
        moments, plain = self._reader_moments(), replace(floats, rotation=None).head_blocks
        moments.count_first(FIRST_TOKEN_FLOOR)
        turn, whitening = floats.rotation.residual, None
        repair = turn + turn @ moments.regress()  # one product then rotates, repairs and whitens
        if is_whitened(floats.checkpoint.config):
            spread = repair.T @ self._sensitivity.head_spread.to(floats.device) @ repair
            whitening = Grid(8).nearest(Matrix(linear_algebra(_root, spread)))
            exact = whitening.dense()
            repair = repair @ linear_algebra(torch.linalg.inv, exact)
            inputs = exact @ moments.inputs @ exact.T
            unit = (
                moments.unit
                * inputs.diagonal().median()
                / moments.inputs.diagonal().median().clamp(min=1e-30)
            )
            moments = replace(moments, inputs=inputs, unit=unit)
        centre, hessian = head_centre(plain(), shares), moments.hessian()
        blocks = (Matrix((block.values - centre) @ repair) for block in plain())
        return Head(
            tuple(self._round(f"head.{i}", b, hessian) for i, b in enumerate(blocks)),
            None,
            whitening,
        )
