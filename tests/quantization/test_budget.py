"""Which matrices get which bits, and that the file then fits."""

import itertools
import random
import re

import pytest
from conftest import SMALL, all_pieces
from references import hf_logits, kl, random_ids

import ane_llama
from ane_llama.quantization.budget import Step, choose, listed
from ane_llama.quantization.scheme import Scheme

BITS = (3, 4, 6)


def ladder(size, cost):
    schemes = [Scheme(bits, tabled=True) for bits in BITS] + [Scheme(8)]
    return [
        Step(high, size * (high.bits - low.bits), cost * (low.error - high.error))
        for low, high in itertools.pairwise(schemes)
    ]


def totals(ladders, heights):
    steps = [step for name in ladders for step in ladders[name][: heights[name]]]
    return sum(step.price for step in steps), sum(step.gain for step in steps)


@pytest.mark.parametrize("seed", range(5))
def test_no_choice_gains_more_than_one_step_over_ours(seed):
    rng = random.Random(seed)
    ladders = {name: ladder(rng.randint(1, 9), 10 ** rng.uniform(0, 3)) for name in "abcde"}
    spare = rng.randint(5, 80)
    chosen = choose(ladders, spare)
    heights = {
        name: [None, *(step.scheme for step in steps)].index(chosen.get(name))
        for name, steps in ladders.items()
    }
    price, gain = totals(ladders, heights)
    every = (
        dict(zip(ladders, each, strict=True)) for each in itertools.product(range(4), repeat=5)
    )
    best = max(gain for cost, gain in (totals(ladders, each) for each in every) if cost <= spare)
    left_out = [steps[heights[name]] for name, steps in ladders.items() if heights[name] < 3]
    assert price <= spare and all(step.price > spare - price for step in left_out)
    assert best <= gain + max((step.gain for step in left_out), default=0) + 1e-9


def test_matrices_are_listed_in_runs():
    names = ["layers.2.down", "layers.3.down", "layers.3.v", "layers.11.down", "head.0"]
    assert listed(names) == "down of layers 2-3, 11; v of layer 3; block 0 of the head"


def test_tables_fit_a_size_that_integers_cannot(cli, refused, tiny, tmp_path):
    path, ids = tmp_path / "m.pte", random_ids(40)
    flags = ("export", "-c", tiny.folder, "-n", path, "--calibration_tokens", 512)

    def refusal(form):
        message = refused(*flags, "--coreml-quantize", form, "--max_size", 0.01)
        return float(re.search(r"smallest possible is ([\d.]+) MB", message)[1]), message

    (in_4_bits, message), (in_3_bits, _) = refusal("c4w"), refusal("lut4")
    assert "lut3" in message and in_3_bits < in_4_bits

    losses = []
    for size, kinds in ((in_3_bits, {"uint3"}), (in_4_bits + 0.03, {"uint4", "uint6"})):
        options = {"coreml_quantize": "lut3", "calibration_tokens": 512, "max_size": size}
        ane_llama.export(tiny.folder, path, **options, **SMALL)
        stored = [op.inputs for piece in all_pieces(path) for op in piece.ops if op.is_weight]
        assert kinds <= {inputs["indices"][0].dtype for inputs in stored if "indices" in inputs}
        assert path.stat().st_size <= size * 1e6
        losses.append(
            kl(
                hf_logits(tiny.model, ids),
                ane_llama.load(path, engine="emulator").session.logits(ids),
            )
        )
    assert losses[1] < 0.5 * losses[0] < 0.15
