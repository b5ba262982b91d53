"""The config of .pte formats 1 to 3 and of weights folders 1 and 2, whose layers were all alike."""

from collections.abc import Mapping
from typing import Any

from ane_llama.config import GLOBAL


def with_layer_specs(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    if "layers" in stored:
        return stored
    window = stored.get("sliding_window")
    return {
        **stored,
        "layers": [_layer(stored, index) for index in range(stored["n_layers"])],
        "ropes": {GLOBAL: stored["rope"]},
        "windows": {GLOBAL: window} if window else {},
    }


def _layer(stored: Mapping[str, Any], index: int) -> dict[str, Any]:
    attention = {
        "kind": "attention",
        "n_heads": stored["n_heads"],
        "n_kv_heads": stored["n_kv_heads"],
        "head_dim": stored["head_dim"],
        "rotated": index not in stored.get("layers_without_rope", ()),
        "qk_norm": None,
    }
    mlp = {"kind": "mlp", "hidden_dim": stored["hidden_dim"]}
    return {"sublayers": [{"name": "attention", "mixer": attention}, {"name": "ffn", "mixer": mlp}]}
