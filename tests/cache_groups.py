"""Signatures of any cache groups, with no model behind them."""

import random
from dataclasses import dataclass

import torch

from ane_llama.config import Rope
from ane_llama.model.interface import CacheGroup, Interface, Method, State, TensorSpec
from ane_llama.model.matrix import DTYPES
from ane_llama.pte.signature import Signature

VOCAB_SIZE = 1000
SLOW, WIDE = Rope((0.01,)), Rope((0.3, 1e-4))
OFFSET = {"rotated": True, "key_offset": (0.0, 300.0, 0.0, -40.0) * 2}


@dataclass
class Layers:
    """A group's layers, each given as the keywords of its `State`."""

    group: CacheGroup
    states: tuple[dict, ...] = ({"rotated": True},)
    heads: int = 1


def signature_of(rows, dtype="fp32", **groups):
    """The tensors are shuffled, so nothing can be bound by its place."""
    inputs = [TensorSpec("tokens", (1, rows), "int32", "tokens")]
    hidden = TensorSpec("hidden", (1, rows, 2), dtype, "hidden")
    outputs, states = [hidden], []
    for name, layers in groups.items():
        slots, width = layers.group.slots, 2 * len(layers.group.rope.frequencies)
        shapes = {"cos": (rows, width), "sin": (rows, width), "mask": (rows, slots + rows)}
        inputs += [TensorSpec(f"{name}.{r}", shape, dtype, r, name) for r, shape in shapes.items()]
        for index, traits in enumerate(layers.states):
            held = (f"{name}.k{index}", f"{name}.v{index}")
            added = tuple(f"{tensor}.new" for tensor in held)
            states.append(State("kv", name, held, added, **traits))
            shape = (1, layers.heads, slots, width)
            inputs += [TensorSpec(tensor, shape, dtype, "state", name) for tensor in held]
            shape = (1, layers.heads, rows, width)
            outputs += [TensorSpec(tensor, shape, dtype, "state_rows", name) for tensor in added]
    for tensors in (inputs, outputs):
        random.Random(0).shuffle(tensors)
    logits = TensorSpec("logits", (1, rows, VOCAB_SIZE), dtype, "logits")
    methods = {"body": Method(tuple(inputs), tuple(outputs)), "head": Method((hidden,), (logits,))}
    return Signature(
        interface=Interface(methods, {name: g.group for name, g in groups.items()}, tuple(states)),
        vocab_size=VOCAB_SIZE,
        seq_length=rows,
        cache_size=max(layers.group.slots for layers in groups.values()),
        max_seq_length=10**6,
        dtype=dtype,
        backend="eager",
    )


def named_inputs(signature, inputs):
    return {spec.name: x for spec, x in zip(signature.interface.step.inputs, inputs, strict=True)}


def state_rows(signature, rows_of):
    """`rows_of(spec)` gives each output of that role, in any shape that broadcasts to it."""
    specs = (spec for spec in signature.interface.step.outputs if spec.role == "state_rows")
    return [rows_of(spec).to(DTYPES[spec.dtype]).expand(spec.shape).contiguous() for spec in specs]


def scattered_rows(signature, tokens):
    """K and V that look random, and follow from each row's token."""

    def rows_of(spec):
        _, heads, _, width = spec.shape
        phases = torch.arange(1, heads * width + 1).view(heads, 1, width) + sum(spec.name.encode())
        return (tokens.view(-1, 1).double() * phases).sin()

    return state_rows(signature, rows_of)


def two_groups(dtype="fp32"):
    layers = (OFFSET, {"rotated": True}, {"rotated": False})
    return signature_of(
        5,
        dtype,
        local=Layers(CacheGroup(6, SLOW, window=7, sinks=False)),
        whole=Layers(CacheGroup(20, WIDE, trained_length=50), layers, heads=2),
    )


def feed(manager, signature, ids):
    while ids:
        chunk, ids = ids[: manager.room], ids[manager.room :]
        tokens = named_inputs(signature, manager.prepare(chunk))["tokens"]
        manager.commit(scattered_rows(signature, tokens))
