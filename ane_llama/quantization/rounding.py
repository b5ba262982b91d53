"""Rounding to a scheme's values: evenly spaced or from a table, times scales that fp16 holds."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.matrix import Matrix
from ane_llama.quantization.scheme import Scheme

_LLOYD_ROUNDS = 100
_FAR = 9  # standard deviations, in place of infinity
# A fitted scale is one of this many, down to this share of the one that clips nothing.
_FITTED_SCALES, _SMALLEST_SHARE = 9, 0.4
_BELL_KURTOSIS = 3.5  # a normal distribution has 3
_BELL_STEP = 0.339  # in standard deviations: the best for 4-bit integers
_CACHED_VALUES, _GPU_ROWS = 2**14, 512


@cache
def _gaussian_table(bits: int) -> Tensor:
    """The levels that lose least on a normal distribution, as rotated weights have."""
    normal = torch.distributions.Normal(0.0, 1.0)
    levels = 3**0.5 * normal.icdf((torch.arange(2**bits, dtype=torch.float64) + 0.5) / 2**bits)
    for _ in range(_LLOYD_ROUNDS):
        edges = torch.cat([levels[:1] - _FAR, (levels[1:] + levels[:-1]) / 2, levels[-1:] + _FAR])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels.half().float()


def in_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    return weight.unflatten(1, (-1, scheme.group_size or weight.shape[1]))


def storable(scales: Tensor, scheme: Scheme) -> Tensor:
    """Scales as the file will hold them: in fp16, and XNNPACK keeps those of groups in bfloat16."""
    if scheme.group_size:
        scales = scales.bfloat16()
    return scales.clamp(min=2.0**-24).half().float()


def _covering(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points that clip nothing by more than half a step."""
    groups, top = in_groups(weight, scheme), scheme.top
    if not scheme.zero_points:
        reach = _gaussian_table(scheme.bits)[-1].item() if scheme.tabled else top - 0.5
        return storable(groups.abs().amax(2) / reach, scheme), None
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = storable((high - low) / (2 * top - 1), scheme)
    return scales, (-low / scales).round().sub(top).clamp(max=top - 1)


def _snap(exact: Tensor, zeros: Tensor | None, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The nearest codes to weights in units of their scales, and what those codes stand for."""
    if scheme.tabled:
        table = _gaussian_table(scheme.bits).to(exact.device)
        places = torch.bucketize(exact.contiguous(), (table[1:] + table[:-1]) / 2)
        return places - scheme.top, table[places]
    if zeros is None:
        codes = exact.round().clamp_(-scheme.top, scheme.top - 1)
        return codes, codes
    codes = (exact + zeros[..., None]).round().clamp_(-scheme.top, scheme.top - 1)
    return codes, codes - zeros[..., None]


def snap_row(
    exact: np.ndarray, zeros: np.ndarray | None, scheme: Scheme
) -> tuple[np.ndarray, np.ndarray]:
    """The same in NumPy, which starts a tiny operation many times sooner."""
    if scheme.tabled:
        table = _gaussian_table(scheme.bits).numpy()
        places = ((table[1:] + table[:-1]) / 2).searchsorted(exact)
        return places - scheme.top, table[places]
    whole = np.rint(exact if zeros is None else exact + zeros)
    codes = np.minimum(np.maximum(whole, -scheme.top), scheme.top - 1)
    return codes, codes if zeros is None else codes - zeros


def _candidates(rows: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Scales and zero points to try, each [candidates, rows, groups]."""
    largest_share = 1.2 if scheme.tabled else 1
    shares = torch.linspace(largest_share, _SMALLEST_SHARE, _FITTED_SCALES, device=rows.device)
    # Clipped, a bell-shaped row's range says little about its centre, so symmetric scales compete.
    rivals = [scheme, replace(scheme, zero_points=False)] if scheme.zero_points else [scheme]
    all_scales, all_zeros = [], []
    for rival in rivals:
        scales, zeros = _covering(rows, rival)
        all_scales.append(scales * shares[:, None, None])
        all_zeros.append((scales * 0 if zeros is None else zeros).expand(len(shares), -1, -1))
    return torch.cat(all_scales), torch.cat(all_zeros)


def fitted(weight: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points that round to nearest with the least error, weighted by input."""
    if scheme.bits == 8:
        return _covering(weight, scheme)
    if scheme.group_size or scheme.zero_points:
        return _searched(weight, importance, scheme)
    # Rotated rows are bell-shaped. Their best scale is known, and a search would fit only noise.
    squares = weight.square()
    variances = squares.mean(1, keepdim=True)
    scales = variances.sqrt() * (1 if scheme.tabled else _BELL_STEP)
    kurtosis = squares.div_(variances.clamp(min=1e-30)).square_().mean(1)
    has_outliers = kurtosis > _BELL_KURTOSIS
    if has_outliers.any():
        scales[has_outliers] = _searched(weight[has_outliers], importance, scheme)[0]
    return storable(scales, scheme), None


def _searched(weight: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    roots = in_groups(importance[None].sqrt(), scheme)
    at_once = max(_CACHED_VALUES // weight.shape[1], 1) if weight.is_cpu else _GPU_ROWS
    best_scales, best_zeros = [], []
    for rows in weight.split(at_once):
        scales, zeros = _candidates(rows, scheme)
        exact = in_groups(rows, scheme) / scales[..., None]
        _, levels = _snap(exact, zeros if scheme.zero_points else None, scheme)
        errors = torch.linalg.vector_norm(levels.sub_(exact).mul_(roots), dim=3) * scales
        best = errors.argmin(0, keepdim=True)
        best_scales.append(scales.gather(0, best)[0])
        best_zeros.append(zeros.gather(0, best)[0])
    scales = storable(torch.cat(best_scales), scheme)
    return scales, torch.cat(best_zeros) if scheme.zero_points else None


def coded(codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> Matrix:
    return Matrix(
        codes.to(torch.int8),
        scales=scales,
        bits=scheme.bits,
        zeros=None if zeros is None else zeros.to(torch.int8),
        table=_gaussian_table(scheme.bits).to(codes.device) if scheme.tabled else None,
    )


def nearest(matrix: Matrix, scheme: Scheme) -> Matrix:
    weight = matrix.dense()
    scales, zeros = _covering(weight, scheme)
    codes, _ = _snap(in_groups(weight, scheme) / scales[..., None], zeros, scheme)
    rounded = coded(codes.flatten(1), scales, zeros, scheme)
    return replace(rounded, bias=matrix.bias, rotation=matrix.rotation)


def least_error(weight: Tensor, scheme: Scheme) -> Tensor:
    """What rounding each weight by itself misses it by, under the best scales."""
    scales, zeros = fitted(weight, torch.ones_like(weight[0]), scheme)
    codes, _ = _snap(in_groups(weight, scheme) / scales[..., None], zeros, scheme)
    return weight - coded(codes.flatten(1), scales, zeros, scheme).dense()
