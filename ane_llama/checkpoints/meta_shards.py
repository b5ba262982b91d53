"""Join Meta's consolidated.NN.pth shards, each of which holds a slice of every matrix."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ane_llama.checkpoints.names import role
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.errors import AneLlamaError

META_SHARD = re.compile(r"consolidated\.(\d\d)\.pth")


def join_shards(files: list[Path], shards: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    first = shards[0]
    for file, shard in zip(files, shards, strict=True):
        for name in first.keys() | shard.keys():
            if name not in first or name not in shard or first[name].shape != shard[name].shape:
                raise AneLlamaError(
                    f"{files[0]} and {file.name} disagree on tensor {(first | shard)[name].name}, "
                    "so they are not shards of one model. Download them again."
                )
    # Llama 2 splits the embedding by columns, Llama 3 by rows.
    by_columns = {"o", "down"}
    if "embedding" in first and "norm" in first and first["embedding"].shape[1:] != first["norm"].shape:
        by_columns.add("embedding")
    joined = dict(first)
    for name, tensor in first.items():
        if name.endswith(("norm", ".o.bias", ".down.bias")):
            continue  # whole in every shard
        axis = int(role(name) in by_columns)
        shape = tuple(size * len(shards) if i == axis else size for i, size in enumerate(tensor.shape))
        parts = [shard[name] for shard in shards]
        joined[name] = replace(tensor, shape=shape, load=partial(_concatenate, parts, axis))
    return joined


def check_shard_count(files: list[Path], tensors: dict[str, StoredTensor], settings: Settings) -> None:
    """The names do not say how many shards there are, but too few of them leave Q short of rows."""
    if "layers.0.q" not in tensors:
        return
    rows, dim = tensors["layers.0.q"].shape[0], tensors["layers.0.q"].shape[-1]
    head_dim = settings.sizes.get("head_dim")
    count, remainder = divmod((settings.sizes["n_heads"] * head_dim if head_dim else dim) * len(files), rows)
    if count > len(files) and not remainder:
        raise AneLlamaError(
            f"Shard consolidated.{len(files):02}.pth is missing from {files[0].parent}: "
            f"the sizes in {settings.source} call for {count} shards. Download the rest."
        )


def _concatenate(parts: list[StoredTensor], axis: int) -> torch.Tensor:
    return torch.cat([part.load() for part in parts], axis)
