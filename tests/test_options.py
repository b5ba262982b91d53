"""Python arguments: NumPy's numbers work, and a wrong value's message names its option."""

import json
import math

import numpy as np
import pytest

import ane_llama
from ane_llama.exporting.options import ExportOptions


@pytest.fixture(scope="module")
def model(fp32_pte):
    return ane_llama.load(fp32_pte, engine="emulator", n_sinks=np.int32(4))


def test_numpy_numbers_work(model):
    plain = {
        "n_steps": 6,
        "seed": 1,
        "temperature": 0.5,
        "top_p": 0.75,
        "top_k": 9,
        "speculation": True,
    }
    assert model.generate(
        "a", **{name: np.array([value])[0] for name, value in plain.items()}
    ) == model.generate("a", **plain)
    manager = ane_llama.InputManager(model.signature, cache_size=np.int64(9))
    assert manager.prepare(np.array([5, 6]), np.array([-1, 0]))[0][0, :2].tolist() == [5, 6]
    options = ExportOptions(seq_length=np.int64(8), seed=np.uint8(3), backend=None)
    assert json.dumps([options.seq_length, options.seed, options.backend]) == '[8, 3, "coreml"]'


@pytest.mark.parametrize("value", [2.5, "3", True, [1], math.nan, math.inf])
@pytest.mark.parametrize("name", ["n_steps", "top_k", "seed", "max_seq_length"])
def test_a_count_must_be_a_whole_number(model, name, value):
    with pytest.raises(ane_llama.AneLlamaError, match=f"`{name}` must be a whole number"):
        model.stream("a", **{name: value})


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda model: model.stream(b"a"), "prompt"),
        (lambda model: model.stream("a", temperature="0"), "temperature"),
        (lambda model: model.stream("a", speculation="no"), "speculation"),
        (lambda model: ane_llama.load(None), "path"),
        (lambda model: ane_llama.load("m.pte", engine="eager"), "engine"),
        (lambda model: ane_llama.export(3), "checkpoint"),
        (lambda model: ane_llama.export("x", seq_length=8.5), "seq_length"),
        (lambda model: ane_llama.export("x", calibration=""), "calibration"),
        (lambda model: ane_llama.InputManager(model), "signature"),
        (lambda model: ane_llama.InputManager(model.signature, n_sinks=1.5), "n_sinks"),
    ],
)
def test_other_arguments(model, call, name):
    with pytest.raises(ane_llama.AneLlamaError, match=f"`{name}` must be"):
        call(model)
