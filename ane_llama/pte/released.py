"""The signatures of formats 1 to 3, which left the network's tensors to be derived from a Llama."""

from typing import Any

from ane_llama.model.weights import BLOCK_ROWS

Json = dict[str, Any]
_FIRST_WITH_ROLES = 4
_GROUP = "global"


def in_current_format(stored: Json) -> Json:
    """The same file in today's keys. It keeps its version, and its one method, `forward`."""
    if stored["format_version"] >= _FIRST_WITH_ROLES:
        return stored
    config = stored["config"]
    group = {
        "slots": stored["cache_size"],
        "rope": config["rope"],
        "window": config.get("sliding_window"),
        "trained_length": config.get("trained_length"),
    }
    return stored | {
        "vocab_size": config["vocab_size"],
        "methods": {"forward": _forward(stored)},
        "groups": {_GROUP: group},
        "weight_bytes": _weight_bytes(stored),
        "states": [_state(stored, layer) for layer in range(config["n_layers"])],
    }


def _weight_bytes(stored: Json) -> Json:
    config, made = stored["config"], stored["quantization"]
    dim, hidden, vocab_size = config["dim"], config["hidden_dim"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("n_heads", "n_kv_heads"))
    float_bytes = 2 if stored["dtype"] == "fp16" else 4

    def size(name: str, rows: int, columns: int) -> int:
        if not made.get("linears"):
            return rows * columns * float_bytes
        has_8_bits = made["linears"] == "c8w" or name in made.get("eight_bit", ())
        scales = columns // (made.get("group_size") or columns)
        return rows * ((columns if has_8_bits else columns // 2) + scales * float_bytes)

    shapes = {"q": (queries, dim), "k": (keys, dim), "v": (keys, dim), "o": (dim, queries)}
    shapes |= {"gate": (hidden, dim), "up": (hidden, dim), "down": (dim, hidden)}
    layers = range(config["n_layers"])
    blocks = [min(BLOCK_ROWS, vocab_size - start) for start in range(0, vocab_size, BLOCK_ROWS)]
    return {
        "body": sum(size(f"layers.{i}.{name}", *shapes[name]) for i in layers for name in shapes),
        "head": sum(size(f"head.{number}", rows, dim) for number, rows in enumerate(blocks)),
    }


def _state(stored: Json, layer: int) -> Json:
    offsets = stored.get("key_offsets")
    return {
        "kind": "kv",
        "group": _GROUP,
        "inputs": [f"k_cache_{layer}", f"v_cache_{layer}"],
        "outputs": [f"k_new_{layer}", f"v_new_{layer}"],
        "rotated": layer not in stored["config"].get("layers_without_rope", ()),
        "key_offset": offsets[layer] if offsets else [],
    }


def _forward(stored: Json) -> Json:
    config, rows, slots = stored["config"], stored["seq_length"], stored["cache_size"]
    heads, head_dim = config["n_kv_heads"], config["head_dim"]

    def tensor(name: str, role: str, shape: list[int], group: str | None = _GROUP) -> Json:
        dtype = "int32" if role == "tokens" else stored["dtype"]
        return {"name": name, "role": role, "shape": shape, "dtype": dtype, "group": group}

    inputs = [
        tensor("tokens", "tokens", [1, rows], None),
        tensor("cos", "cos", [rows, head_dim]),
        tensor("sin", "sin", [rows, head_dim]),
        tensor("mask", "mask", [rows, slots + rows]),
    ]
    outputs = [
        tensor(f"logits_{part}", "logits", [1, rows, width], None)
        for part, width in enumerate(stored["logit_parts"])
    ]
    for layer in range(config["n_layers"]):
        state = _state(stored, layer)
        inputs += [tensor(name, "state", [1, heads, slots, head_dim]) for name in state["inputs"]]
        outputs += [
            tensor(name, "state_rows", [1, heads, rows, head_dim]) for name in state["outputs"]
        ]
    return {"inputs": inputs, "outputs": outputs}
