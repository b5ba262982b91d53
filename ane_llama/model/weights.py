"""A model's weights in the form that the networks use, float or quantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ane_llama.model.input_rotation import InputRotation
from ane_llama.model.matrix import Matrix
from ane_llama.model.mixers.base import Matrices, Mixer, Vectors
from ane_llama.model.spec import ModelConfig, SublayerSpec
from ane_llama.model.table import Table

BLOCK_ROWS = 2048  # the head and the embedding are the largest matrices, and are widened in blocks

MatrixMap = Callable[[str, Matrix], Matrix]


@dataclass(frozen=True)
class Sublayer:
    spec: SublayerSpec
    matrices: Matrices
    vectors: Vectors
    gain: Tensor | None  # of the norm before it; None once folded into the readers
    post_gain: Tensor | None = None  # of the norm after it
    stream_scale: Tensor | None = None
    writer_scale: Tensor | None = None  # that headroom put on the writer, where a norm undoes it
    rotation: InputRotation | None = None  # before all its readers

    def post_eps(self, config: ModelConfig) -> float:
        scale = 1.0 if self.writer_scale is None else self.writer_scale.item()
        return config.norm_eps * scale**2

    @property
    def mixer(self) -> Mixer:
        return self.spec.mixer

    @property
    def writer(self) -> Matrix:
        return self.matrices[self.mixer.writer]

    def map(self, f: MatrixMap) -> "Sublayer":
        return replace(self, matrices={name: f(name, m) for name, m in self.matrices.items()})

    def folded(self) -> "Sublayer":
        readers = {name: self.matrices[name].after_gain(self.gain) for name in self.mixer.readers()}
        return replace(self, matrices={**self.matrices, **readers}, gain=None)


@dataclass(frozen=True)
class Layer:
    sublayers: tuple[Sublayer, ...]

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: m for sublayer in self.sublayers for name, m in sublayer.matrices.items()}

    def map(self, f: MatrixMap) -> "Layer":
        return Layer(tuple(sublayer.map(f) for sublayer in self.sublayers))

    def folded(self) -> "Layer":
        return Layer(tuple(sublayer.folded() for sublayer in self.sublayers))

    def stored_bytes(self, float_bits: int) -> int:
        return sum(matrix.stored_bytes(float_bits) for matrix in self.matrices.values())


@dataclass(frozen=True)
class Head:
    blocks: tuple[Matrix, ...]  # runs of vocabulary rows, which may differ in bits
    gain: Tensor | None
    whitening: Matrix | None = None  # square, between the norm and the blocks
    # One float row that was taken off all the others before rounding. Softmax ignores its product,
    # but a repetition penalty does not.
    centre: Matrix | None = None

    def stored_bytes(self, float_bits: int) -> int:
        matrices = (*self.blocks, self.whitening, self.centre)
        return sum(matrix.stored_bytes(float_bits) for matrix in matrices if matrix is not None)


@dataclass(frozen=True)
class Weights:
    config: ModelConfig
    embedding: Matrix
    layers: Sequence[Layer]
    head: Head
    residual_scale: float = 1.0  # the residual stream is this multiple of the checkpoint's
    table: Table | None = None  # the per-layer embeddings

    def resident(self) -> "Weights":
        """All in memory and in floats, for the eager engine. Export never calls this."""

        def floats(matrix: Matrix) -> Matrix:
            return matrix.widened() if matrix.bits else matrix

        layers = tuple(layer.map(lambda _, matrix: floats(matrix)) for layer in self.layers)
        head = replace(
            self.head,
            blocks=tuple(map(floats, self.head.blocks)),
            whitening=self.head.whitening and floats(self.head.whitening),
        )
        return replace(self, embedding=floats(self.embedding), layers=layers, head=head)


@dataclass(frozen=True)
class LayersOnDisk(Sequence[Layer]):
    """Each is read when it is asked for, so that one at a time is in memory."""

    length: int
    read: Callable[[int], Layer]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.read(range(self.length)[index])
