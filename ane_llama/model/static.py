"""The static network: a pure function of one step, in shapes and ops that the Neural Engine accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ane_llama.config import MAX_AXIS, ModelConfig, Splitting
from ane_llama.model.interface import Interface
from ane_llama.model.rope import apply_rope
from ane_llama.model.weights import DTYPES, Head, Layer, Matrix, Weights, stacked_runs


@torch.library.custom_op("ane_llama::look_up", mutates_args=())
def look_up(codes: Tensor, table: Tensor) -> Tensor:
    return table[codes.long() + len(table) // 2]


look_up.register_fake(lambda codes, table: table.new_empty(codes.shape))


class Constant(nn.Module):
    """A matrix as the graph stores it: floats, or codes in a form that the backends recognise.

    With a table it is the matrix without its scales, which the caller applies to the product.
    """

    values: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    table: Tensor | None

    def __init__(self, matrix: Matrix, dtype: torch.dtype):
        super().__init__()
        self.bits, self.nbytes = matrix.bits, matrix.stored_bytes(8 * dtype.itemsize)
        scales, table = matrix.scales, matrix.table
        if table is not None and scales is not None:
            # So that the product is about as large before the scales as after, and has the same headroom.
            size = scales.median().log2().round().exp2().clamp(min=2.0**-10)
            scales, table = scales.flatten() / size, table * size
        self.register_buffer("values", matrix.values if matrix.bits else matrix.values.to(dtype))
        self.register_buffer("zero_points", matrix.zeros)
        for name, tensor in (("scales", scales), ("table", table)):
            self.register_buffer(name, None if tensor is None else tensor.to(dtype))

    def forward(self) -> Tensor:
        if self.scales is None or self.bits is None:
            return self.values
        if self.table is not None:
            return look_up(self.values, self.table)
        block, top = [1, self.values.shape[1] // self.scales.shape[1]], 2 ** (self.bits - 1)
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


def _parts(matrices: Sequence[Matrix], splitting: Splitting) -> list[Matrix]:
    """Neighbours of one format are fused, then split."""
    return [
        run[start:end]
        for run in stacked_runs(matrices)
        for start, end in pairwise(splitting.edges(len(run)))
    ]


class SplitLinear(nn.Module):
    """The outputs of several matrices side by side."""

    def __init__(self, matrices: Sequence[Matrix], splitting: Splitting, dtype: torch.dtype):
        super().__init__()
        self.parts = nn.ModuleList(Linear(part, dtype) for part in _parts(matrices, splitting))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class Norm(nn.Module):
    """RMSNorm up to a factor sqrt(dim), which the weights carry: x / sqrt(sum(x²) + dim * eps).

    An fp16 square overflows from 256 up. The Neural Engine's LayerNorm is reported not to, and on a row joined to its
    own negative, whose mean is 0, that is RMSNorm.
    """

    floor: Tensor
    gamma: Tensor
    head_gain: Tensor | None

    def __init__(self, shape: Sequence[int], eps: float, gain: Tensor | None, dtype: torch.dtype):
        super().__init__()
        self.dim, self.eps, self.gain = shape[-1], eps, gain
        # fp16 cannot hold eps, but its root: 32 more columns, one line of the Neural Engine's memory, stand for it.
        root = max(self.dim * eps / 16, 2.0**-48) ** 0.5
        self.register_buffer(
            "floor", torch.tensor([root, -root], dtype=dtype).repeat(*shape[:-1], 16)
        )
        gamma = torch.full([2 * self.dim + 32], (self.dim + 16) ** -0.5)
        by_head = gain is not None and gain.dim() > 1
        if gain is not None and not by_head:
            gamma[: self.dim] *= gain
        self.register_buffer("gamma", gamma.to(dtype))
        self.register_buffer("head_gain", gain.to(dtype) if gain is not None and by_head else None)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([x, x * -1.0, self.floor], -1)
        y = nn.functional.layer_norm(joined, self.gamma.shape, self.gamma, eps=0.0)[..., : self.dim]
        return y if self.head_gain is None else y * self.head_gain


def _key_offset(layer: Layer, config: ModelConfig, dtype: torch.dtype) -> Tensor | None:
    """The part of K's bias that fp16 cannot carry, [kv_heads, 1, head_dim]: large, and in channels that barely turn.

    It adds nearly the same to every score of a row. Softmax ignores that, but it drowns the differences in rounding.
    """
    if (
        dtype != torch.float16
        or layer.k.bias is None
        or layer.qk_gain is not None
        or not layer.rope
    ):
        return None
    bias = layer.k.bias.view(config.n_kv_heads, 1, 2, -1)
    query = (
        torch.zeros_like(bias)
        if layer.q.bias is None
        else layer.q.bias.view(config.n_kv_heads, -1, *bias.shape[2:])
    )
    score = bias.norm(dim=2, keepdim=True) * query.norm(dim=2, keepdim=True).amax(
        1, keepdim=True
    ).clamp(min=1)
    chosen = (score > 8) & (torch.tensor(config.rope.frequencies) < 1 / 1024)
    return (bias * chosen).flatten(2).half().float() if chosen.any() else None


def key_offsets(weights: Weights, dtype: torch.dtype) -> tuple[tuple[float, ...], ...]:
    """For the signature: a host that turns cached keys must add these first, and take them off again after."""
    offsets = [_key_offset(layer, weights.config, dtype) for layer in weights.layers]
    amplitude = weights.config.rope.amplitude
    listed = tuple(
        () if offset is None else tuple((offset * amplitude).flatten().tolist())
        for offset in offsets
    )
    return listed if any(listed) else ()


class KeyOffset(nn.Module):
    """RoPE of a bias less the bias itself, found without ever holding a number as large as the bias."""

    straight: Tensor
    swapped: Tensor

    def __init__(self, offset: Tensor, amplitude: float):
        super().__init__()
        self.amplitude = amplitude
        self.register_buffer("straight", (offset / 1024).half())
        self.register_buffer("swapped", offset.roll(offset.shape[-1] // 2, -1).half())

    def forward(self, cos: Tensor, sin: Tensor) -> Tensor:
        # 1024 (cos - 1). Near 1, cos has no digits left and sin has; the factor keeps its square from underflowing.
        size, wide = cos.abs(), sin * 32
        below_one = (cos - size) * 1024 - (wide * wide / (size + self.amplitude)).to(
            cos.dtype, copy=True
        )
        return below_one * self.straight + sin * self.swapped


class Block(nn.Module):
    def __init__(
        self, layer: Layer, weights: Weights, rows: int, splitting: Splitting, dtype: torch.dtype
    ):
        super().__init__()
        self.config = config = weights.config
        shape, eps = (1, rows, config.dim), config.norm_eps * weights.residual_scale**2
        self.attention_norm = Norm(shape, eps, layer.attention_gain, dtype)
        self.ffn_norm = Norm(shape, eps, layer.ffn_gain, dtype)
        heads = (1, config.n_heads + config.n_kv_heads, rows, config.head_dim)
        self.qk_norm = (
            None if layer.qk_gain is None else Norm(heads, config.norm_eps, layer.qk_gain, dtype)
        )
        k, self.key_offset, self.rope = layer.k, None, layer.rope
        if not layer.rope and layer.qk_gain is None:
            k = replace(
                k, bias=None
            )  # with nothing to turn it, it adds the same to every score of a row
        if (offset := _key_offset(layer, config, dtype)) is not None and k.bias is not None:
            k, self.key_offset = (
                replace(k, bias=k.bias - offset.flatten()),
                KeyOffset(offset, config.rope.amplitude),
            )
        self.qkv = SplitLinear([layer.q, k, layer.v], splitting, dtype)
        self.o = SplitLinear([layer.o], splitting, dtype)
        # A hidden layer wider than the axis limit runs as a sum of narrower ones.
        self.gate, self.up, self.down = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for start in range(0, config.hidden_dim, MAX_AXIS):
            units = slice(start, start + MAX_AXIS)
            self.gate.append(SplitLinear([layer.gate[units]], splitting, dtype))
            self.up.append(SplitLinear([layer.up[units]], splitting, dtype))
            self.down.append(SplitLinear([layer.down.columns(units)], splitting, dtype))

    def forward(
        self, x: Tensor, tables: Sequence[Tensor], mask: Tensor, k_cache: Tensor, v_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, rows = self.config, x.shape[1]
        heads, kv_heads, head_dim = config.n_heads, config.n_kv_heads, config.head_dim

        qkv = self.qkv(self.attention_norm(x)).reshape(1, rows, -1, head_dim).permute(0, 2, 1, 3)
        qk, v = qkv.split([heads + kv_heads, kv_heads], 1)
        qk = qk if self.qk_norm is None else self.qk_norm(qk)
        q, k = (apply_rope(qk, *tables) if self.rope else qk).split([heads, kv_heads], 1)
        k = k if self.key_offset is None else k + self.key_offset(*tables)

        # The queries that share a KV head become more rows, so K and V are not repeated and rank stays 4.
        q = q.reshape(1, kv_heads, -1, head_dim)
        # Written out because Core ML's fused attention gives wrong results on the Neural Engine in iOS 26.
        scores = q @ torch.cat([k_cache, k], 2).permute(0, 1, 3, 2) + mask
        mixed = scores.softmax(-1) @ torch.cat([v_cache, v], 2)
        x = x + self.o(
            mixed.reshape(1, heads, rows, head_dim).permute(0, 2, 1, 3).reshape(1, rows, -1)
        )

        h = self.ffn_norm(x)
        for gate, up, down in zip(self.gate, self.up, self.down, strict=True):
            x = x + down(nn.functional.silu(gate(h)) * up(h))
        return x, k, v


class Layers(nn.Module):
    """A run of blocks: x, cos, sin, mask and each block's K and V cache in; x and each new K and V out."""

    def __init__(self, blocks: Mapping[int, Block], config: ModelConfig):
        super().__init__()
        self.blocks = nn.ModuleDict({f"layer{index}": block for index, block in blocks.items()})
        self.group = config.n_heads // config.n_kv_heads

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *caches: Tensor
    ) -> tuple[Tensor, ...]:
        return self.run(x, (cos, sin), mask, caches)

    def run(
        self, x: Tensor, tables: Sequence[Tensor], mask: Tensor, caches: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        mask = torch.cat([mask] * self.group) if self.group > 1 else mask
        new_kv = []
        for i, block in enumerate(self.blocks.values()):
            x, k, v = block(x, tables, mask, caches[2 * i], caches[2 * i + 1])
            new_kv += [k, v]
        return (x, *new_kv)


class LayersWithoutRope(Layers):
    """A backend drops an input that nothing reads, and would then take the others in the wrong places."""

    def forward(self, x: Tensor, mask: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.run(x, (), mask, caches)


class Run(NamedTuple):
    layers: nn.Module
    length: int
    takes_rope: bool = True


class Embedding(nn.Module):
    def __init__(self, table: Matrix, dtype: torch.dtype):
        super().__init__()
        self.table = Constant(table, dtype)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (nn.functional.embedding(tokens, self.table()),)


class Logits(nn.Module):
    """The final norm and the head. Its parts stay apart: a whole vocabulary exceeds the axis limit."""

    def __init__(
        self, head: Head, weights: Weights, rows: int, splitting: Splitting, dtype: torch.dtype
    ):
        super().__init__()
        config = weights.config
        self.norm = Norm(
            (1, rows, config.dim), config.norm_eps * weights.residual_scale**2, head.gain, dtype
        )
        self.whitening = (
            SplitLinear([head.whitening], splitting, dtype) if head.whitening else nn.Identity()
        )
        parts = _parts(head.blocks, splitting)
        self.parts = nn.ModuleList(Linear(part, dtype) for part in parts)
        self.widths = tuple(len(part) for part in parts)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        h = self.whitening(self.norm(x))
        return tuple(part(h) for part in self.parts)


class Body(nn.Module):
    """The pieces in a chain. They are the modules above, or what a backend lowered them to."""

    def __init__(self, embedding: nn.Module, runs: Sequence[Run]):
        super().__init__()
        self.embedding = embedding
        self.runs = nn.ModuleList(run.layers for run in runs)
        self.arguments = [(run.length, run.takes_rope) for run in runs]

    def forward(
        self, tokens: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *caches: Tensor
    ) -> tuple[Tensor, ...]:
        (x,) = self.embedding(tokens)
        new_kv: list[Tensor] = []
        for layers, (count, takes_rope) in zip(self.runs, self.arguments, strict=True):
            own = caches[len(new_kv) : len(new_kv) + 2 * count]
            x, *kv = layers(x, *((cos, sin) if takes_rope else ()), mask, *own)
            new_kv += kv
        return (x, *new_kv)


def describe(
    weights: Weights, rows: int, slots: int, dtype: str, widths: Sequence[int]
) -> Interface:
    from ane_llama.pte.released import in_current_format

    config = weights.config
    stored = {
        "format_version": 3,
        "config": config.to_json(),
        "seq_length": rows,
        "cache_size": slots,
        "dtype": dtype,
        "logit_parts": widths,
        "key_offsets": key_offsets(weights, DTYPES[dtype]),
    }
    return Interface.from_json(in_current_format(stored)).with_head_apart(config.dim)


class WideProducts(torch.overrides.TorchFunctionMode):
    """Multiply fp16 matrices in fp32 and round once, as the Neural Engine does. Most CPUs are very slow at fp16."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if (
            function in (nn.functional.linear, Tensor.matmul, Tensor.__matmul__)
            and args[0].dtype == torch.float16
        ):
            return function(*(None if arg is None else arg.float() for arg in args)).half()
        return function(*args, **kwargs or {})
