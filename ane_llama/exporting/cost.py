"""The least that an export will take in time, memory and disk, from counts of its work."""

import logging
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from ane_llama.files import check_space
from ane_llama.model.matrix import Matrix
from ane_llama.quantization.budget import matrix_shapes
from ane_llama.quantization.folder import Folder, folder_bytes
from ane_llama.quantization.narrow_linear import coarse
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quantize import SAMPLES
from ane_llama.quantization.samples import CACHE_BYTES, TOP, memory_values
from ane_llama.quantization.sensitivity import STRIDE, steers_outputs
from ane_llama.quantization.store import layer_file

log = logging.getLogger(__name__)

_FLOAT, _ID = 4, 8  # bytes
_LARGEST_PIECE = 10**9


@dataclass(frozen=True)
class Need:
    folder: Path
    bytes: float
    way_out: str


@cache
def _multiply_adds_per_second(device: torch.device) -> float:
    size = 768 if device.type == "cpu" else 3072
    x, best = torch.ones(size, size, device=device), math.inf
    matrix = coarse(Matrix(x))
    for _ in range(8):
        start = time.perf_counter()
        matrix(x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return size**3 / best


def _multiply_adds(plan: Plan, folder: Folder) -> float:
    """In the matrix products of what the folder still lacks."""
    config, tokens = plan.checkpoint.config, plan.calibrated_tokens
    weights = sum(map(math.prod, matrix_shapes(config).values()))
    work = 0.0
    if not folder.has(SAMPLES):
        sampled = plan.sampled_tokens + len(plan.text) * plan.length
        forward_twice_and_back = 3 * tokens / STRIDE
        work += weights * (sampled + forward_twice_and_back)
    for index, layer in enumerate(config.layers):
        if tokens and not folder.has(layer_file(index)):
            for outputs, inputs in layer.matrix_shapes(config.dim).values():
                stream = tokens * outputs * inputs
                moments = tokens * inputs**2 / 2
                factors_and_sweep = inputs**3 / 6 + outputs * inputs**2 / 2
                work += stream + moments + factors_and_sweep
    return work


def _memory(plan: Plan, file_bytes: float) -> float:
    """The largest of what sampling, calibration and lowering hold at once."""
    config, tokens = plan.checkpoint.config, plan.calibrated_tokens
    shapes = matrix_shapes(config).values()
    widest = max(inputs for _, inputs in shapes)
    eight_bit_model = sum(map(math.prod, shapes)) + _FLOAT * config.vocab_size * config.dim
    sampling = eight_bit_model + min(
        _FLOAT * memory_values(config, plan.sampled_tokens), CACHE_BYTES
    )
    stream = _FLOAT * tokens * config.dim
    moment_and_two_factors = 3 * _FLOAT * widest**2 if tokens else 0
    lowering = file_bytes + min(file_bytes, _LARGEST_PIECE)
    return max(sampling, stream + moment_and_two_factors, lowering)


def folder_need(plan: Plan, folder: Folder, file_bytes: float) -> Need:
    """The weights, the samples, and calibration's work files at their largest."""
    config, tokens = plan.checkpoint.config, plan.calibrated_tokens
    samples = plan.sampled_tokens * (_ID + TOP * (_ID + _FLOAT))
    stream_twice = 2 * _FLOAT * tokens * config.dim
    gradient_moments = sum(
        _FLOAT * outputs**2
        for mixer in config.mixers()
        for name, outputs in mixer.readers().items()
        if steers_outputs(mixer, name, tokens // STRIDE)
    )
    total = file_bytes + samples + stream_twice + gradient_moments
    way_out = "name another folder in TMPDIR"
    if folder.kept:
        way_out = "name a `weights_dir` on another disk"
    return Need(folder.path, max(total - folder_bytes(folder.path), 0), way_out)


def lowering_needs(file_bytes: float, path: Path) -> list[Need]:
    two_copies = 2 * min(file_bytes, _LARGEST_PIECE)  # which the converter makes of a piece
    needs = [Need(Path(tempfile.gettempdir()), two_copies, "name another folder in TMPDIR")]
    if path.is_file() or not path.exists():  # not a pipe
        elsewhere = "choose an `output_name` on another disk"
        needs.append(Need(path.resolve().parent, file_bytes, elsewhere))
    return needs


def check_disks(needs: Sequence[Need]) -> None:
    """Those on one disk add up."""
    for need in needs:
        disk = need.folder.stat().st_dev
        total = sum(other.bytes for other in needs if other.folder.stat().st_dev == disk)
        check_space(need.folder, total, "the export", f"Free some, or {need.way_out}.")


def announce(plan: Plan, folder: Folder, file_bytes: float, needs: Sequence[Need]) -> None:
    seconds = math.ceil(_multiply_adds(plan, folder) / _multiply_adds_per_second(plan.device))
    memory, disk = _memory(plan, file_bytes), sum(need.bytes for need in needs)
    log.info(
        "Estimate: at least %s on %s, %.1f GB of memory and %s of disk.",
        f"{seconds} s" if seconds < 100 else f"{seconds / 60:.0f} min",
        plan.device.type,
        memory / 1e9,
        f"{disk / 1e9:.1f} GB" if disk > 1e9 else f"{disk / 1e6:.0f} MB",
    )
    installed = psutil.virtual_memory().total
    if memory > installed:
        log.warning(
            "this machine has %.1f GB of memory, so the export may swap or be stopped.",
            installed / 1e9,
        )
