"""Divide a released program's one method in two, in ExecuTorch's own records.

In every released file the last instruction calls the head's piece, on the residual stream alone.
"""

import math
from dataclasses import replace
from pathlib import Path

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from torch import Tensor
from torch.utils import _pytree as pytree

from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes
from ane_llama.model.interface import BODY, HEAD
from ane_llama.pte.container import Contents

_ALIGNMENT = 128
_ARENA = 1  # the memory id of planned tensors
_VALUE_BYTES = {schema.ScalarType.HALF: 2, schema.ScalarType.FLOAT: 4}


def write_with_head_apart(old_path: Path, contents: Contents, path: Path) -> None:
    """With the constant methods of `contents` in place of the old ones."""
    file = deserialize_pte_binary(read_bytes(old_path))
    program = file.program
    plans = {plan.name: plan for plan in program.execution_plan}
    forward = plans.pop("forward", None)
    parts = len(contents.signature.logit_parts)
    if forward is None or not _ends_in_head(forward, parts):
        raise AneLlamaError(
            f"{old_path} is damaged: its network is not as its signature says. Export it again."
        )
    for constant in plans.values():
        value = constant.values[0].val
        if isinstance(value, schema.Tensor):
            program.constant_buffer[value.data_buffer_idx] = schema.Buffer(b"")
    constants = contents.constant_methods().items()
    program.execution_plan = [
        _body(forward, parts),
        _head(forward),
        *(_constant_method(name, value, program) for name, value in constants),
    ]
    with path.open("wb") as output:
        serialize_pte_binary(file, extract_delegate_segments=True).write_to_file(output)


def _last_call(plan: schema.ExecutionPlan) -> schema.DelegateCall:
    return plan.chains[0].instructions[-1].instr_args


def _ends_in_head(plan: schema.ExecutionPlan, parts: int) -> bool:
    call = _last_call(plan)
    is_last_piece = getattr(call, "delegate_index", None) == len(plan.delegates) - 1
    return is_last_piece and call.args[1:] == plan.outputs[:parts]


def _structure(inputs: int, outputs: int) -> schema.ContainerMetadata:
    """Of a method that takes and gives flat tuples."""
    arguments = pytree.tree_structure(((0,) * inputs, {}))
    results = pytree.tree_structure((0,) * outputs)
    return schema.ContainerMetadata(
        pytree.treespec_dumps(arguments), pytree.treespec_dumps(results)
    )


def _body(forward: schema.ExecutionPlan, parts: int) -> schema.ExecutionPlan:
    """The head was the last to read the residual stream, so nothing overwrites that before."""
    hidden, (chain,) = _last_call(forward).args[0], forward.chains
    outputs = [hidden, *forward.outputs[parts:]]
    return replace(
        forward,
        name=BODY,
        container_meta_type=_structure(len(forward.inputs), len(outputs)),
        outputs=outputs,
        chains=[replace(chain, instructions=chain.instructions[:-1])],
        delegates=forward.delegates[:-1],
    )


def _head(forward: schema.ExecutionPlan) -> schema.ExecutionPlan:
    hidden, *logits = (forward.values[index].val for index in _last_call(forward).args)
    tensors, arena_bytes = [replace(hidden, allocation_info=None)], 0  # the input is borrowed
    for part in logits:
        place = schema.AllocationDetails(_ARENA, arena_bytes % 2**32, arena_bytes // 2**32)
        tensors.append(replace(part, allocation_info=place))
        size = math.prod(part.sizes) * _VALUE_BYTES[part.scalar_type]
        arena_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
    indices = list(range(len(tensors)))
    return schema.ExecutionPlan(
        name=HEAD,
        container_meta_type=_structure(1, len(logits)),
        values=[schema.EValue(tensor) for tensor in tensors],
        inputs=indices[:1],
        outputs=indices[1:],
        chains=[_chain(schema.Instruction(schema.DelegateCall(0, indices)))],
        operators=[],
        delegates=forward.delegates[-1:],
        non_const_buffer_sizes=[0, arena_bytes],
    )


def _chain(*instructions: schema.Instruction) -> schema.Chain:
    return schema.Chain(inputs=[], outputs=[], instructions=list(instructions), stacktrace=None)


def _constant_method(
    name: str, value: str | Tensor, program: schema.Program
) -> schema.ExecutionPlan:
    """A tensor's bytes are added to the program."""
    stored = schema.String(value) if isinstance(value, str) else _byte_tensor(value, program)
    return schema.ExecutionPlan(
        name=name,
        container_meta_type=schema.ContainerMetadata(
            "", pytree.treespec_dumps(pytree.tree_structure(0))
        ),
        values=[schema.EValue(stored)],
        inputs=[],
        outputs=[0],
        chains=[_chain()],
        operators=[],
        delegates=[],
        non_const_buffer_sizes=[0],
    )


def _byte_tensor(data: Tensor, program: schema.Program) -> schema.Tensor:
    if not program.constant_buffer:
        program.constant_buffer.append(schema.Buffer(b""))  # index 0 means no constant
    program.constant_buffer.append(schema.Buffer(data.numpy().tobytes()))
    return schema.Tensor(
        scalar_type=schema.ScalarType.BYTE,
        storage_offset=0,
        sizes=[len(data)],
        dim_order=[0],
        requires_grad=False,
        layout=0,
        data_buffer_idx=len(program.constant_buffer) - 1,
        allocation_info=None,
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )
