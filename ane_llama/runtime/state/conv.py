"""A short convolution's state: the input rows of the last few tokens."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.matrix import DTYPES
from ane_llama.runtime.state.base import Arrays, GroupSpec, GroupState, StepRows
from ane_llama.runtime.state.shapes import check_shapes, first_input


class ConvRows(GroupState):
    """Each layer holds `slots` rows, the oldest first. They are zero before the text begins."""

    roles = frozenset({"taps", "state"})

    def __init__(self, spec: GroupSpec):
        super().__init__(spec)
        slots, rows, first = spec.group.slots, spec.seq_length, first_input(spec, rank=3)
        held, added = (1, slots, first.shape[-1]), (1, rows, first.shape[-1])
        check_shapes(spec, [held], [added], shared={"taps": (1, slots * rows, slots + rows)})
        block = torch.zeros(len(spec.states), *held, dtype=DTYPES[first.dtype])
        self._rows = block.numpy()
        self._lent = {state.inputs[0]: own for state, own in zip(spec.states, block, strict=True)}

    def reset(self) -> None:
        self._rows[:] = 0

    def inputs(self, step: StepRows) -> dict[str, Tensor]:
        """The columns of `taps` are the slots and then the step's rows."""
        slots, rows = self.spec.group.slots, step.rows
        before = np.concatenate([np.arange(-1, slots - 1), np.add(step.parents, slots)])
        taps = np.zeros((slots, rows, slots + rows), self._rows.dtype)
        columns = np.arange(slots, slots + rows)
        for slot in reversed(range(slots)):
            columns = before[columns]
            taps[slot, np.arange(rows), columns] = 1
        made = torch.from_numpy(taps).view(1, slots * rows, slots + rows)
        return dict.fromkeys(self.spec.inputs, made) | self._lent

    def commit(self, outputs: Mapping[str, Tensor], path: Sequence[int]) -> None:
        latest = list(path[-self.spec.group.slots :])
        added = [
            outputs[state.outputs[0]].numpy(force=True)[:, latest] for state in self.spec.states
        ]
        self._rows[:] = np.concatenate([self._rows[:, :, len(latest) :], np.stack(added)], 2)

    def snapshot(self) -> Arrays:
        return {"rows": self._rows.copy()}

    def restore(self, snapshot: Arrays) -> None:
        self._rows[:] = snapshot["rows"]
