"""Llama, TinyLlama and SmolLM2. The other families state how they differ from it."""

from collections.abc import Mapping
from typing import Any

from ane_llama.checkpoints.families import Family, GgufForm, Measure, Role
from ane_llama.checkpoints.settings import FULL, Keys, Settings
from ane_llama.model.mixers import Attention, Mixer, Mlp
from ane_llama.model.spec import LayerSpec, SublayerSpec

_Q_ROWS, _KV_ROWS = "n_heads*head_dim", "n_kv_heads*head_dim"


def _matrix(modules: str, rows: str, columns: str, follows_rope: bool = False) -> Role:
    """`modules` has Hugging Face's, Meta's and torchtune's."""
    return Role(tuple(f"{name}.weight" for name in modules.split()), (rows, columns), follows_rope)


def _norm(modules: str, size: str, follows_rope: bool = False) -> Role:
    hf, meta, torchtune = modules.split()
    return Role((f"{hf}.weight", f"{meta}.weight", f"{torchtune}.scale"), (size,), follows_rope)


def hf_role(spelling: str, *axes: str, follows_rope: bool = False) -> Role:
    """A tensor that only Hugging Face's files have."""
    return Role((spelling,) * 3, axes, follows_rope)


def _bias(matrix: Role) -> Role:
    spellings = tuple(name.replace(".weight", ".bias") for name in matrix.spellings)
    return Role(spellings, matrix.axes[:1], matrix.follows_rope)


_LINEARS = {
    "q": _matrix("self_attn.q_proj attention.wq attn.q_proj", _Q_ROWS, "dim", follows_rope=True),
    "k": _matrix("self_attn.k_proj attention.wk attn.k_proj", _KV_ROWS, "dim", follows_rope=True),
    "v": _matrix("self_attn.v_proj attention.wv attn.v_proj", _KV_ROWS, "dim"),
    "o": _matrix("self_attn.o_proj attention.wo attn.output_proj", "dim", _Q_ROWS),
    "gate": _matrix("mlp.gate_proj feed_forward.w1 mlp.w1", "hidden_dim", "dim"),
    "up": _matrix("mlp.up_proj feed_forward.w3 mlp.w3", "hidden_dim", "dim"),
    "down": _matrix("mlp.down_proj feed_forward.w2 mlp.w2", "dim", "hidden_dim"),
}
_ROLES = {
    "embedding": _matrix("embed_tokens tok_embeddings tok_embeddings", "vocab_size", "dim"),
    "norm": _norm("norm norm norm", "dim"),
    "head": _matrix("lm_head output output", "vocab_size", "dim"),
    "attention_norm": _norm("input_layernorm attention_norm sa_norm", "dim"),
    "ffn_norm": _norm("post_attention_layernorm ffn_norm mlp_norm", "dim"),
    **_LINEARS,
    # Optional.
    **{f"{name}.bias": _bias(matrix) for name, matrix in _LINEARS.items()},
    "q_norm": _norm(
        "self_attn.q_norm attention.q_norm_fn attn.q_norm", "head_dim", follows_rope=True
    ),
    "k_norm": _norm(
        "self_attn.k_norm attention.k_norm_fn attn.k_norm", "head_dim", follows_rope=True
    ),
}
_MEASURES = {
    "dim": Measure("norm"),
    "vocab_size": Measure("embedding"),
    "hidden_dim": Measure("layers.0.gate"),
    "head_dim": Measure("layers.0.q", per="n_heads"),
    "n_kv_heads": Measure("layers.0.k", per="head_dim"),
}


def attention(sizes: Mapping[str, int], settings: Settings, index: int, **traits: Any) -> Attention:
    return Attention(
        sizes["n_heads"],
        sizes["n_kv_heads"],
        sizes["head_dim"],
        settings.group(index),
        settings.has_rope(index),
        **{"qk_norm": settings.extras.get("q_norm", False)} | traits,
    )


def layer_of(mixer: Mixer, mlp: Mlp, **norms: bool) -> LayerSpec:
    """Whatever mixes the tokens stands in attention's place, and has its norms."""
    return LayerSpec((SublayerSpec("attention", mixer, **norms), SublayerSpec("ffn", mlp, **norms)))


def _layer(sizes: Mapping[str, int], settings: Settings, index: int) -> LayerSpec:
    return layer_of(attention(sizes, settings, index), Mlp(sizes["hidden_dim"]))


def full_every(keys: Keys, interval: int, otherwise: str) -> Any:
    """The stated "layer_types", or else full attention at the end of each run of so many layers."""
    numbers = range(1, keys.size("num_hidden_layers") + 1)
    usual = [otherwise if number % interval else FULL for number in numbers]
    return keys.values.get("layer_types") or usual


def biases(names: str = "") -> dict[str, bool]:
    """These linears have a bias, and the others none."""
    return {f"{name}.bias": name in names.split() for name in _LINEARS}


def attention_biases(keys: Keys) -> str:
    return "q k v o" if keys.flag("attention_bias") else ""


def _optional(keys: Keys) -> dict[str, bool]:
    in_mlp = "gate up down" if keys.flag("mlp_bias") else ""
    return biases(f"{attention_biases(keys)} {in_mlp}")


FAMILY = Family(
    layer=_layer,
    roles=_ROLES,
    measures=_MEASURES,
    keys=("attention_bias", "mlp_bias"),
    optional=_optional,
    sliding_window=lambda keys: keys.optional_size("sliding_window"),
    gguf=GgufForm(interleaved=True),
)
