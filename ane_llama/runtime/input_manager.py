"""The host's side of a step: padding, the tree of rows, and the states that outlive it.

This is the reference for other runners; docs/runner-contract.md states the same rules in words.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ane_llama.errors import AneLlamaError
from ane_llama.model.interface import TensorSpec
from ane_llama.model.matrix import DTYPES
from ane_llama.options import optional
from ane_llama.pte.signature import Signature
from ane_llama.runtime.state import GroupSpec, StepRows
from ane_llama.runtime.state.base import Arrays
from ane_llama.runtime.state.binding import bind_states
from ane_llama.runtime.state.kv import KvCache
from ane_llama.runtime.waypoints import Waypoint, Waypoints
from ane_llama.tokenizers.ids import shared_length


def default_sinks(cache_size: int) -> int:
    return min(4, cache_size // 4)


def check_sinks(n_sinks: int, cache_size: int) -> None:
    if not 0 <= n_sinks < cache_size:
        raise AneLlamaError(
            f"n_sinks {n_sinks} does not fit cache_size {cache_size}: use 0 to {cache_size - 1}."
        )


@dataclass(frozen=True)
class Snapshot:
    specs: tuple[GroupSpec, ...]  # what it fits
    ids: tuple[int, ...]
    n_sinks: int
    states: Mapping[str, Arrays]  # by group
    waypoints: Mapping[int, Waypoint]
    step_ends: tuple[int, ...]


class InputManager:
    """Prepares the inputs of a step, and commits the rows that the caller keeps. It calls no model.

    The first `n_sinks` tokens stay for good, and `eviction` decides which of the others do. What a
    token sees does not depend on how the text was divided into steps. A `cache_size` below the
    signature's leaves the remaining slots masked.

    Steps have `seq_length` rows and the whole cache. With `all_shapes`, each has the smallest shape
    that the file offers for it, and `method` names the method that takes it.
    """

    def __init__(
        self,
        signature: Signature,
        *,
        n_sinks: int | None = None,
        cache_size: int | None = None,
        eviction: str | None = None,
        all_shapes: bool = False,
    ):
        if not isinstance(signature, Signature):
            raise AneLlamaError(
                f"`signature` must be a loaded model's, not a {type(signature).__name__}."
            )
        signature = signature if all_shapes else signature.in_one_shape()
        self._signature = signature
        self._rows = signature.seq_length  # of the last prepared step
        self.cache_size = optional("cache_size", cache_size) or signature.cache_size
        if not 1 <= self.cache_size <= signature.cache_size:
            raise AneLlamaError(
                f"cache_size {self.cache_size} is outside 1 to {signature.cache_size}, the size "
                "that the model was exported with. Export it again for a larger cache."
            )
        eviction = optional("eviction", eviction) or "sinks"
        self._states = bind_states(signature, self.cache_size, eviction)
        self._caches = [state for state in self._states if isinstance(state, KvCache)]
        sizes = [cache.policy.size for cache in self._caches if cache.spec.group.sinks]
        self._sink_limit = min(sizes, default=self.cache_size)
        # A local window forgets only what its layers could not see anyway.
        self._lossy = [cache for cache in self._caches if not cache.is_exact] or self._caches

        for state in self._states:
            state.reset()
        self._rewinding = [state for state in self._states if state.can_rewind(0)]
        self._waypoints = Waypoints([s for s in self._states if s not in self._rewinding])

        step = signature.interface.step
        self._input_names = [tensor.name for tensor in step.inputs]
        self._token_names = [tensor.name for tensor in step.inputs if tensor.role == "tokens"]
        self._outputs = [tensor for tensor in step.outputs if tensor.role == "state_rows"]
        self._output_specs = lru_cache(partial(_grown, self._outputs))
        self.reset(n_sinks=default_sinks(self._sink_limit) if n_sinks is None else n_sinks)

    @property
    def position(self) -> int:
        """How many tokens are committed."""
        return len(self.ids)

    @property
    def room(self) -> int:
        """How many positions the next step may span."""
        return min((state.room for state in self._states), default=self._signature.most_rows)

    @property
    def method(self) -> str:
        """The method for the last prepared step."""
        return self._signature.method_for(self._rows)

    def prompt_step(self, left: int) -> int:
        """How many of a prompt's tokens the next step takes, with that many left to feed."""
        signature, count = self._signature, min(self.room, left)
        to_system_end = self._system_end(self.n_sinks) - self.position
        if to_system_end > 0:
            count = min(count, to_system_end)
        # Where padding costs as tokens do, a wide step must be over half full.
        if not signature.flexible and 2 * count <= signature.most_rows:
            return min(count, signature.seq_length)
        return count

    @property
    def slot_positions(self) -> np.ndarray:
        """The position in each slot, or -1. Where caches or heads differ, it is the first one's."""
        return self._lossy[0].store.positions[0, 0] if self._lossy else np.empty(0, np.int64)

    @property
    def sink_shift(self) -> int:
        """How far the sinks' keys are rotated forward, to stay within the trained distance."""
        return self._lossy[0].sink_shift if self._lossy else 0

    @property
    def evicted_tokens(self) -> int:
        """How many of the committed tokens are no longer held."""
        return max((cache.policy.evicted(self.position) for cache in self._lossy), default=0)

    def sure_window(self, n_sinks: int) -> int:
        """How many of the latest tokens are certain to be held, beside that many sinks."""
        check_sinks(n_sinks, self._sink_limit)
        windows = (cache.policy_for(n_sinks).sure_window for cache in self._lossy)
        return min(windows, default=self.cache_size - n_sinks)

    def reset(self, *, n_sinks: int | None = None) -> None:
        """Forget every token, and optionally pin another number of them from now on."""
        n_sinks = optional("n_sinks", n_sinks)
        if n_sinks is None:
            n_sinks = self.n_sinks
        check_sinks(n_sinks, self._sink_limit)
        with self._changing():
            self.ids: list[int] = []
            # As far as `prompt_step` divided the text: that much is rounded as in a new cache.
            self.step_ends = [0]
            self._waypoints.clear()
            for state in self._states:
                state.reset()
            self._pin(n_sinks)

    def prepare(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> list[Tensor]:
        """The model's inputs for a run of tokens, or for a tree where row i follows `parents[i]`.

        Row 0 is the root, with parent -1, and every other row comes after its parent.
        """
        self._check_intact()
        tokens = _integers("tokens", tokens)
        most_rows, vocab_size = self._signature.most_rows, self._signature.vocab_size
        if not 1 <= len(tokens) <= most_rows:
            raise AneLlamaError(f"a step takes 1 to {most_rows} tokens, not {len(tokens)}.")
        if not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise AneLlamaError(f"token ids must lie in 0 to {vocab_size - 1}.")
        parents = _checked_parents(parents, len(tokens))
        # Padding rows repeat row 0, so they compute nothing that could overflow on its own.
        padded = np.full((1, self._signature.rows_for(len(tokens))), tokens[0], np.int32)
        padded[0, : len(tokens)] = tokens
        step = _tree(self.position, parents, padded[0])
        if step.span > self.room:
            raise AneLlamaError(
                f"this step may span {self.room} positions (`room`), not {step.span}."
            )

        inputs = dict.fromkeys(self._token_names, torch.from_numpy(padded))
        for state in self._states:
            inputs.update(state.inputs(step))
        self._prepared: tuple[Sequence[int], Sequence[int]] = (tokens, parents)
        self._rows = step.rows
        return [inputs[name] for name in self._input_names]

    def commit(self, new_kv: Sequence[Tensor], rows: Sequence[int] | None = None) -> None:
        """Keep a path of the prepared rows, from row 0 down; by default all of a run of tokens.

        `new_kv` is the model's outputs of role `state_rows`, in their order.
        """
        tokens, parents = self._prepared
        path = list(range(len(tokens))) if rows is None else _integers("rows", rows)
        parent_of = dict(enumerate(parents))
        if not path or [parent_of.get(row) for row in path] != [-1, *path[:-1]]:
            raise AneLlamaError(
                "commit takes one path of the last prepared step's rows, starting at row 0."
            )
        outputs = self._by_name(new_kv)
        start = self.position
        with self._changing():
            self._waypoints.before_commit(start, len(path), self._system_end(self.n_sinks))
            whole_step = list(range(self.prompt_step(self._signature.most_rows)))
            if self.step_ends[-1] == start and path == whole_step:
                self.step_ends.append(start + len(path))
            for state in self._states:
                state.commit(outputs, path)
            self.ids += [tokens[row] for row in path]

    def reuse(self, ids: Sequence[int], n_sinks: int, *, whole_steps: bool = False) -> int:
        """Become as if only the start of `ids` had been fed, as much as can be kept: its length.

        The last id is always left to feed, since its logits are needed. With `whole_steps`, only
        steps are kept that an empty cache would take too, so not even the rounding differs.
        """
        check_sinks(n_sinks, self._sink_limit)
        shared = shared_length(self.ids, ids[:-1])
        step_ends = self._ends_under(n_sinks)
        length = self._reachable(shared, n_sinks, step_ends if whole_steps else None)
        if length:
            with self._changing():
                if length < self.position:
                    self._waypoints.go_back(length)
                    for state in self._rewinding:
                        state.rewind(length)
                del self.ids[length:]
                self.step_ends = [end for end in step_ends if end <= length]
                self._pin(n_sinks)
        else:
            self.reset(n_sinks=n_sinks)
        self._waypoints.plan(len(ids), shared, length, self._system_end(n_sinks))
        return length

    def expect_other_questions(self) -> None:
        """Later prompts may share what is held now, or all but the last few steps of the next."""
        self._waypoints.spacing = self._signature.most_rows
        self._waypoints.take(self.position, self._system_end(self.n_sinks))

    def snapshot(self) -> Snapshot:
        """A copy of all that is committed."""
        self._check_intact()
        return Snapshot(
            self.specs,
            tuple(self.ids),
            self.n_sinks,
            states={state.spec.name: state.snapshot() for state in self._states},
            waypoints=dict(self._waypoints.taken),
            step_ends=tuple(self.step_ends),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Return to a snapshot, of this manager or of another for the same model."""
        if not isinstance(snapshot, Snapshot) or snapshot.specs != self.specs:
            raise AneLlamaError(
                "restore takes a snapshot made with this signature, cache_size and eviction."
            )
        with self._changing():
            for state in self._states:
                state.restore(snapshot.states[state.spec.name])
            self.ids = list(snapshot.ids)
            self.step_ends = list(snapshot.step_ends)
            self._waypoints.clear()
            self._waypoints.taken.update(snapshot.waypoints)
            self._pin(snapshot.n_sinks)

    @property
    def specs(self) -> tuple[GroupSpec, ...]:
        return tuple(state.spec for state in self._states)

    def _system_end(self, n_sinks: int) -> int:
        """0 where the pinned tokens are too few to be worth a step of their own."""
        return n_sinks if n_sinks >= self._signature.seq_length else 0

    def _ends_under(self, n_sinks: int) -> list[int]:
        """Those that a prompt with that many sinks would have too."""
        old, new = self._system_end(self.n_sinks), self._system_end(n_sinks)
        ends = self.step_ends
        if old and old != new:
            ends = [end for end in ends if end < old]
        if new and new != old:
            ends = [end for end in ends if end <= new]
        return ends

    def _reachable(self, shared: int, n_sinks: int, step_ends: Sequence[int] | None) -> int:
        """The most tokens, up to `shared`, that every state can go back to."""
        if not self.is_intact:
            return 0
        limit = shared
        if n_sinks != self.n_sinks:  # which makes no difference until the first eviction
            sized = (cache.policy for cache in self._caches if cache.spec.group.sinks)
            limit = min([limit, *(policy.capacity for policy in sized)])
        lengths = {*self._waypoints.taken, self.position} if self._waypoints.states else None
        if step_ends is not None:
            lengths = set(step_ends) if lengths is None else lengths.intersection(step_ends)
        length = limit if lengths is None else max((n for n in lengths if n <= limit), default=0)
        can_rewind = all(state.can_rewind(length) for state in self._rewinding)
        return length if length == self.position or can_rewind else 0

    def _pin(self, n_sinks: int) -> None:
        self.n_sinks: int = n_sinks
        for cache in self._caches:
            cache.pin(n_sinks)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C in the middle of a change leaves the states marked as unfit for use."""
        self.is_intact = False
        self._prepared = ((), ())
        yield
        self.is_intact = True

    def _check_intact(self) -> None:
        if not self.is_intact:
            raise AneLlamaError(
                "a change to the cache was interrupted. Call `reset`, `reuse` or `restore` first."
            )

    def _by_name(self, new_kv: Sequence[Tensor]) -> dict[str, Tensor]:
        given = list(new_kv) if isinstance(new_kv, Iterable) else []
        if len(given) != len(self._outputs):
            raise AneLlamaError(
                f"commit takes the model's {len(self._outputs)} outputs of role state_rows, such "
                f"as K and V. It was given {len(given)}."
            )
        outputs = {}
        specs = self._output_specs(self._rows - self._signature.seq_length)
        for spec, tensor in zip(specs, given, strict=True):
            is_tensor = isinstance(tensor, Tensor) and tensor.is_cpu
            if not is_tensor or tensor.shape != spec.shape or tensor.dtype != DTYPES[spec.dtype]:
                raise AneLlamaError(
                    f"commit takes {spec.name} as a CPU tensor of shape {spec.shape} in "
                    f"{spec.dtype}."
                )
            outputs[spec.name] = tensor
        return outputs


def _grown(tensors: Sequence[TensorSpec], rows: int) -> list[TensorSpec]:
    return [tensor.grown(rows) for tensor in tensors]


def _integers(name: str, values: Iterable[int]) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError as error:
        raise AneLlamaError(f"{name} must be a flat list of whole numbers ({error}).") from error


def _checked_parents(parents: Sequence[int] | None, count: int) -> Sequence[int]:
    if parents is None:
        return range(-1, count - 1)
    parents = _integers("parents", parents)
    is_rooted = len(parents) == count and parents[0] == -1
    if not is_rooted or any(not 0 <= parents[row] < row for row in range(1, count)):
        raise AneLlamaError(
            "parents must be -1 for row 0, and an earlier row for each other token."
        )
    return parents


def _tree(start: int, parents: Sequence[int], tokens: np.ndarray) -> StepRows:
    rows = len(tokens)
    lineages = [1] * rows  # a bit for the row and for each of its ancestors
    depths = [0] * rows
    for row in range(1, len(parents)):
        lineages[row] = lineages[parents[row]] | 1 << row
        depths[row] = depths[parents[row]] + 1
    width = -(-rows // 8)
    packed = b"".join([lineage.to_bytes(width, "little") for lineage in lineages])
    bits = np.frombuffer(packed, np.uint8).reshape(rows, width)
    ancestors = np.unpackbits(bits, axis=1, count=rows, bitorder="little").view(bool)
    padded = [*parents, *[-1] * (rows - len(parents))]
    return StepRows(start, padded, np.array(depths), max(depths) + 1, ancestors, tokens)
