"""Flags that several commands share, and the model that they name."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ane_llama.errors import AneLlamaError
from ane_llama.options import CHOICES

if TYPE_CHECKING:
    from ane_llama.runtime.model import Model


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def add_model(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("-m", "--model", type=path, required=required, help="a .pte")


def add_checkpoint(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument(
        "-c",
        "--checkpoint",
        required=required,
        help="a file, a folder, a Hugging Face id or a weights folder",
    )
    parser.add_argument(
        "-p", "--params", help="params.json or config.json (default: the one beside the weights)"
    )
    parser.add_argument(
        "-t",
        "--tokenizer",
        help="a tokenizer file, folder or Hugging Face id (default: the model's)",
    )
    parser.add_argument(
        "--rope_scale_factor", type=float, help="for params that say use_scaled_rope and omit it"
    )
    parser.add_argument(
        "--adapter",
        metavar="DIR",
        help="a LoRA adapter from peft or mlx-lm (folder or Hugging Face id), to merge into -c",
    )


def add_source(parser: argparse.ArgumentParser) -> None:
    """For commands that run a .pte or a checkpoint."""
    add_model(parser)
    add_checkpoint(parser)
    parser.add_argument(
        "--engine",
        choices=("executorch", "emulator", "eager"),
        help="default: executorch where it can run the .pte, else the emulator; eager runs -c",
    )


def add_device(parser: argparse.ArgumentParser, work: str) -> None:
    parser.add_argument(
        "--device",
        choices=CHOICES["device"],
        help=f"for {work} (default: auto, a GPU if there is one)",
    )


def add_chip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--chip",
        metavar="NAME",
        help='estimate speed and memory on this chip, such as M4 or "A17 Pro"',
    )


def refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise AneLlamaError(f"--{name} has no effect {reason}. Leave it out.")


def open_model(
    args: argparse.Namespace,
    eager: bool,
    dtype: str | None = None,
    n_sinks: int | None = None,
    eviction: str | None = None,
) -> "Model":
    """The checkpoint on the eager engine, or else the .pte. No weights are loaded yet."""
    from ane_llama.analysis.eager import from_checkpoint
    from ane_llama.checkpoints import check_params
    from ane_llama.model.devices import choose_device
    from ane_llama.quantization.store import open_source
    from ane_llama.runtime.model import from_file

    if eager:
        named = {
            "tokenizer": args.tokenizer,
            "rope_scale_factor": args.rope_scale_factor,
            "adapter": args.adapter,
        }
        device = choose_device(getattr(args, "device", "cpu"))
        return from_checkpoint(
            open_source(args.checkpoint, args.params, **named), dtype or "fp32", device=device
        )
    model = from_file(args.model, args.tokenizer, args.engine, n_sinks, eviction)
    if args.params:
        check_params(args.params, model.signature.config)
    return model
