"""Linears of the static network, in forms that the backends recognise."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ane_llama.model import products
from ane_llama.model.matrix import Matrix


@torch.library.custom_op("ane_llama::look_up", mutates_args=())
def look_up(codes: Tensor, table: Tensor) -> Tensor:
    return table[codes.long() + len(table) // 2]


look_up.register_fake(lambda codes, table: table.new_empty(codes.shape))


class Constant(nn.Module):
    """A matrix as the graph stores it: floats or codes.

    With a table it is the matrix without its scales, which the caller applies to the product.
    """

    values: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    table: Tensor | None

    def __init__(self, matrix: Matrix, dtype: torch.dtype):
        super().__init__()
        self.bits = matrix.bits
        self.nbytes = matrix.stored_bytes(8 * dtype.itemsize)
        scales, table = matrix.scales, matrix.table
        if table is not None and scales is not None:
            # The product is then about as large before the scales as after, with the same headroom.
            size = scales.median().log2().round().exp2().clamp(min=2.0**-10)
            scales, table = scales.flatten() / size, table * size
        self.register_buffer("values", matrix.values if matrix.bits else matrix.values.to(dtype))
        self.register_buffer("zero_points", matrix.zeros)
        self.register_buffer("scales", None if scales is None else scales.to(dtype))
        self.register_buffer("table", None if table is None else table.to(dtype))

    def forward(self) -> Tensor:
        if self.scales is None or self.bits is None:
            return self.values
        if self.table is not None:
            return look_up(self.values, self.table)
        block = [1, self.values.shape[1] // self.scales.shape[1]]
        top = 2 ** (self.bits - 1)
        return torch.ops.torchao.dequantize_affine(
            self.values,
            block,
            self.scales,
            self.zero_points,
            torch.int8,
            -top,
            top - 1,
            self.scales.dtype,
        )


class Linear(nn.Module):
    bias: Tensor | None

    def __init__(self, matrix: Matrix, dtype: torch.dtype):
        super().__init__()
        self.weight = Constant(matrix, dtype)
        self.register_buffer("bias", None if matrix.bias is None else matrix.bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.table is None or self.weight.scales is None:
            return nn.functional.linear(x, self.weight(), self.bias)
        # A table joined to scales in one constant is reported not to load on macOS 26.
        y = nn.functional.linear(x, self.weight()) * self.weight.scales
        return y if self.bias is None else y + self.bias


class SplitLinear(nn.Module):
    """The outputs of several linears side by side."""

    def __init__(self, parts: Iterable[nn.Module]):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class WideProducts(torch.overrides.TorchFunctionMode):
    """Multiply fp16 matrices in fp32 and round once, as the Neural Engine does.

    Most CPUs are very slow at fp16. All linears also take the quickest way that this CPU has.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        is_product = function in (nn.functional.linear, Tensor.matmul, Tensor.__matmul__)
        if function is nn.functional.linear:
            function = products.linear
        if is_product and args[0].dtype == torch.float16:
            return function(*(None if arg is None else arg.float() for arg in args)).half()
        return function(*args, **kwargs or {})
