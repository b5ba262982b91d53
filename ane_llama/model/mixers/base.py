"""What every mixer provides. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ane_llama.errors import AneLlamaError
from ane_llama.model.builder import Builder
from ane_llama.model.interface import CacheGroup, State, TensorSpec
from ane_llama.model.matrix import Matrix
from ane_llama.model.table import Table
from ane_llama.records import record

if TYPE_CHECKING:
    from ane_llama.model.spec import ModelConfig

Matrices = Mapping[str, Matrix]
Vectors = Mapping[str, Tensor]
Shape = tuple[int, ...]
Watch = Callable[[str, Tensor], object]  # sees activations by name
# The power of two, at most 1, that keeps these activations in fp16 when they are so much larger.
Shrink = Callable[[Sequence[str], float], float]

_KINDS: dict[str, type["Mixer"]] = {}


@dataclass(frozen=True)
class SideInputs:
    """What goes through the layers with a batch of sequences, beside its residual stream."""

    tokens: Tensor  # [batch, tokens]
    table: Table | None = None
    shared: dict[str, Tensor] = field(default_factory=dict)  # that a layer leaves for later ones


def scale_in(vectors: Vectors, name: str) -> float:
    """One that `with_headroom` may have recorded."""
    return float(vectors.get(name, 1))


def ignore(name: str, activation: Tensor) -> None:
    """The `Watch` of no one."""


@dataclass(frozen=True)
class Context:
    """What a mixer's reference may use beside its readers' outputs."""

    config: "ModelConfig"
    vectors: Vectors
    side: SideInputs
    # By cache group, which tokens each token sees. By default it sees what it did in training.
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    watch: Watch = ignore


@dataclass(frozen=True)
class LinearPath:
    """A reader in whose output the mixer is linear, so that the writer can undo a change to it."""

    reader: str
    # The activations that scaling the reader shrinks: a matrix's output, NAME.in for its input,
    # or what `mix_next` shows to the context's `watch`.
    bounded: tuple[str, ...]
    rotation_size: int | None = None  # each run of this many channels may be rotated alike


class StaticMixer(nn.Module):
    """A mixer in the Neural Engine's shapes, with the method's tensors that it reads and adds."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    states: tuple[State, ...] = ()

    def forward(self, x: Tensor, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """From the normed rows: what to add to the residual stream, then the `outputs`.

        `given` holds the `inputs` by name. What later layers can reuse may be added to it.
        """
        raise NotImplementedError


class Mixer(ABC):
    """A frozen dataclass of sizes.

    Its readers are linears on the normed residual stream. `mix` joins their outputs, and the
    writer is the linear from that back to the stream.
    """

    kind: ClassVar[str]  # its name in stored configs
    writer: ClassVar[str]
    vector_names: ClassVar[tuple[str, ...]] = ()  # of what `prepare` may give
    takes_any_rows: ClassVar[bool] = False  # no constant or op of its static module counts rows

    # What quantization may do, and may assume.
    linear_path: LinearPath | None = None
    fuses_readers: ClassVar[bool] = False  # whether the static module stacks them into one linear
    independent_readers: ClassVar[bool] = False  # whether errors in their outputs hardly interact
    float_readers: ClassVar[tuple[str, ...]] = ()  # too small and too sensitive to round
    gates_output: bool = False  # then no rotation of the writer's inputs folds into a reader

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    @abstractmethod
    def readers(self) -> dict[str, int]:
        """Each reader's number of outputs."""

    @abstractmethod
    def mixed_width(self) -> int:
        """The writer's number of inputs."""

    @abstractmethod
    def mix(self, context: Context, *read: Tensor) -> Tensor:
        """The reference, in float32 over whole sequences: [batch, tokens, width] in and out."""

    @abstractmethod
    def static(
        self, matrices: Matrices, vectors: Vectors, builder: Builder, layer: int
    ) -> StaticMixer: ...

    def reader_groups(self) -> tuple[tuple[str, ...], ...]:
        """Readers for which the same tokens matter most share a calibration."""
        return (tuple(self.readers()),)

    def input_groups(self) -> tuple[tuple[str, ...], ...]:
        return (*self.reader_groups(), (self.writer,))

    def vector_shapes(self) -> dict[str, Shape]:
        """The checkpoint's tensors beside the matrices and their biases."""
        return {}

    def prepare(self, matrices: Matrices, vectors: Vectors) -> tuple[Matrices, Vectors]:
        """From the checkpoint's tensors, with constants folded in so that the graph has no op."""
        return matrices, vectors

    def watched(self) -> tuple[str, ...]:
        """The activations, named as in `LinearPath`, whose sizes `with_headroom` asks about."""
        return ()

    def with_headroom(
        self, matrices: Matrices, vectors: Vectors, shrink: Shrink
    ) -> tuple[Matrices, Vectors]:
        """The same function, scaled inside to fit fp16 where a `linear_path` cannot do that."""
        return matrices, vectors

    def cache_groups(self, config: "ModelConfig", slots: int) -> dict[str, CacheGroup]:
        """The groups that its states belong to."""
        return {}

    def memory_shape(self, length: int) -> Shape:
        """What `mix_next` keeps for one sequence. A mixer that looks back overrides both."""
        return (0,)

    def mix_next(self, context: Context, memory: Tensor, position: int, *read: Tensor) -> Tensor:
        """`mix` for one more token of each sequence. `memory` is [batch, *memory_shape]."""
        return self.mix(context, *read)

    def first_input(self, context: Context, tensor: TensorSpec) -> Tensor:
        """One of the static module's inputs, for a step that holds the start of a text."""
        return torch.zeros(tensor.shape)

    def widest_axis(self) -> int:
        """In the static module, of those that it does not split."""
        return max(self.mixed_width(), *self.readers().values())

    def rows_per_token(self) -> int:
        """The most that the static module makes of each row of a step."""
        return 1

    def constant_values(self, rows: int) -> int:
        """How many floats the static module stores beside its matrices, erring high."""
        return 0

    def graph_ops(self, rows: int) -> int:
        """How many ops the static module has beside its linears, erring high."""
        return 30

    def describe(self) -> str:
        return self.kind

    def matrix_shapes(self, dim: int) -> dict[str, tuple[int, int]]:
        shapes = {name: (outputs, dim) for name, outputs in self.readers().items()}
        return shapes | {self.writer: (dim, self.mixed_width())}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}  # type: ignore[call-overload]

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Mixer":
        if stored["kind"] not in _KINDS:
            raise AneLlamaError(
                f"the model has layers of kind {stored['kind']}, which this release does not know. "
                "Upgrade ane-llama."
            )
        return record(_KINDS[stored["kind"]], stored)
