"""ane-llama export"""

import argparse
import json
import logging
import os
from dataclasses import asdict, fields

from ane_llama.cli import flags
from ane_llama.cli.streams import show
from ane_llama.exporting.backends import CORE_ML, XNNPACK
from ane_llama.exporting.options import CALIBRATION_TOKENS, ExportOptions
from ane_llama.options import CHOICES
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_checkpoint(parser, required=True)
    add = parser.add_argument
    add("-n", "--output_name", default="model.pte", help="the file to write (default: %(default)s)")
    add(
        "--seq_length",
        type=int,
        help=f"tokens per model call (default: {SEQ_LENGTH}; on xnnpack, as many of those as pay)",
    )
    add(
        "--prefill_length",
        type=int,
        help="tokens per call for a prompt, over the same weights "
        f"(default: seq_length; on xnnpack, {XNNPACK.prefill_length})",
    )
    add(
        "--max_seq_length",
        type=int,
        help=f"the default limit on prompt plus output (default: {MAX_SEQ_LENGTH})",
    )
    add(
        "--cache_size",
        type=int,
        help="tokens in the KV cache (default: max_seq_length - seq_length, "
        "but no more than the model was trained to see)",
    )
    add(
        "--coreml-quantize",
        choices=CHOICES["coreml_quantize"],
        help="per channel 4-bit, 4- or 3-bit lookup tables, blockwise 4-bit, per channel 8-bit",
    )
    add(
        "-E",
        "--embedding-quantize",
        metavar="BITS,GROUP",
        help="group 0 is per row (default: 8,0, or 4,0 where the bytes do more elsewhere)",
    )
    add(
        "--rounding",
        choices=CHOICES["rounding"],
        help="default: calibrated for 4 bits, nearest for 8",
    )
    add(
        "--calibration",
        metavar="FILE",
        help="calibrate on this text, not on the model's own samples",
    )
    add(
        "--calibration_tokens",
        type=int,
        metavar="N",
        help=f"more is slower and better (default: {CALIBRATION_TOKENS})",
    )
    add(
        "--max_size",
        type=float,
        metavar="MB",
        help="fit this size, with the most bits for the most sensitive matrices",
    )
    add("--group_size", type=int, help="weights per scale, for b4w (default: 32) and for xnnpack")
    add("--zero_points", action="store_true", help="asymmetric integers, for Core ML")
    add("--seed", type=int, help="for the samples and rotations (default: 0)")
    add(
        "--weights_dir",
        metavar="DIR",
        help="keep the quantized weights here (default: in the cache folder)",
    )
    add("--no_cache", action="store_true", help="reuse no stored weights, and keep none")
    flags.add_device(parser, "sampling and calibration")
    add(
        "--target_split_size",
        type=int,
        help="outputs per part of a split linear (default: %(default)s)",
    )
    add(
        "--max_splits",
        type=int,
        help=f"parts per linear at most (default: {CORE_ML.max_splits}; "
        f"on xnnpack, {XNNPACK.max_splits})",
    )
    add("--backend", choices=CHOICES["backend"], help="default: %(default)s")
    add("--dtype", choices=CHOICES["dtype"], help="default: fp16 for coreml, fp32 for xnnpack")
    add("--compute_units", choices=CHOICES["compute_units"], help="default: cpu_and_ne")
    add("--force", action="store_true", help="write the file even if it fails the export's checks")
    add(
        "--use_cache_list",
        action="store_true",
        help="accepted; the caches are always one tensor per layer",
    )
    parser.set_defaults(**asdict(ExportOptions()))


def main(args: argparse.Namespace) -> int:
    options = {field.name: getattr(args, field.name) for field in fields(ExportOptions)}
    ExportOptions(**options)  # refuse bad values without waiting for torch
    # Calibration takes and frees many large tensors. With small pages, Linux is busy with faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if args.use_cache_list:
        log.info("--use_cache_list changes nothing: the caches are always one tensor per layer.")
    from ane_llama.exporting.pipeline import export

    result = export(args.checkpoint, args.output_name, **options)
    quality = result.signature.quality
    if quality:
        log.info("Against the float model: %s.", quality)
    if args.json:
        figures = {
            "path": str(result.path),
            "bytes": result.bytes,
            "seconds": result.seconds,
            "quality": quality and asdict(quality),
            "weights_dir": result.weights_dir and str(result.weights_dir),
            "reused": result.reused,
        }
        show(json.dumps(figures))
    else:
        show(f"Wrote {result.path}: {result.bytes / 1e6:.1f} MB in {result.seconds:.0f} s")
    return 0
