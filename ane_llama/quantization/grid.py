"""The values that a weight may take: evenly spaced or from a table, times scales that fp16 holds exactly."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.weights import Matrix
from ane_llama.quantization.recipe import Recipe


@cache
def _gaussian_table(bits: int) -> Tensor:
    """The levels that lose least on a normal distribution, as rotated weights have, by Lloyd's iteration."""
    normal = torch.distributions.Normal(0.0, 1.0)
    levels = 3**0.5 * normal.icdf((torch.arange(2**bits, dtype=torch.float64) + 0.5) / 2**bits)
    for _ in range(100):
        edges = torch.cat([levels[:1] - 9, (levels[1:] + levels[:-1]) / 2, levels[-1:] + 9])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels.half().float()


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int | None = None  # None is one scale per output channel
    zero_points: bool = False
    tabled: bool = False

    @staticmethod
    def of_linears(recipe: Recipe) -> "Grid":
        return Grid(
            4 if recipe.is_four_bit else 8,
            recipe.group_size,
            recipe.zero_points,
            recipe.linears == "lut4",
        )

    @staticmethod
    def of_embedding(recipe: Recipe) -> "Grid":
        return Grid(*recipe.embedding_format, recipe.zero_points)

    @property
    def top(self) -> int:
        """Codes run from -top to top - 1."""
        return 2 ** (self.bits - 1)

    @property
    def table(self) -> Tensor | None:
        return _gaussian_table(self.bits) if self.tabled else None

    def raised(self) -> "Grid":
        """For a matrix that 4 bits would hurt. Core ML has tables of 6 bits, but no such integers."""
        return replace(self, bits=6 if self.tabled else 8, group_size=None)

    def stored_bytes(self, shape: tuple[int, int], float_bytes: int) -> int:
        rows, width = shape
        groups = rows * (width // (self.group_size or width))
        return (rows * width + groups * self.zero_points) * self.bits // 8 + groups * float_bytes

    def groups(self, weight: Tensor) -> Tensor:
        return weight.unflatten(1, (-1, self.group_size or weight.shape[1]))

    def _covering(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points that clip nothing by more than half a step."""
        if not self.zero_points:
            reach = self.top - 0.5 if self.table is None else self.table[-1].item()
            return self.storable(self.groups(weight).abs().amax(2) / reach), None
        low, high = (
            self.groups(weight).amin(2).clamp(max=0),
            self.groups(weight).amax(2).clamp(min=0),
        )
        scales = self.storable((high - low) / (2 * self.top - 1))
        return scales, (-low / scales).round().sub(self.top).clamp(max=self.top - 1)

    def _snap(self, exact: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor]:
        """The nearest codes to weights that are in units of their scales, and what those codes stand for."""
        if self.table is not None:
            table = self.table.to(exact.device)
            places = torch.bucketize(exact.contiguous(), (table[1:] + table[:-1]) / 2)
            return places - self.top, table[places]
        codes = (
            (exact if zeros is None else exact + zeros[..., None])
            .round()
            .clamp_(-self.top, self.top - 1)
        )
        return codes, codes if zeros is None else codes - zeros[..., None]

    def snap_row(
        self, exact: np.ndarray, zeros: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same in numpy, which starts a tiny operation many times sooner."""
        if self.tabled:
            table = _gaussian_table(self.bits).numpy()
            places = ((table[1:] + table[:-1]) / 2).searchsorted(exact)
            return places - self.top, table[places]
        codes = np.minimum(
            np.maximum(np.rint(exact if zeros is None else exact + zeros), -self.top), self.top - 1
        )
        return codes, codes if zeros is None else codes - zeros

    def fitted(self, weight: Tensor, importance: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points with the least squared error, weighted by input, when rounding to nearest."""
        if self.bits == 8:
            return self._covering(weight)
        shares = torch.linspace(1.2 if self.tabled else 1, 0.4, 9, device=weight.device)[
            :, None, None
        ]
        roots, found = self.groups(importance[None].sqrt()), []
        # Clipped, the range of a bell-shaped row says little about its centre, so a symmetric grid competes.
        rivals = dict.fromkeys((self, replace(self, zero_points=False)))
        for rows in weight.split(
            max(2**14 // weight.shape[1], 1) if weight.is_cpu else 512
        ):  # to stay in cache
            covering = [rival._covering(rows) for rival in rivals]
            scales = torch.cat([full * shares for full, _ in covering])
            zeros = torch.cat(
                [(full * 0 if z is None else z).expand(len(shares), -1, -1) for full, z in covering]
            )
            exact = self.groups(rows) / scales[..., None]
            errors = (
                self._snap(exact, zeros if self.zero_points else None)[1].sub_(exact).mul_(roots)
            )
            best = (torch.linalg.vector_norm(errors, dim=3) * scales).argmin(0, keepdim=True)
            found.append(torch.cat([scales.gather(0, best), zeros.gather(0, best)]))
        scales, zeros = torch.cat(found, 1)
        return self.storable(scales), zeros if self.zero_points else None

    def matrix(
        self, codes: Tensor, bias: Tensor | None, scales: Tensor, zeros: Tensor | None
    ) -> Matrix:
        table = None if self.table is None else self.table.to(codes.device)
        return Matrix(
            codes.to(torch.int8),
            bias,
            scales,
            self.bits,
            None if zeros is None else zeros.to(torch.int8),
            table,
        )

    def nearest(self, matrix: Matrix) -> Matrix:
        weight = matrix.dense()
        scales, zeros = self._covering(weight)
        codes, _ = self._snap(self.groups(weight) / scales[..., None], zeros)
        return self.matrix(codes.flatten(1), matrix.bias, scales, zeros)

    def storable(self, scales: Tensor) -> Tensor:
        """Scales as the file will hold them: in fp16, and XNNPACK keeps those of groups in bfloat16."""
        return (scales.bfloat16() if self.group_size else scales).clamp(min=2.0**-24).half().float()
