"""What the host keeps between steps: one class for each kind of state that a signature names."""

from ane_llama.runtime.state.base import GroupSpec, GroupState, StepRows
from ane_llama.runtime.state.conv import ConvRows
from ane_llama.runtime.state.delta import DeltaMatrices
from ane_llama.runtime.state.kv import KvCache
from ane_llama.runtime.state.lookup import Lookup

__all__ = ["KINDS", "GroupSpec", "GroupState", "StepRows"]

# A mixer with a state of its own adds its class here, under the name that its `State` gives.
KINDS: dict[str, type[GroupState]] = {
    "kv": KvCache,
    "conv": ConvRows,
    "delta": DeltaMatrices,
    "lookup": Lookup,
}
