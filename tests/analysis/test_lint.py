"""Each rule is tripped by a small program, and left alone by what is there by design."""

from dataclasses import replace

import numpy as np
import pytest
from coremltools.converters.mil.mil import get_new_symbol
from mil_programs import example_export, half, mb, quantized, random, types, write_pte

from ane_llama.coreml.lint import lint
from ane_llama.coreml.program import read_program

ROWS, IDS = half(32, 32), mb.TensorSpec((32,), types.int32)


def counts(program):
    return {finding.rule: finding.count for finding in lint(program)}


def guarded_norm(x):
    x = mb.real_div(x=x, y=mb.reduce_max(x=mb.abs(x=x), axes=[-1], keep_dims=True))
    return mb.reduce_mean(x=mb.square(x=x), axes=[-1], keep_dims=True)


def plain_norms(x):
    squares = [
        mb.square(x=x),
        mb.mul(x=x, y=x),
        mb.pow(x=x, y=np.float16(2)),
        mb.pow(x=x, y=np.float16(0.5)),
    ]
    return [
        mb.reduce_sum_square(x=x, axes=[-1]),
        *(mb.reduce_mean(x=s, axes=[-1]) for s in squares),
    ]


def masks(x):
    return [
        mb.softmax(x=mb.add(x=x, y=np.full(32, value, np.float16))) for value in (-np.inf, -30000)
    ]


def lookup(ids):
    return mb.gather(x=quantized(16400, 32, blocks=2)[0], indices=mb.add(x=ids, y=1))


CASES = [
    ({}, lambda x: guarded_norm(mb.linear(x=x, weight=quantized(32, 32)[0])), [ROWS]),
    ({}, lookup, [IDS]),
    ({}, lambda x: mb.abs(x=x), [half(1, 16384)]),
    ({"fp32": 1}, lambda x: mb.abs(x=x), [mb.TensorSpec((32,))]),
    ({"integer-ops": 2}, lambda ids: mb.linear(x=lookup(ids), weight=random(32, 32)), [IDS]),
    ({"rank-5": 1}, lambda x: mb.reshape(x=x, shape=[2, 2, 2, 4, 32]), [ROWS]),
    ({"long-axis": 1}, lambda x: mb.tile(x=x, reps=[1, 513]), [ROWS]),
    ({"unaligned-axis": 1}, lambda x: mb.reshape(x=x, shape=[64, 16]), [ROWS]),
    ({"dynamic-shape": 1}, lambda x: mb.abs(x=x), [half(get_new_symbol(), 32)]),
    (
        {"blockwise-weights": 1},
        lambda x: mb.linear(x=x, weight=quantized(32, 32, blocks=2)[0]),
        [ROWS],
    ),
    (
        {"fused-attention": 1},
        lambda x: mb.scaled_dot_product_attention(query=x, key=x, value=x),
        [half(1, 4, 32)],
    ),
    ({"infinite-mask": 1}, masks, [ROWS]),
    ({"unguarded-norm": 4}, plain_norms, [ROWS]),
    (
        {"state": 1},
        lambda x, cache: mb.add(x=x, y=mb.read_state(input=cache)),
        [ROWS, mb.StateTensorSpec((32, 32), types.fp16)],
    ),
]


@pytest.mark.parametrize(
    ("expected", "build", "specs"), CASES, ids=["".join(c[0]) or "clean" for c in CASES]
)
def test_rules_on_ops(tmp_path, expected, build, specs):
    program = read_program(write_pte(tmp_path / "m.pte", build, *specs))
    assert counts(program) == expected
    if "blockwise-weights" in expected:
        assert "on the CPU" in lint(program)[0].message


def test_rules_on_pieces(tmp_path):
    program = read_program(write_pte(tmp_path / "m.pte", lambda x: mb.abs(x=x), ROWS))

    def changed(**fields):
        return counts(replace(program, pieces=(replace(program.pieces[0], **fields),)))

    assert changed(nbytes=10**9) == {}
    assert changed(nbytes=10**9 + 1) == {"large-piece": 1}
    assert changed(function="decode") == {"shared-weights": 1}
    assert changed(compile_specs={}) == {"compute-units": 1}
    assert changed(files={}, ops=()) == {"compiled-model": 1}


def test_finds_the_faults_of_executorchs_example():
    found = counts(read_program(example_export("--coreml-quantize", "c4w")[0]))
    assert (found["fused-attention"], found["unguarded-norm"]) == (1, 3)
    assert {"rank-5", "integer-ops", "computed-shape"} <= found.keys()
    assert not {"fp32", "blockwise-weights"} & found.keys()
