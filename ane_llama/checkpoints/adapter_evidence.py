"""Whether the weights beside a LoRA adapter are its base, or already have it merged in.

Either way they are `base + share * change`, where the share is 0 or 1. Least squares estimates it.
With the base at hand, only rounding is noise. Without it, the base itself is the noise, so only an
adapter that is large enough shows.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ane_llama.checkpoints.adapter import AdaptedModule, Adapter
from ane_llama.checkpoints.adapter_config import SUBTRACTED_INITS
from ane_llama.checkpoints.formats import StoredTensor, list_file

Matrices = Mapping[str, StoredTensor]  # by the adapter's name for their module

_MOST_MATRICES = 64  # that are read
# Training leans towards the base's own weights, which looks like a share of the change. Short runs
# on SmolLM2-135M gave cosines of up to 0.0015. This one counts as a standard error.
_LEAN = 0.005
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
    for file in files:
        for tensor in list_file(file)[0]:
            name = tensor.name.removeprefix("_orig_mod.").removeprefix("model.")
            module = name.removesuffix(".weight")
            if module in adapter.modules:
                found[module] = tensor
    return found


def is_merged(adapter: Adapter, weights: Matrices, base: Matrices) -> bool | None:
    """None where it cannot be told. `base` is the one that the adapter names, or empty."""
    lora = [name for name, module in adapter.modules.items() if "A" in module.tensors]
    if not any(adapter.modules[name].load("B").any() for name in lora):
        return False  # what only replaces tensors may be applied twice
    names = [name for name in lora if _fits(adapter.modules[name], weights.get(name))]
    names = names[:: max(math.ceil(len(names) / _MOST_MATRICES), 1)]

    with_base = [name for name in names if _fits(adapter.modules[name], base.get(name))]
    if with_base:
        if all(_same_but_for_dtype(weights[name], base[name]) for name in with_base):
            return False
        return _verdict(
            _against_base(adapter, adapter.modules[name], weights[name], base[name])
            for name in with_base
        )
    if adapter.config.init in SUBTRACTED_INITS:  # its product shows in the base too
        return None
    return _verdict(
        _least_squares(weights[name].load().float(), adapter.modules[name].product())
        for name in names
    )


def _fits(module: AdaptedModule, weight: StoredTensor | None) -> bool:
    shape = (*module.tensors["B"].shape[:1], *module.tensors["A"].shape[1:])
    return weight is not None and weight.shape == (shape[::-1] if module.is_embedding else shape)


def _same_but_for_dtype(weight: StoredTensor, base: StoredTensor) -> bool:
    first, second = weight.load(), base.load()
    return first.equal(second.to(first.dtype)) or second.equal(first.to(second.dtype))


def _against_base(
    adapter: Adapter, module: AdaptedModule, weight: StoredTensor, base: StoredTensor
) -> _Estimate | None:
    stored = weight.load()
    before = base.load().to(stored.dtype).float()
    after = base.load().float()
    adapter.merge_into(module, after)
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


def _verdict(estimates: Iterable[_Estimate | None]) -> bool | None:
    found = [estimate for estimate in estimates if estimate]
    if not found:
        return None
    precision = sum(estimate.precision for estimate in found)
    share = sum(estimate.share * estimate.precision for estimate in found) / precision
    # Real weights are not white noise. The matrices' disagreement shows how much worse they are.
    scatter = sum((estimate.share - share) ** 2 * estimate.precision for estimate in found)
    inflation = max(scatter / max(len(found) - 1, 1), 1)
    size = sum(estimate.size for estimate in found)
    error = math.sqrt((inflation + _LEAN**2 * size) / precision)

    to_nearer, to_farther = sorted([abs(share), abs(share - 1)])
    if to_farther > _FAR * error and to_nearer < max(_NEAR * error, _TOLERANCE):
        return share > 0.5
    return None
