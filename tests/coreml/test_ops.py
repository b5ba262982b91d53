"""Each emulated op against coremltools' own value inference, or against numpy."""

import coremltools as ct
import numpy as np
import pytest
import torch
from mil_programs import half, mb, quantized, random, types, write_pte

from ane_llama.coreml import emulator
from ane_llama.coreml.emulator import Emulator
from ane_llama.coreml.ops import OPS

X, Y = random(2, 3, 8), np.abs(random(2, 3, 8, seed=1)) + np.float16(0.5)
UNARY = ["abs", "exp", "identity", "relu", "sigmoid", "square", "tanh", "softmax"]
BINARY = ["add", "sub", "mul", "maximum", "minimum"]
COMPARISONS = ["equal", "greater", "greater_equal", "less", "less_equal"]
REDUCTIONS = ["reduce_max", "reduce_mean", "reduce_sum", "reduce_l2_norm"]


def every_op(x, y):
    """Given constants the builder computes each result. Given inputs, the emulator does."""
    dtype = types.nptype_from_builtin(x.dtype)
    weight, bias = random(5, 8).astype(dtype), random(5).astype(dtype)
    wide = mb.expand_dims(x=x, axes=[-1, 1])
    return [
        *(getattr(mb, name)(x=x) for name in UNARY),
        *(getattr(mb, name)(x=x, y=y) for name in BINARY),
        *(
            mb.select(cond=getattr(mb, name)(x=x, y=mb.minimum(x=x, y=y)), a=x, b=y)
            for name in COMPARISONS
        ),
        *(getattr(mb, name)(x=x, axes=[-1], keep_dims=True) for name in REDUCTIONS),
        mb.reduce_sum(x=x, axes=[0, 1]),
        mb.softmax(x=x, axis=1),
        mb.sqrt(x=y),
        mb.real_div(x=x, y=mb.maximum(x=y, y=dtype(0.25))),
        mb.rsqrt(x=y, epsilon=dtype(0.25)),
        mb.pow(x=y, y=x),
        mb.clip(x=x, alpha=dtype(-0.5), beta=dtype(0.25)),
        mb.layer_norm(x=x, axes=[-1], gamma=weight[0], beta=weight[1], epsilon=dtype(0.125)),
        mb.linear(x=x, weight=weight, bias=bias),
        mb.matmul(x=x, y=y, transpose_y=True),
        mb.matmul(x=x, y=y, transpose_x=True),
        mb.concat(values=[x, y], axis=1),
        mb.stack(values=[x, y], axis=-1),
        *mb.split(x=x, num_splits=2, axis=-1),
        *mb.split(x=x, split_sizes=[1, 2], axis=1),
        mb.slice_by_index(
            x=x, begin=[1, 0, 1], end=[0, -1, 8], stride=[1, 1, 2], end_mask=[True, False, False]
        ),
        mb.slice_by_index(
            x=x,
            begin=[1, 2, 0],
            end=[2, 3, 4],
            begin_mask=[False, True, False],
            squeeze_mask=[True, False, False],
        ),
        mb.reshape(x=x, shape=[-1, 4]),
        mb.transpose(x=x, perm=[2, 0, 1]),
        mb.tile(x=x, reps=[1, 2, 3]),
        wide,
        mb.squeeze(x=wide, axes=[1]),
        mb.squeeze(x=wide),
        mb.gather(x=x, indices=np.array([[2, 0]], np.int32), axis=1),
        mb.cast(x=x, dtype="int32"),
        mb.shape(x=x),
        mb.scaled_dot_product_attention(
            query=x, key=y, value=x, attn_mask=random(3, 3).astype(dtype)
        ),
        # The builder computes no value for silu, and ignores `interleave`.
        mb.silu(x=x),
        mb.concat(values=[x, y], axis=-1, interleave=True),
    ]


def test_every_op_agrees_with_coremltools(tmp_path):
    expected = []

    @mb.program(input_specs=[half(1)], opset_version=ct.target.iOS18)
    def fold(unused):
        x, y = (mb.const(val=array.astype(np.float32)) for array in (X, Y))
        expected.extend((var.op.op_type, var.val) for var in every_op(x, y)[:-2])
        return unused

    expected.append(("silu", X / (1 + np.exp(-X.astype(np.float32)))))
    expected.append(("interleave", np.stack([X, Y], -1).reshape(2, 3, 16)))
    model = Emulator(write_pte(tmp_path / "m.pte", every_op, half(*X.shape), half(*Y.shape)))
    results = model([torch.from_numpy(X), torch.from_numpy(Y)])
    for result, (name, value) in zip(results, expected, strict=True):
        assert result.shape == value.shape, name
        np.testing.assert_allclose(result.numpy(), value, rtol=1e-3, atol=1e-5, err_msg=name)
    assert OPS.keys() - {op.type for op in model.program.pieces[0].ops} == {
        "constexpr_blockwise_shift_scale",
        "constexpr_lut_to_dense",
    }


@pytest.mark.parametrize("bits", [4, 6])
@pytest.mark.parametrize("tables", [1, 2])
def test_lookup_tables_expand_as_coremltools_does(tmp_path, bits, tables):
    dtype = types.nptype_from_builtin(types.string_to_builtin(f"uint{bits}"))
    indices = np.random.default_rng(0).integers(2**bits, size=(8, 32)).astype(dtype)
    lut, expected = random(tables, 1, 2**bits, 1), []

    def build(x):
        weight = mb.constexpr_lut_to_dense(indices=indices, lut=lut)
        expected.append(weight.op.materialized_val_inference())
        return mb.linear(x=x, weight=weight)

    (result,) = Emulator(write_pte(tmp_path / "m.pte", build, half(32, 32)))([torch.eye(32).half()])
    np.testing.assert_array_equal(result.numpy().T, expected[0])


@pytest.mark.parametrize("budget", [0, 4 * 8 * 32, 10**9])
def test_quantized_weights_expand_exactly_whether_at_load_or_per_call(
    tmp_path, monkeypatch, budget
):
    expected = []

    def build(x):
        weights = [quantized(8, 32, blocks, bits) for blocks in (1, 4) for bits in (4, 8)]
        data, offset = np.arange(256, dtype=np.uint8).reshape(8, 32), np.full((8, 1), 100, np.uint8)
        shifted = mb.constexpr_blockwise_shift_scale(data=data, scale=random(8, 1), offset=offset)
        weights.append((shifted, (data.astype(np.float16) - 100) * random(8, 1)))
        weights.append((random(8, 32), random(8, 32)))
        expected.extend(expanded for _, expanded in weights)
        return [mb.linear(x=x, weight=weight) for weight, _ in weights]

    monkeypatch.setattr(emulator, "EXPANDED_BYTES", budget)
    results = Emulator(write_pte(tmp_path / "m.pte", build, half(32, 32)))([torch.eye(32).half()])
    for result, weight in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy().T, weight)


def test_each_result_is_rounded_but_sums_are_wide(tmp_path):
    def build(x):
        big = np.float16(2048)
        ones = np.ones((1, 4096), np.float16)
        return mb.sub(x=mb.add(x=x, y=big), y=big), mb.linear(x=x, weight=ones)

    model = Emulator(write_pte(tmp_path / "m.pte", build, half(1, 4096)))
    rounded, total = model([torch.ones(1, 4096).half()])
    assert rounded.eq(0).all()
    assert total.item() == 4096
