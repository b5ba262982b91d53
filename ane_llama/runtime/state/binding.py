"""From a signature's roles and kinds to the objects that serve them."""

from ane_llama.errors import AneLlamaError
from ane_llama.model.interface import HEAD, Interface, Method, TensorSpec
from ane_llama.pte.signature import Signature
from ane_llama.runtime.state import KINDS, GroupSpec, GroupState

OUTPUT_ROLES = ("hidden", "logits", "logit_offset", "state_rows")
_UPGRADE = "Upgrade ane-llama, or export again with this release."


def bind_states(signature: Signature, cache_size: int, eviction: str) -> list[GroupState]:
    """One state for each cache group. With the tokens, they fill every input of a step."""
    interface = signature.interface
    specs = []
    for name, group in interface.groups.items():
        is_masked_down = cache_size < signature.cache_size
        spec = GroupSpec(
            name,
            group,
            states=tuple(state for state in interface.states if state.group == name),
            inputs={t.name: t for t in interface.step.inputs if t.group == name},
            outputs={t.name: t for t in interface.step.outputs if t.group == name},
            seq_length=signature.seq_length,
            slots=min(group.slots, cache_size) if is_masked_down else group.slots,
            eviction=eviction,
            most_rows=signature.most_rows,
            flexible=signature.flexible,
            table=signature.table,
        )
        if spec.states:
            specs.append(spec)
    kinds = {spec.name: _kind(spec) for spec in specs}
    _check_roles(interface, kinds)
    return [kinds[spec.name](spec) for spec in specs]


def _kind(spec: GroupSpec) -> type[GroupState]:
    names = {state.kind for state in spec.states}
    for name in sorted(names):
        if name not in KINDS:
            raise AneLlamaError(
                f"the model has a state of kind {name!r}, which this release does not know. "
                + _UPGRADE
            )
    if len(names) > 1:
        raise AneLlamaError(f"the cache group {spec.name!r} mixes kinds of state. {_UPGRADE}")
    return KINDS[names.pop()]


def _check_roles(interface: Interface, kinds: dict[str, type[GroupState]]) -> None:
    for tensor in interface.step.inputs:
        kind = kinds.get(tensor.group or "")
        if tensor.role not in (kind.roles if kind else {"tokens"}):
            raise _unknown(tensor)
    head = interface.methods.get(HEAD, Method((), ()))
    for tensor in head.inputs:
        if tensor.role != "hidden":
            raise _unknown(tensor)
    for tensor in (*interface.step.outputs, *head.outputs):
        is_kept = tensor.group in kinds
        if tensor.role not in OUTPUT_ROLES or is_kept != (tensor.role == "state_rows"):
            raise _unknown(tensor)


def _unknown(tensor: TensorSpec) -> AneLlamaError:
    place = f" in the group {tensor.group!r}" if tensor.group else ""
    return AneLlamaError(
        f"the model's tensor {tensor.name!r} has the role {tensor.role!r}{place}, which this "
        f"release does not know. {_UPGRADE}"
    )
