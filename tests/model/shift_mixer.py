"""A model family from outside the package, with a mixer and a kind of state of its own.

Its mixer gates each token by a projection of the token before it. docs/architecture.md walks
through this file.
"""

from dataclasses import dataclass, replace

import torch

from ane_llama.checkpoints.families import Role, llama
from ane_llama.model.interface import CacheGroup, State
from ane_llama.model.matrix import DTYPES
from ane_llama.model.mixers.base import LinearPath, Mixer, StaticMixer
from ane_llama.model.spec import LayerSpec, SublayerSpec
from ane_llama.runtime.state import GroupState

GROUP = "previous"


@dataclass(frozen=True)
class Shift(Mixer):
    width: int

    kind = "shift"
    writer = "out"
    linear_path = LinearPath("carried", bounded=("carried", "out.in"))

    def readers(self):
        return {"carried": self.width, "now": self.width}

    def mixed_width(self):
        return self.width

    def mix(self, context, carried, now):
        return torch.nn.functional.pad(carried, (0, 0, 1, -1)) * now

    def memory_shape(self, length):
        return (1, self.width)

    def mix_next(self, context, memory, position, carried, now):
        mixed = memory * now
        memory.copy_(carried)
        return mixed

    def cache_groups(self, config, slots):
        return {GROUP: CacheGroup(slots=1, sinks=False)}

    def first_input(self, config, tensor):
        return torch.eye(*tensor.shape) if tensor.role == "taps" else torch.zeros(tensor.shape)

    def static(self, matrices, vectors, builder, layer):
        return StaticShift(self, matrices, builder, layer)


class StaticShift(StaticMixer):
    def __init__(self, spec, matrices, builder, layer):
        super().__init__()
        self.carried, self.now, self.out = (
            builder.split_linear(matrices[name]) for name in ("carried", "now", "out")
        )
        rows = builder.rows
        taps = builder.tensor("taps", (rows, 1 + rows), "taps", GROUP)
        last = builder.tensor(f"last_{layer}", (1, 1, spec.width), "state", GROUP)
        new = builder.tensor(f"carried_{layer}", (1, rows, spec.width), "state_rows", GROUP)
        self.inputs, self.outputs = (taps, last), (new,)
        self.states = (State("last_row", GROUP, (last.name,), (new.name,)),)

    def forward(self, x, given):
        taps, last = (given[tensor.name] for tensor in self.inputs)
        carried = self.carried(x)
        before = taps @ torch.cat([last, carried], 1)
        return self.out(before * self.now(x)), carried


class LastRow(GroupState):
    """`taps` picks each row's parent: column 0 is the last committed token."""

    roles = frozenset({"taps", "state"})

    def reset(self):
        specs = [self.spec.inputs[state.inputs[0]] for state in self.spec.states]
        self.rows = {s.name: torch.zeros(s.shape, dtype=DTYPES[s.dtype]) for s in specs}

    def inputs(self, step):
        spec = self.spec.inputs["taps"]
        taps = torch.nn.functional.one_hot(torch.tensor(step.parents) + 1, 1 + step.rows)
        return {"taps": taps.to(DTYPES[spec.dtype]), **self.rows}

    def commit(self, outputs, path):
        self.rows = {
            state.inputs[0]: outputs[state.outputs[0]][:, [path[-1]]] for state in self.spec.states
        }

    def snapshot(self):
        return {name: row.numpy() for name, row in self.rows.items()}

    def restore(self, snapshot):
        self.rows = {name: torch.tensor(row) for name, row in snapshot.items()}


def _layer(sizes, settings, index):
    """A Llama's, with the new sublayer between its two."""
    attention, mlp = llama.FAMILY.layer(sizes, settings, index).sublayers
    return LayerSpec((attention, SublayerSpec("shift", Shift(sizes["dim"])), mlp))


def _role(module, *axes):
    return Role((f"{module}.weight",) * 3, axes)


FAMILY = replace(
    llama.FAMILY,
    layer=_layer,
    roles={
        **llama.FAMILY.roles,
        "shift_norm": _role("shift.norm", "dim"),
        "carried": _role("shift.carried", "dim", "dim"),
        "now": _role("shift.now", "dim", "dim"),
        "out": _role("shift.out", "dim", "dim"),
    },
)
