"""What ExecuTorch's runtime demands of a method's inputs, checked with clear messages on any system."""

from collections.abc import Sequence

import torch

from ane_llama.errors import AneLlamaError


def check_inputs(inputs: Sequence[object], specs: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> None:
    if len(inputs) != len(specs):
        raise AneLlamaError(
            f"The program takes {len(specs)} inputs but got {len(inputs)}. Pass one flat list of tensors."
        )
    for index, (tensor, (shape, dtype)) in enumerate(zip(inputs, specs, strict=True)):
        if type(tensor) is not torch.Tensor:  # the runtime refuses subclasses, Parameter included
            problem = f"is a {type(tensor).__name__}. Pass a plain torch.Tensor"
        elif tensor.dtype != dtype:
            problem = f"has dtype {tensor.dtype}. Convert it to {dtype}, as exported"
        elif tensor.shape != shape:
            problem = f"has shape {tuple(tensor.shape)}. Give it the exported shape, {shape}"
        elif not tensor.is_contiguous():  # the runtime would take a channels-last tensor and misread it
            problem = "is not contiguous. Call .contiguous() on it"
        else:
            continue
        raise AneLlamaError(f"Input {index} {problem}.")
