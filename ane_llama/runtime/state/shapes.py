"""A group's layers share one block of memory, so the signature must give them all one shape."""

from collections.abc import Mapping, Sequence

from ane_llama.errors import AneLlamaError
from ane_llama.model.interface import TensorSpec
from ane_llama.model.mixers.base import Shape
from ane_llama.runtime.state.base import GroupSpec


def damaged(spec: GroupSpec) -> AneLlamaError:
    return AneLlamaError(
        f"the signature is damaged: the tensors of its cache group {spec.name!r} do not fit "
        "together. Copy the file again, or export it again."
    )


def first_input(spec: GroupSpec, rank: int) -> TensorSpec:
    """Of the first state. It gives the sizes that all must have."""
    tensor = spec.inputs.get(next(iter(spec.states[0].inputs), ""))
    if tensor is None or len(tensor.shape) != rank:
        raise damaged(spec)
    return tensor


def check_shapes(
    spec: GroupSpec, held: Sequence[Shape], added: Sequence[Shape], shared: Mapping[str, Shape]
) -> None:
    """Of each state's inputs and outputs in order, and by role of the group's other inputs."""
    inputs = [(name, shared[t.role]) for name, t in spec.inputs.items() if t.role in shared]
    outputs: list[tuple[str, Shape]] = []
    for state in spec.states:
        if len(state.inputs) != len(held) or len(state.outputs) != len(added):
            raise damaged(spec)
        inputs += zip(state.inputs, held, strict=True)
        outputs += zip(state.outputs, added, strict=True)
    for expected, stated in ((inputs, spec.inputs), (outputs, spec.outputs)):
        if sorted(expected) != sorted((name, tensor.shape) for name, tensor in stated.items()):
            raise damaged(spec)
    if len({tensor.dtype for tensor in (*spec.inputs.values(), *spec.outputs.values())}) > 1:
        raise damaged(spec)
