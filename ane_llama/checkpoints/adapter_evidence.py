"""Whether the weights that come with a LoRA adapter are its base, or already have it merged in.

Either way they are `base + share * change`, where the share is 0 or 1. Least squares estimates it.
With the base at hand, only rounding is noise. Without it, the base itself is the noise, so only an
adapter that is large enough shows.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ane_llama.checkpoints.adapter import Adapter
from ane_llama.checkpoints.adapter_module import AdaptedModule
from ane_llama.checkpoints.formats import StoredTensor, list_file
from ane_llama.checkpoints.mlx_quantization import dequantized
from ane_llama.checkpoints.tensors import bare_name

Matrices = Mapping[str, StoredTensor]  # by the adapter's name for their module

_MOST_MATRICES = 64  # that are read
# Training leans towards the base's own weights, which looks like a share of the change. Short runs
# on SmolLM2-135M gave cosines of up to 0.0015. This one counts as a standard error.
_LEAN = 0.005
# An adapter that was trained on a quantized base may have learnt to undo some of its rounding.
_LEAN_TO_FLOATS = 0.05
# The estimate must lie so many standard errors from one share, and within so many of the other.
_FAR = 5.0
_NEAR = 3.0
_TOLERANCE = 0.2  # always near enough: DoRA and rounding move the share a little


@dataclass(frozen=True)
class _Estimate:
    share: float
    precision: float  # one over its variance
    size: int  # of the matrix


def adapted_matrices(adapter: Adapter, files: Iterable[Path]) -> Matrices:
    """The weights in these files that have the names of the adapter's modules."""
    found = {}
    for tensor in dequantized(tensor for file in files for tensor in list_file(file)[0]):
        module = (bare_name(tensor.name) or "").removesuffix(".weight")
        if module in adapter.modules:
            found[module] = tensor
    return found


def is_merged(
    adapter: Adapter, weights: Matrices, base: Matrices, most: int = _MOST_MATRICES
) -> bool | None:
    """None where it cannot be told. `base` is the one that the adapter names, or empty."""
    lora = [name for name, module in adapter.modules.items() if "A" in module.tensors]
    if not any(adapter.modules[name].load("B").any() for name in lora):
        return False  # what only replaces tensors may be applied twice
    names = [name for name in lora if _fits(adapter.modules[name], weights.get(name))]
    names = names[:: max(math.ceil(len(names) / most), 1)]

    with_base = [name for name in names if _fits(adapter.modules[name], base.get(name))]
    if with_base:
        if all(_same_but_for_dtype(weights[name], base[name]) for name in with_base):
            return False
        estimates = [_against_base(adapter.modules[n], weights[n], base[n]) for n in with_base]
        stored_as, base_as = (each[with_base[0]].dequantized_from for each in (weights, base))
        if base_as and stored_as == base_as:
            return _verdict_after_requantizing(estimates)
        return _verdict(estimates, _LEAN_TO_FLOATS if base_as else _LEAN)
    if any(adapter.modules[name].subtracted_init for name in names):
        return None  # its product shows in the base too
    return _verdict(
        (
            _least_squares(weights[name].load().float(), adapter.modules[name].product())
            for name in names
        ),
        _LEAN,
    )


def _fits(module: AdaptedModule, weight: StoredTensor | None) -> bool:
    shape = (*module.tensors["B"].shape[:1], *module.tensors["A"].shape[1:])
    return weight is not None and weight.shape == (shape[::-1] if module.is_embedding else shape)


def _same_but_for_dtype(weight: StoredTensor, base: StoredTensor) -> bool:
    first, second = weight.load(), base.load()
    return first.equal(second.to(first.dtype)) or second.equal(first.to(second.dtype))


def _against_base(
    module: AdaptedModule, weight: StoredTensor, base: StoredTensor
) -> _Estimate | None:
    stored = weight.load()
    before = base.load().to(stored.dtype).float()
    after = base.load().float()
    module.merge_into(after)
    # Rounded as the weights are: bf16 loses much of a small adapter.
    change = after.to(stored.dtype).float() - before
    return _least_squares(stored.float() - before, change)


def _least_squares(observed: Tensor, change: Tensor) -> _Estimate | None:
    energy = change.square().sum().item()
    noise = observed.square().mean().item()
    if not (energy > 0 and math.isfinite(energy + noise)):
        return None
    share = (observed * change).sum().item() / energy
    size = change.numel()
    return _Estimate(share, energy / noise if noise else size, size)


def _pooled(estimates: Iterable[_Estimate | None], lean: float) -> tuple[float, float]:
    """The share, and its standard error."""
    found = [estimate for estimate in estimates if estimate]
    if not found:
        return 0, math.inf
    precision = sum(estimate.precision for estimate in found)
    share = sum(estimate.share * estimate.precision for estimate in found) / precision
    # Real weights are not white noise. The matrices' disagreement shows how much worse they are.
    scatter = sum((estimate.share - share) ** 2 * estimate.precision for estimate in found)
    inflation = max(scatter / max(len(found) - 1, 1), 1)
    size = sum(estimate.size for estimate in found)
    return share, math.sqrt((inflation + lean**2 * size) / precision)


def _verdict_after_requantizing(estimates: Iterable[_Estimate | None]) -> bool | None:
    """Most of a small change rounds back to the base's own levels, so any clear share counts."""
    share, error = _pooled(estimates, _LEAN)
    return True if share > _FAR * error else None


def _verdict(estimates: Iterable[_Estimate | None], lean: float) -> bool | None:
    share, error = _pooled(estimates, lean)
    to_nearer, to_farther = sorted([abs(share), abs(share - 1)])
    if to_farther > _FAR * error and to_nearer < max(_NEAR * error, _TOLERANCE):
        return share > 0.5
    return None
