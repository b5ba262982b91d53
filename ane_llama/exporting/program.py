"""The outer program, which chains the pieces."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.memory_planning import get_node_tensor_specs
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.schema import TensorShapeDynamism
from torch import fx, nn

from ane_llama.exporting.delegates import examples
from ane_llama.pte.container import Contents


class _PlanningForBounds(MemoryPlanningPass):
    """Each traced shape becomes a bound, within which the runtime resizes the tensor."""

    def run(self, graph_module: fx.GraphModule, graph_signature: Any = None) -> Any:
        for node in graph_module.graph.nodes:
            for spec in get_node_tensor_specs(node):
                if not spec.const:
                    spec.shape_dynamism = TensorShapeDynamism.DYNAMIC_BOUND
        return super().run(graph_module, graph_signature)


def write_program(methods: Mapping[str, nn.Module], contents: Contents, path: Path) -> None:
    specs, flexible = contents.signature.program_methods, contents.signature.flexible
    programs = {
        name: torch.export.export(module, examples(specs[name].inputs))
        for name, module in methods.items()
    }
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(programs, contents.constant_methods(), unchecked)
    planner = _PlanningForBounds if flexible else MemoryPlanningPass
    config = ExecutorchBackendConfig(
        # Inputs are borrowed, so that the runtime does not copy the cache on every step.
        memory_planning_pass=planner(alloc_graph_input=False),
        remove_view_copy=not flexible,  # a view's shape cannot be made a bound
    )
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
