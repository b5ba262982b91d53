"""The export from end to end."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.checkpoints.probing import checked_order, resolved
from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError, BrokenExport
from ane_llama.exporting import cost
from ane_llama.exporting.judging import program_fault, size_fault, warn_of_asked_loss, weights_fault
from ane_llama.exporting.lowering import graph_bytes, lower, planned_signature
from ane_llama.exporting.options import ExportOptions, Target
from ane_llama.exporting.runner_parts import runner_bytes
from ane_llama.exporting.shapes import choose_target
from ane_llama.files import check_outputs, replacing
from ane_llama.model.devices import choose_device
from ane_llama.model.norm import joined_width
from ane_llama.model.spec import ModelConfig
from ane_llama.options import checked
from ane_llama.pte.limits import resolve_lengths
from ane_llama.pte.signature import Quantization, Signature
from ane_llama.quantization.budget import listed
from ane_llama.quantization.cache import Destination, make_room, open_folder
from ane_llama.quantization.folder import Folder, folder_bytes, is_weights_folder
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quantize import quantize
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.scheme import LINEAR_BITS
from ane_llama.quantization.store import Quantized, is_complete, layer_file, open_source
from ane_llama.quantization.trained import trained_for_4_bits

log = logging.getLogger(__name__)

# With `max_size`, all shapes up to these set aside the same bytes, and so share their weights.
_USUAL_SEQ_LENGTH = 64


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
    """Write a .pte from a file, a folder or a Hugging Face id. Options have the flags' names."""
    start = time.monotonic()
    path = pte_path(output_name)
    given = ExportOptions(**options)
    checkpoint = checked("checkpoint", checkpoint)
    device = choose_device(given.device)
    if not is_weights_folder(Path(checkpoint)):
        given.recipe()  # refuses bad options before a download
    check_outputs([path])
    source = open_source(
        checkpoint,
        given.params,
        tokenizer=given.tokenizer,
        rope_scale_factor=given.rope_scale_factor,
        adapter=given.adapter,
        resolve=False,
    )
    with ExitStack() as held:
        if isinstance(source, Quantized):
            held.callback(source.folder.close)
        job = _Export(source, given, path)
        if isinstance(source, Quantized):
            quantized, reused = job.reuse(source), True
        else:
            quantized, reused = job.weights(source, device, held)
        signature = job.write(quantized)

    _report_formats(signature.quantization)
    size = path.stat().st_size
    kept = quantized.folder.path.absolute() if quantized.folder.kept else None
    return Exported(path, size, time.monotonic() - start, signature, kept, reused)


def pte_path(output_name: str | Path) -> Path:
    path = Path(checked("output_name", output_name))
    if path.suffix.lower() == ".pte" or path.is_dir():
        return path
    return path.with_name(path.name + ".pte")


class _Export:
    def __init__(self, source: Checkpoint | Quantized, given: ExportOptions, path: Path):
        """Checks all that can be checked without reading a weight."""
        self.given, self.path = given, path
        if isinstance(source, Quantized):
            self.recipe = source.recipe
            given.check_against(source.recipe, source.quantization.embedding)
        else:
            self.recipe = given.recipe()
        self.target = choose_target(given, self.recipe, source.config)

        inputs = [*source.files, *(source.tokenizer.files if source.tokenizer else ())]
        if self.recipe.calibration:
            inputs.append(self.recipe.calibration)
        check_outputs([path], inputs)
        _check_lengths(source.config, self.target, given)
        if source.tokenizer is None:
            log.info("The .pte will carry no tokenizer, so running it will need `tokenizer`.")

    def _fail(self, fault: str) -> None:
        if self.given.force:
            log.warning("written because of `force`, although %s", fault)
            return
        earlier = "is left as it was" if self.path.is_file() else "was not written"
        raise BrokenExport(f"{fault} {self.path} {earlier}; `force` writes it anyway.")

    def reuse(self, quantized: Quantized) -> Quantized:
        size = folder_bytes(quantized.folder.path)
        log.info("Reusing the weights in %s (%.1f MB).", quantized.folder.path, size / 1e6)
        cost.check_disks(cost.lowering_needs(size, self.path))
        return quantized

    def weights(
        self, checkpoint: Checkpoint, device: torch.device, held: ExitStack
    ) -> tuple[Quantized, bool]:
        """Also whether they were all there. Their folder stays locked while `held`."""
        given = self.given
        plan = _plan(checkpoint, self.recipe, self.target, device)
        checkpoint = resolved(checked_order(checkpoint, given.force), given.force)
        plan = replace(plan, checkpoint=checkpoint)
        destination = Destination(
            named=Path(given.weights_dir).absolute() if given.weights_dir else None,
            kept=not given.no_cache,
            any_device=given.device in (None, "auto"),
            is_usable=lambda quantized: given.force or not weights_fault(quantized, self.target),
        )
        folder = held.enter_context(open_folder(plan.made_from(destination.kept), destination))
        if is_complete(folder):
            return self.reuse(quantize(plan, folder)), True

        quantized = self._make(plan, folder, in_cache=folder.kept and not destination.named)
        fault = weights_fault(quantized, self.target)
        if fault and not given.force:
            folder.discard()
            self._fail(fault)
        if folder.kept:
            folder.lock(alone=False)
            size = folder_bytes(folder.path) / 1e6
            log.info("The weights are kept in %s (%.1f MB), for other shapes.", folder.path, size)
        return quantized, False

    def _make(self, plan: Plan, folder: Folder, in_cache: bool) -> Quantized:
        n_layers = plan.checkpoint.config.n_layers
        log.info("Exporting %s", plan.checkpoint.description)
        if folder.checksums:
            done = sum(folder.has(layer_file(index)) for index in range(n_layers))
            log.info("Resuming: %s holds %d of the %d layers.", folder.path, done, n_layers)
        size: float = plan.file_bytes()
        if plan.recipe.max_size:
            size = min(plan.recipe.max_size * 1e6, 3 * size)  # from 3 bits to 8 at the most
        needs = [cost.folder_need(plan, folder, size), *cost.lowering_needs(size, self.path)]
        if in_cache:
            make_room(needs[0].bytes)
        cost.check_disks(needs)
        if plan.has_room_for_4_bits and trained_for_4_bits(plan.checkpoint):
            plan = plan.keeping_integers()
        cost.announce(plan, folder, size, needs)
        return quantize(plan, folder)

    def write(self, quantized: Quantized) -> Signature:
        fault = weights_fault(quantized, self.target)
        if fault:
            self._fail(fault)
        with replacing(self.path) as unjudged:
            signature = lower(quantized, self.target, unjudged)
            faults = (
                program_fault(unjudged, self.recipe, self.target),
                size_fault(unjudged, self.given.max_size),
            )
            for fault in filter(None, faults):
                self._fail(fault)
        warn_of_asked_loss(quantized)
        return signature


