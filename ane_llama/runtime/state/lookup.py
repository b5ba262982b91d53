"""Per-layer embeddings, which the host looks up for each step. Nothing outlives the step."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ane_llama.model.matrix import DTYPES
from ane_llama.runtime.state.base import Arrays, GroupSpec, GroupState, StepRows
from ane_llama.runtime.state.shapes import check_shapes, damaged, first_input


class Lookup(GroupState):
    """Its states, in order, are the table's layers."""

    roles = frozenset({"layer_input"})

    def __init__(self, spec: GroupSpec):
        super().__init__(spec)
        if spec.table is None:
            raise damaged(spec)
        self._table, self._dtype = spec.table, DTYPES[first_input(spec, rank=3).dtype]
        _, layers, width = self._table.look_up(torch.zeros(1, dtype=torch.long)).shape
        if layers != len(spec.states):
            raise damaged(spec)
        check_shapes(spec, [(1, spec.seq_length, width)], [], shared={})

    def reset(self) -> None:
        """It holds nothing."""

    def inputs(self, step: StepRows) -> dict[str, Tensor]:
        rows = self._table.look_up(torch.from_numpy(step.tokens).long())
        by_layer = rows.to(self._dtype).transpose(0, 1).contiguous()
        return {s.inputs[0]: own[None] for s, own in zip(self.spec.states, by_layer, strict=True)}

    def commit(self, outputs: Mapping[str, Tensor], path: Sequence[int]) -> None:
        """It keeps nothing."""

    def snapshot(self) -> Arrays:
        return {}

    def restore(self, snapshot: Arrays) -> None:
        """It holds nothing."""

    def can_rewind(self, length: int) -> bool:
        return True

    def rewind(self, length: int) -> None:
        """It holds nothing."""
