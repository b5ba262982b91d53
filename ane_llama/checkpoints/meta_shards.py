"""Meta's consolidated.NN.pth files, each of which holds a slice of every matrix."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.tensors import Tensors, role
from ane_llama.errors import AneLlamaError

_WHOLE_IN_EACH = ("norm", ".o.bias", ".down.bias")


def join_shards(files: list[Path], shards: list[Tensors], settings: Settings) -> Tensors:
    _check_alike(files, shards)
    first, by_columns = shards[0], {"o", "down"}
    # Llama 2 splits the embedding by columns, Llama 3 by rows.
    if {"embedding", "norm"} <= first.keys() and first["embedding"].shape[1:] != first[
        "norm"
    ].shape:
        by_columns.add("embedding")
    joined = dict(first)
    for name, tensor in first.items():
        if name.endswith(_WHOLE_IN_EACH):
            continue
        axis = 1 if role(name) in by_columns else 0
        sizes = enumerate(tensor.shape)
        shape = tuple(size * len(shards) if index == axis else size for index, size in sizes)
        parts = [shard[name] for shard in shards]
        joined[name] = replace(tensor, shape=shape, load=partial(_concatenate, parts, axis))
    _check_count(files, joined, settings)
    return joined


def _check_alike(files: list[Path], shards: list[Tensors]) -> None:
    first = shards[0]
    for file, shard in zip(files, shards, strict=True):
        for name in first.keys() | shard.keys():
            if name not in first or name not in shard or first[name].shape != shard[name].shape:
                raise AneLlamaError(
                    f"{files[0]} and {file.name} disagree on tensor {(first | shard)[name].name}, "
                    "so they are not shards of one model. Download them again."
                )


def _check_count(files: list[Path], tensors: Tensors, settings: Settings) -> None:
    """The names do not say how many shards there are, but too few leave Q short of rows."""
    if "layers.0.q" not in tensors:
        return
    shape, sizes = tensors["layers.0.q"].shape, settings.sizes
    expected_rows = sizes["n_heads"] * sizes["head_dim"] if "head_dim" in sizes else shape[-1]
    count, remainder = divmod(expected_rows * len(files), shape[0])
    if count > len(files) and not remainder:
        raise AneLlamaError(
            f"Shard consolidated.{len(files):02}.pth is missing from {files[0].parent}: "
            f"the sizes in {settings.source} call for {count} shards. Download the rest."
        )


def _concatenate(parts: list[StoredTensor], axis: int) -> torch.Tensor:
    return torch.cat([part.load() for part in parts], axis)
