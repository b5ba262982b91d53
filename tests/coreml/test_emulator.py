"""The emulator on whole files: another exporter's, overflows, the input contract and bad files."""

import numpy as np
import pytest
import torch
from mil_programs import example_export, half, mb, random, types, write_pte

from ane_llama.coreml.emulator import Emulator
from ane_llama.coreml.program import read_program
from ane_llama.errors import AneLlamaError, NumericalError


@pytest.mark.parametrize("flags", [(), ("--coreml-quantize", "c4w")])
def test_agrees_with_the_eager_model_of_executorchs_example(flags):
    path, module = example_export(*flags)
    mask = torch.full((8, 32), -30000.0).triu(25).half()
    caches = [torch.from_numpy(random(1, 1, 2, 24, 16, seed=seed)) for seed in (1, 2)]
    inputs = [torch.arange(8)[None] * 11, torch.tensor([5]), torch.tensor([7]), *caches, mask]
    with torch.no_grad():
        expected = module(*inputs)
    torch.testing.assert_close(Emulator(path)(inputs), list(expected), atol=5e-3, rtol=5e-3)


@pytest.fixture(scope="module")
def fragile_path(tmp_path_factory):
    def build(square, product, sliced, divided, mask):
        return (
            mb.square(x=mb.abs(x=square, name="layer11_abs")),
            mb.linear(x=product, weight=np.ones((1, 4), np.float16), name="layer12_linear"),
            mb.slice_by_index(x=sliced, begin=[0, 2], end=[2, 4]),
            mb.split(x=divided, num_splits=2, axis=-1)[0],
            mb.softmax(x=mb.add(x=mask, y=np.float16(1))),
        )

    return write_pte(
        tmp_path_factory.mktemp("fragile") / "m.pte", build, *(half(2, 4) for _ in range(5))
    )


def with_row(index, row):
    inputs = [torch.zeros(2, 4).half() for _ in range(5)]
    inputs[index][0] = torch.tensor(row)
    return inputs


@pytest.mark.parametrize(
    ("index", "fine", "too_big", "message"),
    [
        (0, [255, 0, 0, 0], [256, 0, 0, 0], "square .* layer 11 .*inf in fp16"),
        (1, [-8188] * 4, [-8192] * 4, "linear `layer12_linear` in layer 12 .*32768 or more"),
        (2, [9000, 0, 4094, 0], [0, 0, 0, -4096], "slice_by_index .*above 4094"),
        (3, [9000, 0, 4094, 0], [0, 0, 4096, 0], "split .*above 4094"),
    ],
)
def test_overflow_names_its_op_layer_and_ceiling(fragile_path, index, fine, too_big, message):
    model = Emulator(fragile_path)
    assert all(result.isfinite().all() for result in model(with_row(index, fine)))
    with pytest.raises(NumericalError, match=message):
        model(with_row(index, too_big))


def test_an_infinite_mask_is_no_overflow(fragile_path):
    results = Emulator(fragile_path)(with_row(4, [0, 0, -np.inf, -np.inf]))
    assert results[4][0].tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], "takes 5 inputs but got 4"),
        ([np.zeros((2, 4), np.float16)], "Input 4 is a ndarray"),
        ([torch.nn.Parameter(torch.zeros(2, 4).half())], "Input 4 is a Parameter"),
        ([torch.zeros(2, 4)], "torch.float32.*torch.float16"),
        ([torch.zeros(1, 4).half()], r"\(1, 4\).*\(2, 4\)"),
        ([torch.zeros(4, 2).half().T], "not contiguous"),
    ],
)
def test_inputs_must_meet_the_runtimes_contract(fragile_path, last, message):
    with pytest.raises(AneLlamaError, match=message):
        Emulator(fragile_path)(with_row(0, [0] * 4)[:4] + last)


def test_the_warm_up_finds_a_norm_that_divides_zero_by_zero(tmp_path):
    path = write_pte(tmp_path / "m.pte", lambda x: mb.real_div(x=x, y=mb.reduce_max(x=x)), half(4))
    with pytest.raises(NumericalError, match=r"warm-up.*real_div .* in piece 0"):
        Emulator(path)


def test_what_cannot_be_emulated_is_refused_at_load(tmp_path):
    with pytest.raises(AneLlamaError, match=r"lacks \(cumsum\)"):
        Emulator(write_pte(tmp_path / "a.pte", lambda x: mb.cumsum(x=x), half(4)))
    with pytest.raises(AneLlamaError, match=r"outside Core ML \(aten::sort\)"):
        Emulator(
            write_pte(tmp_path / "b.pte", lambda x: mb.abs(x=x), half(4), host_op="aten::sort")
        )


@pytest.mark.parametrize("storage", [{}, {"segments": False}, {"shared": True}])
def test_lookup_in_each_kind_of_storage(tmp_path, storage):
    def build(ids):
        return mb.gather(x=random(5, 4), indices=ids)

    model = Emulator(
        write_pte(tmp_path / "m.pte", build, mb.TensorSpec((2,), types.int32), **storage)
    )
    np.testing.assert_array_equal(
        model([torch.tensor([4, 1]).int()])[0].numpy(), random(5, 4)[[4, 1]]
    )
    with pytest.raises(AneLlamaError, match="index 5 is outside a table of 5 rows"):
        model([torch.tensor([5, 1]).int()])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not a .pte"),
        (lambda data: data[:40], "damaged"),
        (lambda data: data[:-100], "damaged"),
        (lambda data: data.replace(b"inputNames", b"xxxxxxxxxx"), "damaged"),
        (lambda data: data.replace(b"Manifest.json"[::-1], b"../../../json"[::-1]), "damaged"),
        (lambda data: data.replace(b"CoreMLBackend", b"VulkanBackend"), "no Core ML model"),
    ],
)
def test_bad_files_are_explained(fragile_path, tmp_path, spoil, message):
    (tmp_path / "m.pte").write_bytes(spoil(fragile_path.read_bytes()))
    with pytest.raises(AneLlamaError, match=message):
        read_program(tmp_path / "m.pte")


def test_a_missing_file_is_explained(tmp_path):
    with pytest.raises(AneLlamaError, match="Cannot read"):
        read_program(tmp_path / "m.pte")
