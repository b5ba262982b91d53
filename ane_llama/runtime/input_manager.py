"""The host's side of a step: padding, positions, masks, the ring cache and eviction.

This is the reference for other runners; docs/runner-contract.md states the same rules in words.
"""

import operator
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ane_llama.config import Rope
from ane_llama.errors import AneLlamaError
from ane_llama.model.rope import apply_rope, rope_tables
from ane_llama.model.weights import DTYPES
from ane_llama.options import optional
from ane_llama.pte.signature import MASKED, Signature

EMPTY = -1


def default_sinks(cache_size: int) -> int:
    return min(4, cache_size // 4)


def check_sinks(n_sinks: int, cache_size: int) -> None:
    if not 0 <= n_sinks < cache_size:
        raise AneLlamaError(
            f"n_sinks {n_sinks} does not fit cache_size {cache_size}: use 0 to {cache_size - 1}."
        )


def _integers(name: str, values: Iterable[int]) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError as error:
        raise AneLlamaError(f"{name} must be a flat list of whole numbers ({error}).") from error


class InputManager:
    """Prepares the inputs of one step, and commits the rows that the caller keeps. Never calls a model.

    The first `n_sinks` tokens stay for good. The other slots are a ring: a token sees the sinks, the
    `cache_size - n_sinks` tokens before it, and itself, however the text was divided into steps.
    A `cache_size` below the signature's leaves the remaining slots masked.
    """

    def __init__(
        self, signature: Signature, *, n_sinks: int | None = None, cache_size: int | None = None
    ):
        if not isinstance(signature, Signature):
            raise AneLlamaError(
                f"`signature` must be a loaded model's, not a {type(signature).__name__}."
            )
        self._signature = signature
        self.cache_size = optional("cache_size", cache_size) or signature.cache_size
        if not 1 <= self.cache_size <= signature.cache_size:
            raise AneLlamaError(
                f"cache_size {self.cache_size} is outside 1 to {signature.cache_size}, the size that the "
                "model was exported with. Export it again for a larger cache."
            )
        trained = signature.config.trained_length
        self._sink_stride = (
            256 if trained is None else min(max(trained - self.cache_size, 32), 1024)
        )
        self._dtype = DTYPES[signature.dtype]
        # One block, so that a commit is one write. The step's inputs are views of it, never copies.
        shape = (2 * signature.config.n_layers, *signature.cache_shape(signature.cache_size))
        self._cache = torch.zeros(shape, dtype=self._dtype)
        self._cache_inputs, self._cache_array = (
            list(self._cache),
            self._cache.numpy(),
        )  # NumPy indexes quicker
        self.reset(n_sinks=default_sinks(self.cache_size) if n_sinks is None else n_sinks)

    def reset(self, *, n_sinks: int | None = None) -> None:
        """Forget every token, and optionally pin another number of them from now on."""
        if (n_sinks := optional("n_sinks", n_sinks)) is not None:
            check_sinks(n_sinks, self.cache_size)
            self.n_sinks = n_sinks
        self.position = 0
        self.slot_positions = np.full(self._signature.cache_size, EMPTY, np.int64)
        self._cache.zero_()  # a mask does not hide an inf or a NaN
        self._sink_keys: Tensor | None = None
        self._parents: Sequence[int] = ()

    @property
    def sink_shift(self) -> int:
        """How far the sink keys are turned forward, to stay a bounded distance behind the window."""
        evicted = max(self.position - self.cache_size, 0)
        return evicted // self._sink_stride * self._sink_stride if self.n_sinks else 0

    @property
    def room(self) -> int:
        """How many positions the next step may span. No step straddles a move of the sinks."""
        if not self.n_sinks:
            return self._signature.seq_length
        next_move = self.cache_size + self.sink_shift + self._sink_stride
        return min(self._signature.seq_length, next_move - self.position)

    def prepare(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> list[Tensor]:
        """The model's inputs for a run of tokens, or for a tree in which row i follows row `parents[i]`.

        Row 0 is the root, with parent -1, and every other row comes after its parent.
        """
        tokens = _integers("tokens", tokens)
        signature, count = self._signature, len(tokens)
        rows, slots = signature.seq_length, signature.cache_size
        parents = range(-1, count - 1) if parents is None else _integers("parents", parents)
        if not 1 <= count <= rows:
            raise AneLlamaError(f"a step takes 1 to {rows} tokens, not {count}.")
        if not 0 <= min(tokens) <= max(tokens) < signature.vocab_size:
            raise AneLlamaError(f"token ids must lie in 0 to {signature.vocab_size - 1}.")
        if (
            len(parents) != count
            or parents[0] != -1
            or any(not 0 <= parents[i] < i for i in range(1, count))
        ):
            raise AneLlamaError(
                "parents must be -1 for row 0, and an earlier row for each other token."
            )

        # Padding rows repeat row 0, so they compute nothing that could overflow on its own.
        lineages, depths = [1] * rows, [0] * rows  # a bit for a row and for each of its ancestors
        for row in range(1, count):
            lineages[row], depths[row] = lineages[parents[row]] | 1 << row, depths[parents[row]] + 1
        if (span := max(depths) + 1) > self.room:
            raise AneLlamaError(f"this step may span {self.room} positions (`room`), not {span}.")
        bits = np.frombuffer(
            b"".join(lineage.to_bytes(-(-rows // 8), "little") for lineage in lineages), np.uint8
        )
        ancestors = np.unpackbits(
            bits.reshape(rows, -1), axis=1, count=rows, bitorder="little"
        ).view(bool)

        # A tree has few levels, and rows of one level share their window and their RoPE.
        levels, positions = np.array(depths), self.position + np.arange(span)
        columns = np.concatenate([self.slot_positions, positions[levels]])
        oldest = positions[:, None] - (self.cache_size - self.n_sinks)
        visible = ((columns >= oldest) | (columns < self.n_sinks)) & (columns != EMPTY)
        masked = self._cache_array.dtype.type(MASKED)
        mask = np.where(visible, 0, masked).take(levels, 0)
        np.copyto(mask[:, slots:], masked, where=~ancestors)

        self._parents = parents
        padded = np.array([[*tokens, *[tokens[0]] * (rows - count)]], np.int32)
        cos, sin = (
            table.to(self._dtype).numpy().take(levels, 0)
            for table in rope_tables(signature.config.rope, positions)
        )
        return [*map(torch.from_numpy, (padded, cos, sin, mask)), *self._cache_inputs]

    def commit(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None = None) -> None:
        """Keep a path of the prepared step's rows, from row 0 down; by default all of a run of tokens.

        `new_kv` is the model's outputs after the logits: K and V of layer 0, of layer 1, and so on.
        """
        rows = list(range(len(self._parents))) if rows is None else _integers("rows", rows)
        parent_of = dict(enumerate(self._parents))
        if not rows or [parent_of.get(row) for row in rows] != [-1, *rows[:-1]]:
            raise AneLlamaError(
                "commit takes one path of the last prepared step's rows, starting at row 0."
            )
        shape = self._signature.cache_shape(self._signature.seq_length)
        given = new_kv if isinstance(new_kv, Iterable) else ()
        fits = [
            isinstance(kv, Tensor) and kv.shape == shape and kv.dtype == self._dtype and kv.is_cpu
            for kv in given
        ]
        if fits != [True] * len(self._cache):
            raise AneLlamaError(
                f"commit takes the model's {len(self._cache)} K and V outputs, each a tensor of shape {shape} in "
                f"{self._dtype}. It was given {len(fits)}, and {sum(fits)} of them are so."
            )
        fresh, shift, self._parents = [kv.numpy(force=True) for kv in new_kv], self.sink_shift, ()

        # When a step is longer than the ring, the later row takes the slot.
        for row in rows:
            slot = self._slot(self.position)
            np.concatenate([kv[:, :, row] for kv in fresh], out=self._cache_array[:, 0, :, slot])
            self.slot_positions[slot] = self.position
            self.position += 1
        if self.sink_shift != shift:
            self._move_sinks()

    def _slot(self, position: int) -> int:
        if position < self.n_sinks:
            return position
        return self.n_sinks + (position - self.n_sinks) % (self.cache_size - self.n_sinks)

    def _move_sinks(self) -> None:
        keys = self._cache[0::2, :, :, : self.n_sinks]
        offsets = torch.zeros(len(keys), *self._signature.cache_shape(1))
        for layer, values in zip(
            offsets, (state.key_offset for state in self._signature.interface.states), strict=False
        ):
            layer.view(-1)[: len(values)] = torch.tensor(values)
        if self._sink_keys is None:
            # Always turn the originals: turning the cached copy again would add up rounding errors.
            self._sink_keys = keys + offsets
        unscaled = Rope(self._signature.config.rope.frequencies)
        turned = apply_rope(self._sink_keys, *rope_tables(unscaled, [self.sink_shift])) - offsets
        layers = [
            i for i in range(len(keys)) if i not in self._signature.config.layers_without_rope
        ]
        keys[layers] = turned[layers].to(keys.dtype)