def _report_formats(quantization: Quantization) -> None:
    if quantization.rounding == "kept":
        log.info(
            "The weights are already 4-bit integers with a scale per channel, and those are kept "
            "exactly: there is no rotation or calibration, and `rounding`, `calibration`, "
            "`calibration_tokens` and `max_size` do not apply."
        )
        if quantization.eight_bit:
            log.info("Not of that kind, and so in 8 bits: %s.", listed(quantization.eight_bit))
        return
    for bits, names in quantization.other_bits.items():
        if bits < LINEAR_BITS[str(quantization.linears)]:
            log.info("Lowered to %d bits, because that loses least there: %s.", bits, listed(names))
        else:
            log.info("Raised to %d bits, because that gains most there: %s.", bits, listed(names))


def _check_lengths(config: ModelConfig, target: Target, given: ExportOptions) -> None:
    lengths = target.lengths
    planned_signature(config, target).check_rope_limit(lengths.cache_size, lengths.max_seq_length)
    if target.backend.max_axis:
        _check_axes(config, target, target.backend.max_axis)
    asked = (lengths.seq_length, given.cache_size, given.max_seq_length)
    if lengths.cache_size < resolve_lengths(*asked, None, config.rope_limit).cache_size:
        log.info(
            "The model was trained to see %d tokens, so the cache holds %d.",
            config.reach,
            lengths.cache_size,
        )
    if config.trained_length and lengths.cache_size > config.trained_length:
        log.warning(
            "the model was trained on %d tokens, so a larger cache may give nonsense when full.",
            config.trained_length,
        )


def _check_axes(config: ModelConfig, target: Target, limit: int) -> None:
    rows, slots = target.most_rows, target.lengths.cache_size
    name = "prefill_length" if target.prefill_length else "seq_length"
    if slots + rows > limit:
        raise AneLlamaError(
            f"cache_size {slots} plus {name} {rows} is over {limit}, the longest axis on the "
            "Neural Engine. Set a smaller `cache_size`: generation goes on past it."
        )
    for mixer in config.mixers():
        width, per_token = (
            max(joined_width(config.dim), mixer.widest_axis()),
            mixer.rows_per_token(),
        )
        if width > limit:
            raise AneLlamaError(
                f"the model's layers are {width} wide, and the Neural Engine's limit is {limit}. "
                "Use a smaller model."
            )
        if per_token * rows > limit:
            raise AneLlamaError(
                f"`{name}` {rows}, at this model's {per_token} rows for each token, makes an "
                f"axis over {limit}. Use {limit // per_token} or less."
            )


def _plan(checkpoint: Checkpoint, recipe: Recipe, target: Target, device: torch.device) -> Plan:
    plan = Plan.of(checkpoint, recipe, device)
    if checkpoint.quantized_as and recipe.linears:
        log.warning(
            "%s is already quantized (%s), and quantizing it again adds to its error. "
            "An F16 or BF16 copy is better.",
            checkpoint.description,
            checkpoint.quantized_as,
        )
    if recipe.max_size is None:
        return plan
    stored = runner_bytes(checkpoint.tokenizer)
    graph = graph_bytes(checkpoint.config, target) + stored
    smallest = plan.file_bytes(recipe.trades_embedding) + graph
    if smallest > recipe.max_size * 1e6:
        has_tables = recipe.linears is not None and recipe.linears.tabled
        can_have_tables = target.backend.has_tables and not has_tables
        raise AneLlamaError(
            f"`max_size` {recipe.max_size:g} is too small: with every linear in "
            f"{3 if has_tables else 4} bits, the smallest possible is "
            f"{math.ceil(smallest / 1e4) / 100:g} MB."
            + (" `coreml_quantize=lut3` goes lower." if can_have_tables else "")
        )
    usual_lengths = replace(target.lengths, seq_length=_USUAL_SEQ_LENGTH)
    usual = replace(target, lengths=usual_lengths, splitting=Splitting())
    reserved = max(graph, graph_bytes(checkpoint.config, usual) + stored)
    return replace(plan, recipe=replace(recipe, graph_bytes=reserved))
