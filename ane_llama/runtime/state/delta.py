"""DeltaNet's state: for each head a matrix from keys to values, which every token adds to."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ane_llama.model.matrix import DTYPES
from ane_llama.runtime.state.base import Arrays, GroupSpec, GroupState, StepRows
from ane_llama.runtime.state.shapes import check_shapes, first_input

# Smaller factors change nothing, and their products would be subnormal, which is slow.
_LEAST_LOG_DECAY = -40.0


class DeltaMatrices(GroupState):
    """Kept in float32, since in fp16 a slow decay would round to none. The graph reads a copy."""

    roles = frozenset({"ancestors", "state"})

    def __init__(self, spec: GroupSpec):
        super().__init__(spec)
        rows, first = spec.seq_length, first_input(spec, rank=4)
        _, heads, key_dim, value_dim = first.shape
        added = [(1, heads, rows, key_dim), (1, heads, rows, value_dim), (1, heads, 1, rows)]
        held = (1, heads, key_dim, value_dim)
        check_shapes(spec, [held], added, shared={"ancestors": (1, rows, rows)})
        self._exact = torch.zeros(len(spec.states), *held)
        self._read = self._exact.to(DTYPES[first.dtype])  # in fp32, the same memory
        self._lent = {s.inputs[0]: own for s, own in zip(spec.states, self._read, strict=True)}

    def reset(self) -> None:
        self._read.copy_(self._exact.zero_())

    def inputs(self, step: StepRows) -> dict[str, Tensor]:
        above = np.tril(step.ancestors, -1) & (step.depths > 0)[:, None]
        made = torch.from_numpy(above[None]).to(self._read.dtype)
        return dict.fromkeys(self.spec.inputs, made) | self._lent

    def commit(self, outputs: Mapping[str, Tensor], path: Sequence[int]) -> None:
        rows = list(path)
        for state, exact, read in zip(self.spec.states, self._exact, self._read, strict=True):
            keys, updates, log_decay = (outputs[name].detach()[0] for name in state.outputs)
            # From before each row to the path's end, and then from after the last.
            log_left = log_decay[:, :, rows].float().flip(-1).cumsum(-1).flip(-1)
            left = torch.nn.functional.pad(log_left, (0, 1)).clamp_(min=_LEAST_LOG_DECAY).exp_()
            matrices = exact[0].mul_(left[:, :, :1])
            matrices.baddbmm_(keys[:, rows].mT * left[:, :, 1:], updates[:, rows].float())
            read.copy_(exact)

    def snapshot(self) -> Arrays:
        return {"matrices": self._exact.numpy().copy()}

    def restore(self, snapshot: Arrays) -> None:
        self._exact.numpy()[:] = snapshot["matrices"]
        self._read.copy_(self._exact)
