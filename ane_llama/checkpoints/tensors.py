"""Give each format's tensors the names that the layers' specs have for them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import torch

from ane_llama.checkpoints.families import FAMILIES, Family
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.fp8 import with_fp8_widened
from ane_llama.checkpoints.settings import Settings
from ane_llama.errors import AneLlamaError

HF, META, TORCHTUNE = STYLES = range(3)
META_SHARD = re.compile(r"consolidated\.(\d\d)\.pth", re.IGNORECASE)

Tensors = dict[str, StoredTensor]

_WRAPPER = re.compile(
    r"_orig_mod\.|_checkpoint_wrapped_module\.|^(?:_orig_mod\.|module\.|(?:language_)?model\.)+"
)
# Beside a text model: what reads images and sound, and heads that predict several tokens.
_NOT_TEXT = re.compile(
    r"(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_(vision|audio)|mtp)\."
)
_LAYER_PREFIX = re.compile(r"layers\.\d+\.")
# Buffers that older code saved, and that follow from the config.
_STALE = re.compile(r"(rope\.freqs|\.inv_freq|freqs_(cos|sin|cis)|attention\.mask)$")
_FLOATS = re.compile(r"B?F16|F32|F64|torch\.(b?float16|float32|float64)")
_FUSED = "+"


def role(name: str) -> str:
    """The name without its layer: `q.bias` for `layers.3.q.bias`."""
    return _LAYER_PREFIX.sub("", name)


def bare_name(spelling: str) -> str | None:
    """Without the modules that wrap the text model, or None for a tensor outside that."""
    bare = _WRAPPER.sub("", spelling)
    return None if _NOT_TEXT.match(bare) else bare


def layer_prefix(name: str) -> str:
    return name.removesuffix(role(name))


def hf_modules(family: Family) -> dict[str, tuple[str, ...]]:
    """Hugging Face's modules, and the roles whose rows each holds, in order.

    Converters fuse and split them freely, so other families' fused modules count too.
    """
    modules: dict[str, tuple[str, ...]] = {}
    for other in FAMILIES.values():
        for module, names in other.modules.items():
            if family.roles.keys() >= set(names):
                modules[module] = names
    for name, entry in family.roles.items():
        if entry.spellings[HF].endswith(".weight"):
            modules[entry.spellings[HF].removesuffix(".weight")] = (name,)
    return modules | dict(family.modules)


def spell(name: str, family: Family, style: int) -> str:
    """Our name as a file of this style has it."""
    wrapper = "model." if style == HF and name != "head" else ""
    return wrapper + layer_prefix(name) + family.roles[role(name)].spellings[style]


def naming_style(tensors: Iterable[StoredTensor]) -> int:
    found = {role(_WRAPPER.sub("", tensor.name)) for tensor in tensors}

    def matches(style: int) -> int:
        """Of any family's names, since LFM2 has some of Meta's in Hugging Face's files."""
        roles = (entry for family in FAMILIES.values() for entry in family.roles.values())
        return len(found & {entry.spellings[style] for entry in roles})

    return max(STYLES, key=matches)


def by_canonical_name(
    tensors: Iterable[tuple[str, StoredTensor]], family: Family, style: int
) -> Tensors:
    """A tensor that holds several roles is named as `layers.0.gate+up`, until `split_fused`."""
    roles = {entry.spellings[style]: name for name, entry in family.roles.items()}
    if style == HF:
        for module, names in hf_modules(family).items():
            roles[f"{module}.weight"] = _FUSED.join(names)
            biases = [f"{name}.bias" for name in names]
            if family.roles.keys() >= set(biases):
                roles[f"{module}.bias"] = _FUSED.join(biases)
    named: Tensors = {}
    for spelling, tensor in with_fp8_widened(tensors):
        bare = bare_name(spelling)
        if bare is None or _STALE.search(bare):
            continue
        where = f"Tensor {tensor.name} in {tensor.file}"
        if not _FLOATS.fullmatch(tensor.dtype):
            raise AneLlamaError(
                f"{where} is already quantized ({tensor.dtype}). Use the float checkpoint."
            )
        if role(bare) not in roles:
            raise AneLlamaError(
                f"{where} is unknown, and ignoring it could change the results. "
                f"Use a float checkpoint of a model of type {', '.join(FAMILIES)}."
            )
        if not tensor.shape or 0 in tensor.shape:
            raise AneLlamaError(
                f"{where} has the impossible shape {list(tensor.shape)}. Save it again."
            )
        name = layer_prefix(bare) + roles[role(bare)]
        if name in named:
            raise AneLlamaError(
                f"{where} repeats {named[name].name} in {named[name].file}. Remove one."
            )
        named[name] = tensor
    return named


def _row_spans(names: Sequence[str], rows: int, family: Family, settings: Settings) -> list[slice]:
    """Where each role lies in a tensor that holds several: by its number of heads, or evenly."""
    sizes = {"n_kv_heads": settings.sizes["n_heads"]} | settings.sizes
    shares = [sizes.get(family.roles[name].axes[0].split("*")[0], 1) for name in names]
    edges = [rows * share // sum(shares) for share in accumulate(shares, initial=0)]
    return [slice(start, end) for start, end in pairwise(edges)]


def split_fused(tensors: Tensors, family: Family, settings: Settings) -> Tensors:
    split = {name: tensor for name, tensor in tensors.items() if _FUSED not in name}
    for fused in tensors.keys() - split.keys():
        tensor, roles = tensors[fused], role(fused).split(_FUSED)
        spans = _row_spans(roles, tensor.shape[0], family, settings)
        for part, rows in zip(roles, spans, strict=True):
            name = layer_prefix(fused) + part
            if name in split:
                raise AneLlamaError(
                    f"Tensor {tensor.name} in {tensor.file} repeats {split[name].name}. Remove one."
                )
            shape = (rows.stop - rows.start, *tensor.shape[1:])
            split[name] = replace(tensor, shape=shape, load=partial(_rows, tensor, rows))
    return split


def _rows(tensor: StoredTensor, rows: slice) -> torch.Tensor:
    return tensor.load()[rows].clone()
