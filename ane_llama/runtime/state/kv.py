"""Attention's state: a store of K and V, a policy that evicts from it, and a log to undo that."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ane_llama.config import Rope
from ane_llama.model.interface import MASKED
from ane_llama.model.matrix import DTYPES
from ane_llama.model.rope import query_scales, rope_tables
from ane_llama.runtime.state.base import Arrays, GroupSpec, GroupState, StepRows
from ane_llama.runtime.state.keydiff import KeyDiff
from ane_llama.runtime.state.policy import Policy
from ane_llama.runtime.state.ring import Ring
from ane_llama.runtime.state.rotation import rotate_keys
from ane_llama.runtime.state.shapes import check_shapes, damaged, first_input
from ane_llama.runtime.state.store import EMPTY, KEYS, ORIGINAL_KEYS, VALUES, Entry, Store, UndoLog

POLICIES: dict[str, type[Policy]] = {"sinks": Ring, "keydiff": KeyDiff}
UNDO_TOKENS = 1024  # the log holds this many evicted tokens, or a whole cache if that is more
ORIGIN_STRIDE = 256  # as far as export checks fp16 against fp32
SLOT_RUN = 64  # a flexible network is given the filled slots, rounded up to this
_ROPE_ROLES = ("cos", "sin", "query_scale")


class KvCache(GroupState):
    """The keys and values of one group's layers, with their mask and their RoPE.

    Where the graph takes an offset off the keys, RoPE counts from an origin that follows the text.
    Far from its origin it would rotate the bias away from that offset, and fp16 would lose the
    scores. Attention sees only distances, so the origin changes nothing else.
    """

    roles = frozenset({*_ROPE_ROLES, "mask", "state"})

    def __init__(self, spec: GroupSpec):
        super().__init__(spec)
        _check_shapes(spec)
        group, states = spec.group, spec.states
        first = spec.inputs[states[0].inputs[KEYS]]
        _, heads, _, head_dim = first.shape
        self._rope = group.rope or Rope(())
        self._offsets = np.zeros((len(states), heads, 1, head_dim))
        for offset, state in zip(self._offsets, states, strict=True):
            offset.flat[: len(state.key_offset)] = state.key_offset
        rebases = any(state.key_offset for state in states)
        # Whole steps, so that a prompt needs no more of them.
        self._origin_stride = -(-ORIGIN_STRIDE // spec.seq_length) * spec.seq_length
        self.store = Store(len(states), first.shape, DTYPES[first.dtype], keeps_originals=rebases)

        self._lent = self._views()
        self._made = {name: t.role for name, t in spec.inputs.items() if name not in self._lent}
        sources = (KEYS, VALUES, KEYS) if rebases else (KEYS, VALUES)
        self._sources = [state.outputs[source] for state in states for source in sources]

        size = min(spec.slots, max(group.window - 1, 1)) if group.window else spec.slots
        reach = min(filter(None, (group.trained_length, group.window)), default=None)
        policy = POLICIES[spec.eviction] if group.sinks else Ring
        self.policy = policy(size, 0, reach)
        self._log: UndoLog = deque(maxlen=max(size, UNDO_TOKENS))
        self._length = 0
        self._original_sinks: Tensor | None = None

    def _views(self) -> dict[str, Tensor]:
        return {
            state.inputs[plane]: planes[plane][None]
            for state, planes in zip(self.spec.states, self.store.tensor, strict=True)
            for plane in (KEYS, VALUES)
        }

    def _fit(self, length: int) -> None:
        """Size the store by the length alone, so that a reused text is rounded as a new one."""
        runs = max(-(-length // SLOT_RUN), 1)
        width = min(runs * SLOT_RUN, self.policy.size)
        if self.spec.flexible and width != self.store.width:
            self.store.resize(width)
            self._lent = self._views()

    def reset(self) -> None:
        self._fit(0)
        self.store.clear()
        self._log.clear()
        self._length = 0
        self._original_sinks = None

    def policy_for(self, n_sinks: int) -> Policy:
        return replace(self.policy, n_sinks=n_sinks) if self.spec.group.sinks else self.policy

    def pin(self, n_sinks: int) -> None:
        """Only while nothing is evicted: until then the number of sinks makes no difference."""
        self.policy = self.policy_for(n_sinks)

    @property
    def is_exact(self) -> bool:
        """Whether it holds all that its layers ever saw in training, as a local window does."""
        group = self.spec.group
        return not group.sinks and self.policy.size + 1 == group.window

    @property
    def origin(self) -> int:
        """The position that RoPE counts from."""
        if not self.store.keeps_originals:
            return 0
        return self._length // self._origin_stride * self._origin_stride

    @property
    def sink_shift(self) -> int:
        return self.policy.sink_shift(self._length)

    @property
    def room(self) -> int:
        """No step straddles a move of the sinks or of the origin."""
        rows = self.spec.most_rows
        room = min(rows, self.policy.room(self._length) or rows)
        if self.store.keeps_originals:
            return min(room, self.origin + self._origin_stride - self._length)
        return room

    def inputs(self, step: StepRows) -> dict[str, Tensor]:
        # A tree has few levels, and the rows of one level share their window and their RoPE.
        levels = np.arange(step.start, step.start + step.span)
        cos, sin = rope_tables(self._rope, levels - self.origin)
        dtype = self.store.array.dtype
        by_role = {
            "cos": cos.numpy().astype(dtype).take(step.depths, 0),
            "sin": sin.numpy().astype(dtype).take(step.depths, 0),
            "mask": self._mask(step, levels),
        }
        if "query_scale" in self._made.values():
            by_role["query_scale"] = query_scales(self._rope, step.positions).numpy().astype(dtype)
        made = {name: torch.from_numpy(by_role[role]) for name, role in self._made.items()}
        return made | self._lent

    def _mask(self, step: StepRows, levels: np.ndarray) -> np.ndarray:
        held = self.store.positions[0, 0, : self.store.width]
        columns = np.concatenate([held, step.positions])
        oldest = levels[:, None] - self.policy.window
        visible = ((columns >= oldest) | (columns < self.policy.n_sinks)) & (columns != EMPTY)
        masked = self.store.array.dtype.type(MASKED)
        mask = np.where(visible, 0, masked).take(step.depths, 0)
        np.copyto(mask[:, len(held) :], masked, where=~step.ancestors)
        return mask

    def commit(self, outputs: Mapping[str, Tensor], path: Sequence[int]) -> None:
        planes = [outputs[name].numpy(force=True) for name in self._sources]
        origin, shift = self.origin, self.sink_shift
        self._fit(self._length + len(path))
        for row in path:
            slot = self.policy.make_way(self.store, self._log, self._length)
            self.store.write(slot, self._length, planes, row)
            self._length += 1
        self.policy.after_commit(self.store, self._log, self._length, self._offsets)
        self._rotate_since(origin, shift)

    def can_rewind(self, length: int) -> bool:
        return self._evicted_since(length) <= len(self._log)

    def rewind(self, length: int) -> None:
        origin, shift = self.origin, self.sink_shift
        self.policy.bring_back(self.store, self._log, self._evicted_since(length))
        self._length = length
        self.store.clear(self._filled)
        self._fit(length)
        self._rotate_since(origin, shift)

    def snapshot(self) -> Arrays:
        store, filled = self.store, self._filled
        arrays = {
            "length": np.array(self._length, np.int64),
            "planes": store.array[:, :, :, :filled].copy(),
            "positions": store.positions[:, :, :filled].copy(),
        }
        if self._log:
            arrays["evicted_planes"] = np.stack([entry.planes for entry in self._log])
            arrays["evicted_positions"] = np.stack([entry.positions for entry in self._log])
        if self._original_sinks is not None:
            arrays["original_sinks"] = self._original_sinks.numpy()
        return arrays

    def restore(self, snapshot: Arrays) -> None:
        self._length = int(snapshot["length"])
        self._fit(self._length)
        filled = snapshot["positions"].shape[-1]
        self.store.array[:, :, :, :filled] = snapshot["planes"]
        self.store.positions[:, :, :filled] = snapshot["positions"]
        self.store.clear(filled)
        self._log.clear()
        if "evicted_planes" in snapshot:
            planes, positions = snapshot["evicted_planes"], snapshot["evicted_positions"]
            self._log.extend(map(Entry, planes.copy(), positions.copy()))
        sinks = snapshot.get("original_sinks")
        self._original_sinks = None if sinks is None else torch.tensor(sinks)

    @property
    def _filled(self) -> int:
        return self._length - self.policy.evicted(self._length)

    def _evicted_since(self, length: int) -> int:
        return self.policy.evicted(self._length) - self.policy.evicted(length)

    def _rotate_since(self, origin: int, shift: int) -> None:
        """Bring the stored keys from that origin and that shift to the present ones."""
        if self.origin != origin:
            self._rotate(self._filled)
        elif self.sink_shift != shift:
            self._rotate(min(self.policy.n_sinks, self._filled))

    def _rotate(self, count: int) -> None:
        """Always from the keys as the model gave them, so that rounding errors do not add up."""
        keys = self.store.tensor[:, KEYS, :, :count]
        positions = self.store.positions[:, :, :count]
        distances = np.where(positions < self.policy.n_sinks, self.sink_shift, 0)
        if self.store.keeps_originals:
            originals = self.store.tensor[:, ORIGINAL_KEYS, :, :count]
            first_origins = positions // self._origin_stride * self._origin_stride
            distances += first_origins - self.origin
        else:
            if self._original_sinks is None:
                self._original_sinks = keys.clone()
            originals = self._original_sinks[:, :, :count]
            if not self.sink_shift:  # the slots are about to hold them again
                self._original_sinks = None
        for layer, state in enumerate(self.spec.states):
            if state.rotated:
                keys[layer] = rotate_keys(
                    originals[layer], self._offsets[layer], distances[layer], self._rope
                )


def _check_shapes(spec: GroupSpec) -> None:
    rows, slots, rope = spec.seq_length, spec.group.slots, spec.group.rope
    _, heads, _, head_dim = first_input(spec, rank=4).shape
    rope_width = 2 * len(rope.frequencies) if rope else 0
    shared = dict.fromkeys(_ROPE_ROLES, (rows, rope_width)) | {"mask": (rows, slots + rows)}
    check_shapes(spec, [(1, heads, slots, head_dim)] * 2, [(1, heads, rows, head_dim)] * 2, shared)
    for state in spec.states:
        has_wrong_rope = state.rotated and rope_width != head_dim
        if has_wrong_rope or len(state.key_offset) not in (0, heads * head_dim):
            raise damaged(spec)
