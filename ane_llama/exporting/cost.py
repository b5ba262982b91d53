"""What an export will take in time, memory and disk. These are estimates, from counts of its work."""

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

from ane_llama.config import ModelConfig
from ane_llama.exporting.lowering import PIECE_BYTES
from ane_llama.files import check_space
from ane_llama.model.devices import CPU
from ane_llama.quantization.budget import matrix_shapes
from ane_llama.quantization.folder import Folder, folder_bytes
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quantize import SAMPLES
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.samples import CACHE_BYTES, cache_values
from ane_llama.quantization.store import layer_file

log = logging.getLogger(__name__)

_PROCESS_BYTES = 550 * 10**6  # Python with torch and the converters


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    memory: float = 0
    disk: float = 0  # at the most, in the weights folder


@cache
def _multiply_adds_per_second(device: torch.device) -> float:
    x, best = (
        torch.ones(size := 768 if device.type == "cpu" else 3072, size, device=device),
        math.inf,
    )
    for _ in range(8):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return size**3 / best


def quantizing_cost(plan: Plan, folder: Folder, device: torch.device) -> Cost:
    """Of what the folder still lacks."""
    config, tokens = plan.checkpoint.config, plan.calibrated_tokens
    dim, hidden, layers = config.dim, config.hidden_dim, config.n_layers
    table = config.vocab_size * dim
    layer = (sum(math.prod(shape) for shape in matrix_shapes(config).values()) - table) // layers
    total, left = (
        layers * layer + table,
        sum(not folder.has(layer_file(index)) for index in range(layers)),
    )

    work = 0 if folder.has(SAMPLES) else 1.2 * total * plan.sampled_tokens
    if tokens:
        per_token = 2.6 * layer + 0.6 * hidden**2 + hidden * dim + 5 * dim**2
        work += (
            left * (tokens * per_token + 3 * layer * dim + hidden**2 * (hidden + 3 * dim) / 2)
            + 4 * table * dim
        )
    on_cpu = 2600 * total  # measuring the quality
    seconds = work / _multiply_adds_per_second(device) + on_cpu / _multiply_adds_per_second(CPU)
    seconds = 1.25 * seconds + (left * layer + table) * (
        1e-7 if tokens else 3e-8
    )  # all that is not a product

    sampling = total + 4 * table + min(4 * cache_values(config, plan.sampled_tokens), CACHE_BYTES)
    calibrating = 8 * layer + 12 * hidden**2 + 4 * tokens * (2 * dim + hidden) if tokens else 0
    weighing = (
        4 * (tokens // 7) * dim * layers + 2 * table + 8 * layer + 16 * 512 * config.vocab_size
        if tokens
        else 0
    )
    weights = (plan.recipe.max_size or 0) * 1e6 or plan.file_bytes()
    work_files = 16 * tokens * dim + (12 * layers * dim**2 if tokens >= 14 * dim else 0)
    disk = max(
        1.02 * weights + 110 * plan.sampled_tokens + work_files - folder_bytes(folder.path), 0
    )
    return Cost(seconds, _PROCESS_BYTES + max(sampling, calibrating, weighing), disk)


def lowering_cost(config: ModelConfig, recipe: Recipe, file_bytes: float, backend: str) -> Cost:
    """Its disk is in the temporary folder, where the converter makes two copies of a piece."""
    piece = min(file_bytes, PIECE_BYTES)
    unpacked = piece * (2 if recipe.is_four_bit else 1)
    return Cost(
        15 + (0.7 if backend == "coreml" else 3) * config.n_layers + file_bytes * 4e-8,
        _PROCESS_BYTES + file_bytes + unpacked,
        2 * piece,
    )


def lowering_needs(cost: Cost, file_bytes: float, path: Path) -> list[tuple[Path, float, str]]:
    needs = [(Path(tempfile.gettempdir()), cost.disk, "name another folder in TMPDIR")]
    if path.is_file() or not path.exists():  # not a pipe
        needs.append((path.resolve().parent, file_bytes, "choose an `output_name` on another disk"))
    return needs


def check_disks(needs: Sequence[tuple[Path, float, str]]) -> None:
    """Each need is a folder, its bytes and a way out. Those on one disk add up."""
    for disk in {folder.stat().st_dev for folder, _, _ in needs}:
        shared = [need for need in needs if need[0].stat().st_dev == disk]
        for folder, _, way_out in shared:
            check_space(
                folder,
                sum(size for _, size, _ in shared),
                "the export",
                f"Free some, or {way_out}.",
            )


def announce(seconds: float, memory: float, disk: float, device: torch.device) -> None:
    duration = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
    estimate = "Estimate: about %s on %s, %.1f GB of memory and %s of disk."
    log.info(
        estimate,
        duration,
        device.type,
        memory / 1e9,
        f"{disk / 1e9:.1f} GB" if disk > 1e9 else f"{disk / 1e6:.0f} MB",
    )
    if memory > (installed := psutil.virtual_memory().total):
        log.warning(
            "this machine has %.1f GB of memory, so the export may swap or be stopped.",
            installed / 1e9,
        )
