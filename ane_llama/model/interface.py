"""What a network takes and gives, by role. It is all that a runner knows of the network.

docs/runner-contract.md specifies the roles and the kinds of state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ane_llama.config import Rope
from ane_llama.records import record

BODY, HEAD = "body", "head"
PREFILL = "prefill"  # the body again, with more rows

# Finite because the Neural Engine's softmax mishandles -inf, and small enough that adding a score
# cannot overflow.
MASKED = -30000.0


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str  # int32, fp16 or fp32
    role: str
    group: str | None = None  # the cache group whose state makes this input, or keeps this output
    per_row: tuple[int, ...] = ()  # in a file with several shapes, what a row adds to each axis

    def grown(self, rows: int) -> "TensorSpec":
        """With that many more rows, or fewer."""
        if not rows:
            return self
        axes = zip(self.shape, self.per_row, strict=True)
        return replace(self, shape=tuple(size + rows * growth for size, growth in axes))

    def growing_to(self, wider: "TensorSpec", rows: int) -> "TensorSpec":
        """With the `per_row` that leads to `wider`, which has that many more rows."""
        axes = zip(self.shape, wider.shape, strict=True)
        return replace(self, per_row=tuple((wide - size) // rows for size, wide in axes))


@dataclass(frozen=True)
class Method:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def grown(self, rows: int) -> "Method":
        return Method(
            tuple(tensor.grown(rows) for tensor in self.inputs),
            tuple(tensor.grown(rows) for tensor in self.outputs),
        )

    def growing_to(self, wider: "Method", rows: int) -> "Method":
        def paired(own: tuple[TensorSpec, ...], wide: tuple[TensorSpec, ...]) -> tuple:
            return tuple(a.growing_to(b, rows) for a, b in zip(own, wide, strict=True))

        return Method(paired(self.inputs, wider.inputs), paired(self.outputs, wider.outputs))

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Method":
        return Method(
            tuple(record(TensorSpec, tensor) for tensor in stored["inputs"]),
            tuple(record(TensorSpec, tensor) for tensor in stored["outputs"]),
        )


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose states have one shape, and share their positions and their mask."""

    slots: int
    rope: Rope | None = None
    window: int | None = None  # a token was trained to see at most this many, itself included
    trained_length: int | None = None
    sinks: bool = True  # whether the first tokens may be kept for good

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "CacheGroup":
        rope = record(Rope, stored["rope"]) if stored.get("rope") else None
        return record(CacheGroup, stored, rope=rope)


@dataclass(frozen=True)
class State:
    """What the host keeps for a sublayer: the inputs that hold it, and the outputs that add."""

    kind: str
    group: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rotated: bool = False  # whether its keys carry RoPE
    key_offset: tuple[float, ...] = ()  # what the graph takes off every key after RoPE


@dataclass(frozen=True)
class Interface:
    methods: Mapping[str, Method] = field(default_factory=dict)
    groups: Mapping[str, CacheGroup] = field(default_factory=dict)
    states: tuple[State, ...] = ()

    @property
    def step_method(self) -> str:
        """The method that takes the tokens. In formats 1 to 3 it gives the logits too."""
        for name, method in self.methods.items():
            if any(tensor.role == "tokens" for tensor in method.inputs):
                return name
        raise ValueError("no method takes tokens")

    @property
    def step(self) -> Method:
        return self.methods[self.step_method]

    @property
    def logit_parts(self) -> tuple[int, ...]:
        """The widths of the outputs that together hold the logits."""
        outputs = (tensor for method in self.methods.values() for tensor in method.outputs)
        return tuple(tensor.shape[-1] for tensor in outputs if tensor.role == "logits")

    def widened(self) -> "Interface":
        def wide(tensors: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
            return tuple(replace(t, dtype="fp32") if t.dtype == "fp16" else t for t in tensors)

        methods = {
            name: Method(wide(method.inputs), wide(method.outputs))
            for name, method in self.methods.items()
        }
        return replace(self, methods=methods)

    def with_head_apart(self, dim: int) -> "Interface":
        """A network of one method, divided at the residual stream after its last layer."""
        logits = tuple(tensor for tensor in self.step.outputs if tensor.role == "logits")
        state_rows = tuple(tensor for tensor in self.step.outputs if tensor.role != "logits")
        hidden = TensorSpec("hidden", (*logits[0].shape[:-1], dim), logits[0].dtype, "hidden")
        body = Method(self.step.inputs, (hidden, *state_rows))
        return replace(self, methods={BODY: body, HEAD: Method((hidden,), logits)})

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Interface":
        return Interface(
            {name: Method.from_json(method) for name, method in stored["methods"].items()},
            {name: CacheGroup.from_json(group) for name, group in stored["groups"].items()},
            tuple(record(State, state) for state in stored["states"]),
        )
