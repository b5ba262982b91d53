"""The export from end to end."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.config import ModelConfig, Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.exporting.cost import (
    announce,
    check_disks,
    lowering_cost,
    lowering_needs,
    quantizing_cost,
)
from ane_llama.exporting.lowering import graph_bytes, lower
from ane_llama.exporting.options import ExportOptions, Shapes
from ane_llama.files import check_outputs
from ane_llama.model.devices import choose_device
from ane_llama.options import checked
from ane_llama.pte.limits import check_axes
from ane_llama.pte.signature import Signature
from ane_llama.quantization.budget import listed
from ane_llama.quantization.cache import make_room, open_folder
from ane_llama.quantization.folder import Folder, folder_bytes, is_weights_folder
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quality import FP16_ADVICE, POOR_KL, advice
from ane_llama.quantization.quantize import quantize
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.store import Quantized, is_complete, layer_file, open_source
from ane_llama.quantization.trained_grid import trained_for_4_bits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    seconds: float
    signature: Signature
    weights_dir: Path | None  # None when the weights were not kept
    reused: bool  # nothing had to be quantized


def export(
    checkpoint: str | Path, output_name: str | Path = "model.pte", **options: Any
) -> Exported:
    """Write a .pte from a file, a folder or a Hugging Face id. The options are named as the flags are."""
    start, path, given = (
        time.monotonic(),
        Path(checked("output_name", output_name)),
        ExportOptions(**options),
    )
    checkpoint, device = checked("checkpoint", checkpoint), choose_device(given.device)
    if not is_weights_folder(Path(checkpoint)):
        given.settled()
    path = (
        path
        if path.suffix.lower() == ".pte" or path.is_dir()
        else path.with_name(path.name + ".pte")
    )
    check_outputs([path])
    source = open_source(
        checkpoint,
        given.params,
        tokenizer=given.tokenizer,
        rope_scale_factor=given.rope_scale_factor,
        adapter=given.adapter,
    )
    if isinstance(source, Quantized):
        recipe, shapes = given.settled_for(
            replace(source.recipe, embedding=source.quantization.embedding)
        )
    else:
        recipe, shapes = given.settled()
    inputs = (
        *source.files,
        *(source.tokenizer.files if source.tokenizer else ()),
        recipe.calibration,
    )
    check_outputs([path], filter(None, inputs))
    _check_shapes(source.config, shapes)
    if source.tokenizer is None:
        log.info("The .pte will carry no tokenizer, so running it will need `tokenizer`.")

    with ExitStack() as held:
        if isinstance(source, Quantized):
            quantized, reused = _reused(source, shapes, path), True
        else:
            plan = _plan(source, recipe, shapes)
            named = Path(given.weights_dir).absolute() if given.weights_dir else None
            folder = held.enter_context(
                open_folder(plan.made_from(not given.no_cache), named, given.no_cache)
            )
            if reused := is_complete(folder):
                quantized = _reused(quantize(plan, folder), shapes, path)
            else:
                quantized = _made(
                    plan, folder, device, shapes, path, in_cache=folder.kept and not named
                )
        signature = lower(quantized, shapes, path)

    size, kept = (
        path.stat().st_size,
        quantized.folder.path.absolute() if quantized.folder.kept else None,
    )
    if (limit := quantized.recipe.max_size) and size > limit * 1e6:
        log.warning(
            "the file is over the `max_size` of %g MB, because its weights were already fixed.",
            limit,
        )
    if signature.quantization.rounding == "kept":
        _report_kept(signature.quantization.eight_bit)
    else:
        for bits, names in (
            (8, signature.quantization.eight_bit),
            (6, signature.quantization.six_bit),
        ):
            if names:
                log.info(
                    "Raised to %d bits, because 4 would lose most there: %s.", bits, listed(names)
                )
    if signature.quality and signature.quality.kl > POOR_KL:
        log.warning("this export is far from the float model. %s", advice(signature.quantization))
    if signature.fp16_loss:
        log.warning(
            "against the same weights in fp32, this file has %s. %s",
            signature.fp16_loss,
            FP16_ADVICE,
        )
    return Exported(path, size, time.monotonic() - start, signature, kept, reused)


def _report_kept(others: Sequence[str]) -> None:
    log.info(
        "The weights already lie on a 4-bit per-channel grid, so their integers are kept exactly: there is no rotation "
        "or calibration, and `rounding`, `calibration`, `calibration_tokens` and `max_size` do not apply."
    )
    if others:
        log.info("Not on that grid, and so in 8 bits: %s.", listed(others))


def _check_shapes(config: ModelConfig, shapes: Shapes) -> None:
    Signature.of(
        config, shapes.seq_length, shapes.cache_size, max_seq_length=1, dtype="", backend=""
    ).check_window(shapes.cache_size, shapes.max_seq_length)
    if shapes.backend == "coreml":
        check_axes(config, shapes.seq_length, shapes.cache_size)
    if shapes.cache_size > (trained := config.trained_length or shapes.cache_size):
        log.info(
            "The model was trained on %d tokens, so a larger cache may give nonsense once it fills.",
            trained,
        )


def _plan(checkpoint: Checkpoint, recipe: Recipe, shapes: Shapes) -> Plan:
    plan = Plan.of(checkpoint, recipe)
    if checkpoint.quantized_as and recipe.linears:
        twice = "%s is already quantized (%s), and quantizing it again adds to its error. An F16 or BF16 copy is better."
        log.warning(twice, checkpoint.description, checkpoint.quantized_as)
    if recipe.max_size is None:
        return plan
    graph_for = partial(graph_bytes, checkpoint.config, qk_norm=checkpoint.has("layers.0.q_norm"))
    graph = graph_for(shapes)
    if (smallest := plan.file_bytes(recipe.trades_embedding) + graph) > recipe.max_size * 1e6:
        raise AneLlamaError(
            f"`max_size` {recipe.max_size:g} is too small: with every linear in 4 bits, the smallest possible "
            f"is {math.ceil(smallest / 1e4) / 100:g} MB."
        )
    # The usual shapes all set aside the same, and so share their weights.
    roomy = replace(shapes, seq_length=64, splitting=Splitting())
    return replace(plan, recipe=replace(recipe, graph_bytes=max(graph, graph_for(roomy))))


def _reused(quantized: Quantized, shapes: Shapes, path: Path) -> Quantized:
    size = folder_bytes(quantized.folder.path)
    log.info("Reusing the weights in %s (%.1f MB).", quantized.folder.path, size / 1e6)
    if quantized.warning:
        log.warning("%s", quantized.warning)
    check_disks(
        lowering_needs(
            lowering_cost(quantized.config, quantized.recipe, size, shapes.backend), size, path
        )
    )
    return quantized


def _made(
    plan: Plan, folder: Folder, device: torch.device, shapes: Shapes, path: Path, in_cache: bool
) -> Quantized:
    config, recipe = plan.checkpoint.config, plan.recipe
    log.info("Exporting %s", plan.checkpoint.description)
    if folder.checksums:
        done = sum(folder.has(layer_file(index)) for index in range(config.n_layers))
        log.info("Resuming: %s holds %d of the %d layers.", folder.path, done, config.n_layers)
    size = min((recipe.max_size or 0) * 1e6, 2 * plan.file_bytes()) or plan.file_bytes()
    first, second = (
        quantizing_cost(plan, folder, device),
        lowering_cost(config, recipe, size, shapes.backend),
    )
    if in_cache:
        make_room(first.disk)
    way_out = (
        "name a `weights_dir` on another disk" if folder.kept else "name another folder in TMPDIR"
    )
    needs = [(folder.path, first.disk, way_out), *lowering_needs(second, size, path)]
    check_disks(needs)
    if recipe.linears and trained_for_4_bits(plan.checkpoint):
        plan = plan.keeping_integers()
        first = quantizing_cost(plan, folder, device)
    announce(
        first.seconds + second.seconds,
        max(first.memory, second.memory),
        sum(need[1] for need in needs),
        device,
    )
    quantized = quantize(plan, folder, device)
    if folder.kept:
        folder.lock(alone=False)
        log.info(
            "The weights are kept in %s (%.1f MB), for other shapes.",
            folder.path,
            folder_bytes(folder.path) / 1e6,
        )
    return quantized
