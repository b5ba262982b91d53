"""The checks that an export must pass before it takes the place of an earlier file."""

import logging
from pathlib import Path

from ane_llama.coreml.lint import lint_file
from ane_llama.exporting.backends import CORE_ML
from ane_llama.exporting.options import Target
from ane_llama.quantization.quality import DIVERGED_KL, FP16_ADVICE, POOR_KL, advice
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.store import Quantized

log = logging.getLogger(__name__)

_WITH_NEURAL_ENGINE = ("cpu_and_ne", "all")


def _asked_for_loss(quantized: Quantized) -> bool:
    """Four bits or fewer with no calibration are known to lose much, and are never a default."""
    recipe = quantized.recipe
    schemes = (recipe.linears, recipe.embedding)
    few_bits = any(scheme.bits < 8 for scheme in schemes if scheme)
    return few_bits and quantized.quantization.rounding in (None, "nearest")


def _is_poor(quantized: Quantized) -> bool:
    return quantized.quality is not None and not quantized.quality.kl <= POOR_KL


def weights_fault(quantized: Quantized, target: Target) -> str | None:
    quality = quantized.quality
    if quantized.fault:
        return quantized.fault
    if quality and not quality.kl < DIVERGED_KL:
        return (
            "the quantized model's logits are not finite. Export with `device=cpu` if a GPU made "
            "the weights, and otherwise with `dtype=fp32`."
        )
    if _is_poor(quantized) and not _asked_for_loss(quantized):
        made_on = quantized.folder.manifest["made_from"].get("device", "cpu")
        on_gpu = (
            f" They were made on {made_on}, so try `device=cpu` too." if made_on != "cpu" else ""
        )
        return (
            f"the weights are far from the float model: {quality}, and the limit is {POOR_KL}. "
            f"{advice(quantized.quantization)}{on_gpu}"
        )
    if quantized.fp16_loss and target.dtype == "fp16":
        return f"against the same weights in fp32, fp16 has {quantized.fp16_loss}. {FP16_ADVICE}"
    return None


def warn_of_asked_loss(quantized: Quantized) -> None:
    if _is_poor(quantized) and _asked_for_loss(quantized):
        log.warning("this export is far from the float model. %s", advice(quantized.quantization))


def _asked_to_leave_neural_engine(recipe: Recipe, target: Target) -> bool:
    in_blocks = recipe.linears is not None and recipe.linears.group_size is not None
    return in_blocks or target.dtype == "fp32" or target.compute_units not in _WITH_NEURAL_ENGINE


def program_fault(path: Path, recipe: Recipe, target: Target) -> str | None:
    """A lint error. The findings that are no failure become warnings."""
    if target.backend is not CORE_ML:
        return None
    errors = []
    for finding in lint_file(path):
        text = f"{finding.message} {finding.fix}"
        if finding.severity == "error" and not _asked_to_leave_neural_engine(recipe, target):
            errors.append(f"{text} ({finding.rule})")
        elif finding.severity != "note":
            log.warning("%s", text)
    if not errors:
        return None
    return f"the program breaks the Neural Engine's rules. {' '.join(errors)}"


def size_fault(path: Path, max_size: float | None) -> str | None:
    """Weights that were made for other shapes may leave this graph too little room."""
    size = path.stat().st_size / 1e6
    if max_size is None or size <= max_size:
        return None
    return (
        f"the file has {size:.2f} MB, which is over the `max_size` of {max_size:g}. "
        "Export the float checkpoint with these shapes, or leave out `max_size`."
    )
