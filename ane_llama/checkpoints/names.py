"""Translate each format's tensor names to the canonical ones."""

import re
from collections.abc import Iterable

from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.errors import AneLlamaError

HF, META, TORCHTUNE = range(3)
LINEARS = ("q", "k", "v", "o", "gate", "up", "down")

_MODEL = {
    "embedding": ("embed_tokens.weight", "tok_embeddings.weight", "tok_embeddings.weight"),
    "norm": ("norm.weight", "norm.weight", "norm.scale"),
    "head": ("lm_head.weight", "output.weight", "output.weight"),
}
_LAYER = {
    "attention_norm": ("input_layernorm.weight", "attention_norm.weight", "sa_norm.scale"),
    "ffn_norm": ("post_attention_layernorm.weight", "ffn_norm.weight", "mlp_norm.scale"),
    "q_norm": ("self_attn.q_norm.weight", "attention.q_norm_fn.weight", "attn.q_norm.scale"),
    "k_norm": ("self_attn.k_norm.weight", "attention.k_norm_fn.weight", "attn.k_norm.scale"),
    "q": ("self_attn.q_proj.weight", "attention.wq.weight", "attn.q_proj.weight"),
    "k": ("self_attn.k_proj.weight", "attention.wk.weight", "attn.k_proj.weight"),
    "v": ("self_attn.v_proj.weight", "attention.wv.weight", "attn.v_proj.weight"),
    "o": ("self_attn.o_proj.weight", "attention.wo.weight", "attn.output_proj.weight"),
    "gate": ("mlp.gate_proj.weight", "feed_forward.w1.weight", "mlp.w1.weight"),
    "up": ("mlp.up_proj.weight", "feed_forward.w3.weight", "mlp.w3.weight"),
    "down": ("mlp.down_proj.weight", "feed_forward.w2.weight", "mlp.w2.weight"),
}
_SPELLINGS: dict[str, tuple[str, ...]] = {
    **_MODEL,
    **_LAYER,
    **{f"{key}.bias": tuple(name.replace(".weight", ".bias") for name in _LAYER[key]) for key in LINEARS},
}
_WRAPPER = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.|^(?:_orig_mod\.|module\.|model\.)+")
_LAYER_PREFIX = re.compile(r"layers\.\d+\.")
# Buffers that older code saved, and that follow from the config.
_STALE = re.compile(r"(rope\.freqs|\.inv_freq|freqs_(cos|sin|cis)|attention\.mask)$")
_FLOATS = {"F16", "BF16", "F32", "F64", "torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"}


def role(name: str) -> str:
    """The name without its layer: `q.bias` for `layers.3.q.bias`."""
    return _LAYER_PREFIX.sub("", name)


def spell(name: str, style: int) -> str:
    """A canonical name as a file of this style has it."""
    prefix = "model." if style == HF and name != "head" else ""
    return prefix + name.removesuffix(role(name)) + _SPELLINGS[role(name)][style]


def naming_style(tensors: Iterable[StoredTensor]) -> int:
    found = {role(_WRAPPER.sub("", tensor.name)) for tensor in tensors}
    return max((HF, META, TORCHTUNE), key=lambda style: sum(n[style] in found for n in _SPELLINGS.values()))


def by_canonical_name(tensors: Iterable[StoredTensor], style: int) -> dict[str, StoredTensor]:
    roles = {names[style]: key for key, names in _SPELLINGS.items()}
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        bare = _WRAPPER.sub("", tensor.name)
        if _STALE.search(bare):
            continue
        where = f"Tensor {tensor.name} in {tensor.file}"
        if tensor.dtype not in _FLOATS:
            raise AneLlamaError(f"{where} is already quantized ({tensor.dtype}). Use the float checkpoint.")
        if role(bare) not in roles:
            raise AneLlamaError(
                f"{where} is unknown, and ignoring it could change the results. Use a float checkpoint "
                "of a Llama, Mistral, Qwen2 or Qwen3 model, with any adapter merged."
            )
        if not tensor.shape or 0 in tensor.shape:
            raise AneLlamaError(f"{where} has the impossible shape {list(tensor.shape)}. Save it again.")
        name = bare.removesuffix(role(bare)) + roles[role(bare)]
        if name in named:
            raise AneLlamaError(f"{where} repeats {named[name].name} in {named[name].file}. Remove one.")
        named[name] = tensor
    return named
