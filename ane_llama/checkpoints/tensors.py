"""Give each format's tensors their canonical names, join Meta's shards, and check that all fit the settings."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch

from ane_llama.checkpoints.families import FAMILIES, llama
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.settings import Settings
from ane_llama.errors import AneLlamaError

HF, META, TORCHTUNE = range(3)
LINEARS = tuple(llama.LINEARS)

ROLES = {name: role for family in FAMILIES.values() for name, role in family.roles.items()}
# Hugging Face's modules, and the roles whose rows each holds, in order.
MODULES: dict[str, tuple[str, ...]] = {
    role.spellings[HF].removesuffix(".weight"): (name,)
    for name, role in ROLES.items()
    if ".bias" not in name
}
MODULES |= {
    module: names for family in FAMILIES.values() for module, names in family.modules.items()
}
_WRAPPER = re.compile(
    r"_orig_mod\.|_checkpoint_wrapped_module\.|^(?:_orig_mod\.|module\.|model\.)+"
)
META_SHARD = re.compile(r"consolidated\.(\d\d)\.pth", re.IGNORECASE)
_LAYER_PREFIX = re.compile(r"layers\.\d+\.")
# Buffers that older code saved, and that follow from the config.
_STALE = re.compile(r"(rope\.freqs|\.inv_freq|freqs_(cos|sin|cis)|attention\.mask)$")
_FLOATS = {
    "F16",
    "BF16",
    "F32",
    "F64",
    "torch.float16",
    "torch.bfloat16",
    "torch.float32",
    "torch.float64",
}


def role(name: str) -> str:
    """The name without its layer: `q.bias` for `layers.3.q.bias`."""
    return _LAYER_PREFIX.sub("", name)


def spell(name: str, style: int) -> str:
    """A canonical name as a file of this style has it."""
    prefix = "model." if style == HF and name != "head" else ""
    return prefix + name.removesuffix(role(name)) + ROLES[role(name)].spellings[style]


def naming_style(tensors: Iterable[StoredTensor]) -> int:
    found = {role(_WRAPPER.sub("", tensor.name)) for tensor in tensors}
    return max(
        (HF, META, TORCHTUNE),
        key=lambda style: sum(r.spellings[style] in found for r in ROLES.values()),
    )


def by_canonical_name(
    tensors: Iterable[tuple[str, StoredTensor]], style: int
) -> dict[str, StoredTensor]:
    """A tensor that holds several roles is named as `layers.0.gate+up`, until `split_fused`."""
    roles = {entry.spellings[style]: key for key, entry in ROLES.items()}
    if style == HF:
        roles |= {f"{module}.weight": "+".join(names) for module, names in MODULES.items()}
    named: dict[str, StoredTensor] = {}
    for spelling, tensor in tensors:
        bare = _WRAPPER.sub("", spelling)
        if _STALE.search(bare):
            continue
        where = f"Tensor {tensor.name} in {tensor.file}"
        if tensor.dtype not in _FLOATS:
            raise AneLlamaError(
                f"{where} is already quantized ({tensor.dtype}). Use the float checkpoint."
            )
        if role(bare) not in roles:
            raise AneLlamaError(
                f"{where} is unknown, and ignoring it could change the results. Use a float checkpoint "
                f"of a model of type {', '.join(FAMILIES)}."
            )
        if not tensor.shape or 0 in tensor.shape:
            raise AneLlamaError(
                f"{where} has the impossible shape {list(tensor.shape)}. Save it again."
            )
        name = bare.removesuffix(role(bare)) + roles[role(bare)]
        if name in named:
            raise AneLlamaError(
                f"{where} repeats {named[name].name} in {named[name].file}. Remove one."
            )
        named[name] = tensor
    return named


def row_spans(names: Sequence[str], rows: int, n_heads: int, n_kv_heads: int) -> list[slice]:
    """Where each role lies in a tensor that holds several."""
    shares = [{"q": n_heads, "k": n_kv_heads, "v": n_kv_heads}.get(name, 1) for name in names]
    edges = [rows * share // sum(shares) for share in accumulate(shares, initial=0)]
    return [slice(*edge) for edge in pairwise(edges)]


def split_fused(tensors: dict[str, StoredTensor], settings: Settings) -> dict[str, StoredTensor]:
    n_heads, split = (
        settings.sizes["n_heads"],
        {name: tensor for name, tensor in tensors.items() if "+" not in name},
    )
    for fused in tensors.keys() - split.keys():
        tensor, names = tensors[fused], role(fused).split("+")
        spans = row_spans(
            names, tensor.shape[0], n_heads, settings.sizes.get("n_kv_heads", n_heads)
        )
        for name, rows in zip(names, spans, strict=True):
            if (name := fused.removesuffix(role(fused)) + name) in split:
                raise AneLlamaError(
                    f"Tensor {tensor.name} in {tensor.file} repeats {split[name].name}. Remove one."
                )
            shape = (rows.stop - rows.start, *tensor.shape[1:])
            split[name] = replace(tensor, shape=shape, load=partial(_rows, tensor, rows))
    return split


def _rows(tensor: StoredTensor, rows: slice) -> torch.Tensor:
    return tensor.load()[rows].clone()


def check_names(
    tensors: dict[str, StoredTensor], settings: Settings, style: int, files: str
) -> int:
    """Refuse missing and surplus tensors, and return the number of layers."""
    n_layers = 1 + max(
        (int(name.split(".")[1]) for name in tensors if name != role(name)), default=0
    )
    if settings.sizes.get("n_layers", n_layers) != n_layers:
        raise AneLlamaError(
            f"{settings.source} has {settings.quotes['n_layers']}, but {files} holds {n_layers} layers. "
            "Give the params and weights of one model."
        )
    extras = {role(name): True for name in tensors if name.endswith(".bias")} | settings.extras
    per_layer = [*llama.NORMS, *LINEARS, *(name for name, used in extras.items() if used)]
    expected = [
        *llama.OUTSIDE_LAYERS,
        *(f"layers.{i}.{n}" for i in range(n_layers) for n in per_layer),
    ]
    for name in expected:
        if name not in tensors:
            advice = "Check that the file is complete and goes with"
            if name == "head":
                advice = 'If the model reuses its embedding as the head, set "tie_word_embeddings": true in'
            raise AneLlamaError(
                f"Tensor {spell(name, style)} is missing from {files}. {advice} {settings.source}."
            )
    if surplus := sorted(tensors.keys() - set(expected)):
        raise AneLlamaError(
            f"{files} holds tensor {tensors[surplus[0]].name}, which {settings.source} does not provide "
            'for. Give the model\'s own file; in a params.json, biases need "attention_qkv_bias", and Q/K '
            'norms need "use_qk_norm" and "qk_norm_before_rope".'
        )
    return n_layers


def settle_sizes(tensors: dict[str, StoredTensor], settings: Settings) -> dict[str, int]:
    sizes = dict(settings.sizes)
    origins = {size: f"{quote} in {settings.source}" for size, quote in settings.quotes.items()}
    for size, name, divisor in (
        ("dim", "norm", ""),
        ("vocab_size", "embedding", ""),
        ("hidden_dim", "layers.0.gate", ""),
        ("head_dim", "layers.0.q", "n_heads"),
        ("n_kv_heads", "layers.0.k", "head_dim"),
    ):
        if size not in sizes:
            sizes[size] = max(1, tensors[name].shape[0] // sizes.get(divisor, 1))
            origins[size] = f"{size} {sizes[size]} (from {tensors[name].name})"
    # Q goes first: the head size that it gives enters most other shapes.
    for name, tensor in ({"layers.0.q": tensors["layers.0.q"]} | tensors).items():
        axes = [axis.split("*") for axis in ROLES[role(name)].axes]
        expected = [math.prod(sizes[size] for size in axis) for axis in axes]
        if list(tensor.shape) != expected:
            wrong = [
                axis for i, axis in enumerate(axes) if tensor.shape[i : i + 1] != (expected[i],)
            ]
            causes = " and ".join(origins[size] for axis in wrong or axes for size in axis)
            raise AneLlamaError(
                f"Tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but {expected} "
                f"follows from {causes}. Give the params and weights of one model."
            )
    if sizes["head_dim"] % 2 or sizes["n_heads"] % sizes["n_kv_heads"]:
        raise AneLlamaError(
            f"{origins['n_heads']} does not fit {origins['n_kv_heads']} and {origins['head_dim']}: "
            "heads need an even size, and the same number of them for each KV head. Correct the counts."
        )
    return sizes


def join_shards(
    files: list[Path], shards: list[dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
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
    if (
        "embedding" in first
        and "norm" in first
        and first["embedding"].shape[1:] != first["norm"].shape
    ):
        by_columns.add("embedding")
    joined = dict(first)
    for name, tensor in first.items():
        if name.endswith(("norm", ".o.bias", ".down.bias")):
            continue  # whole in every shard
        axis = int(role(name) in by_columns)
        shape = tuple(
            size * len(shards) if i == axis else size for i, size in enumerate(tensor.shape)
        )
        parts = [shard[name] for shard in shards]
        joined[name] = replace(tensor, shape=shape, load=partial(_concatenate, parts, axis))
    return joined


def check_shard_count(
    files: list[Path], tensors: dict[str, StoredTensor], settings: Settings
) -> None:
    """The names do not say how many shards there are, but too few of them leave Q short of rows."""
    if "layers.0.q" not in tensors:
        return
    rows, dim = tensors["layers.0.q"].shape[0], tensors["layers.0.q"].shape[-1]
    head_dim = settings.sizes.get("head_dim")
    count, remainder = divmod(
        (settings.sizes["n_heads"] * head_dim if head_dim else dim) * len(files), rows
    )
    if count > len(files) and not remainder:
        raise AneLlamaError(
            f"Shard consolidated.{len(files):02}.pth is missing from {files[0].parent}: "
            f"the sizes in {settings.source} call for {count} shards. Download the rest."
        )


def _concatenate(parts: list[StoredTensor], axis: int) -> torch.Tensor:
    return torch.cat([part.load() for part in parts], axis)
