"""Settle the sizes from the settings and the tensors, and check that every tensor fits them."""

import math

from ane_llama.checkpoints.names import LINEARS, role, spell
from ane_llama.checkpoints.settings import Settings
from ane_llama.checkpoints.stored import StoredTensor
from ane_llama.errors import AneLlamaError

_Q, _KV, _DIM, _HIDDEN = ("n_heads", "head_dim"), ("n_kv_heads", "head_dim"), ("dim",), ("hidden_dim",)
# Each axis is the product of the sizes named.
_AXES: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("embedding", "head"), (("vocab_size",), _DIM)),
    **dict.fromkeys(("norm", "attention_norm", "ffn_norm"), (_DIM,)),
    **dict.fromkeys(("q_norm", "k_norm"), (("head_dim",),)),
    **dict.fromkeys(("k", "v"), (_KV, _DIM)),
    **dict.fromkeys(("gate", "up"), (_HIDDEN, _DIM)),
    "q": (_Q, _DIM),
    "o": (_DIM, _Q),
    "down": (_DIM, _HIDDEN),
}
_AXES |= {f"{linear}.bias": _AXES[linear][:1] for linear in LINEARS}


def check_names(tensors: dict[str, StoredTensor], settings: Settings, style: int, files: str) -> int:
    """Refuse missing and surplus tensors, and return the number of layers."""
    n_layers = 1 + max((int(name.split(".")[1]) for name in tensors if name != role(name)), default=0)
    if settings.sizes.get("n_layers", n_layers) != n_layers:
        raise AneLlamaError(
            f"{settings.source} has {settings.quotes['n_layers']}, but {files} holds {n_layers} layers. "
            "Give the params and weights of one model."
        )
    extras = {role(name): True for name in tensors if name.endswith(".bias")} | settings.extras
    per_layer = ["attention_norm", "ffn_norm", *LINEARS, *(name for name, used in extras.items() if used)]
    expected = ["embedding", "norm", "head", *(f"layers.{i}.{n}" for i in range(n_layers) for n in per_layer)]
    for name in expected:
        if name not in tensors:
            advice = "Check that the file is complete and goes with"
            if name == "head":
                advice = 'If the model reuses its embedding as the head, set "tie_word_embeddings": true in'
            raise AneLlamaError(f"Tensor {spell(name, style)} is missing from {files}. {advice} {settings.source}.")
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
        axes = _AXES[role(name)]
        expected = [math.prod(sizes[size] for size in axis) for axis in axes]
        if list(tensor.shape) != expected:
            wrong = [axis for i, axis in enumerate(axes) if tensor.shape[i : i + 1] != (expected[i],)]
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
