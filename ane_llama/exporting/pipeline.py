"""The export from end to end."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ane_llama.checkpoints import open_checkpoint
from ane_llama.exporting.lowering import graph_bytes, lower
from ane_llama.exporting.options import ExportOptions
from ane_llama.files import check_outputs
from ane_llama.pte.limits import check_axes, check_window, checked
from ane_llama.pte.signature import Signature
from ane_llama.quantization.quality import FP16_ADVICE, POOR_KL, advice
from ane_llama.quantization.quantize import quantize

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    seconds: float
    signature: Signature


def export(checkpoint: str | Path, output_name: str | Path = "model.pte", **options: Any) -> Exported:
    """Write a .pte from a file, a folder or a Hugging Face id. The options are named as the flags are."""
    start, path, given = time.monotonic(), Path(checked("output_name", output_name)), ExportOptions(**options)
    recipe, shapes = given.settled()
    path = path if path.suffix.lower() == ".pte" or path.is_dir() else path.with_name(path.name + ".pte")
    check_outputs([path])
    opened = open_checkpoint(
        checked("checkpoint", checkpoint),
        given.params,
        tokenizer=given.tokenizer,
        rope_scale_factor=given.rope_scale_factor,
    )
    inputs = (*opened.files, *(opened.tokenizer.files if opened.tokenizer else ()), recipe.calibration)
    check_outputs([path], filter(None, inputs))
    check_window(opened.config, shapes.cache_size)
    if shapes.backend == "coreml":
        check_axes(opened.config, shapes.seq_length, shapes.cache_size)
    if shapes.cache_size > (trained := opened.config.trained_length or shapes.cache_size):
        log.info("The model was trained on %d tokens, so a larger cache may give nonsense once it fills.", trained)
    if recipe.max_size:
        recipe = replace(recipe, graph_bytes=graph_bytes(opened.config, shapes, recipe.dtype))
    signature = lower(quantize(opened, recipe), shapes, path)
    if signature.quality and signature.quality.kl > POOR_KL:
        log.warning("this export is far from the float model. %s", advice(signature.quantization))
    if signature.fp16_loss:
        log.warning("against the same weights in fp32, this file has %s. %s", signature.fp16_loss, FP16_ADVICE)
    return Exported(path, path.stat().st_size, time.monotonic() - start, signature)
