"""The statistics that steer rounding, against their definitions in float64."""

import pytest
import torch

from ane_llama.model.input_rotation import InputRotation
from ane_llama.quantization.emphasis import FIRST_TOKEN_FLOOR, measured_emphasis
from ane_llama.quantization.gptq import HessianFactor
from ane_llama.quantization.moments import MomentSum


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def moment_of(x, emphasis):
    total = MomentSum(x.shape[-1], x.device)
    for chunk in zip(x.split(4), emphasis.split(4), strict=True):
        total.add(*chunk)
    return total.finish()


def multiplied_out(factor):
    ordered = factor.carry.double().T * factor.costs @ factor.carry.double()
    back = factor.order.argsort()
    return ordered[back][:, back]


def correlation_error(found, expected):
    sizes = expected.diagonal().sqrt()
    return ((found - expected) / sizes / sizes[:, None]).abs().max()


@pytest.mark.parametrize("width", [100, 1100], ids=["floats", "integers on x86"])
def test_a_moment_is_the_weighted_sum_of_outer_products(width):
    x, emphasis = normal(6, 150, width) * torch.logspace(-2, 2, width), torch.ones(6, 150)
    x[:, 0, :3] = 1e4
    # Runs of the largest code would saturate a sum in 16 bits.
    x[:, 1:, 7] = x[:, 1:, 8] = 5
    emphasis[:, 0], emphasis[2, 70] = 0.05, 40
    expected = torch.einsum("sti,st,stj->ij", x.double(), emphasis.double(), x.double())
    moment = moment_of(x, emphasis)
    assert correlation_error(moment.inputs, expected) < 0.005
    plain = x[emphasis == 1].square().sum(0)
    torch.testing.assert_close(moment.energies, plain, rtol=0.005, atol=0)


def test_a_factor_of_several_panels_multiplies_out_to_its_moment():
    x = normal(1500, 1100) * torch.logspace(0, -1, 1100)
    moment = x.T @ x
    factor = HessianFactor.of(moment.clone(), 0.5)
    assert torch.equal(factor.carry, factor.carry.tril()) and (factor.carry.diagonal() == 1).all()
    assert correlation_error(multiplied_out(factor), moment + 0.5 * torch.eye(1100)) < 1e-4


def test_a_rotated_hessian_gives_an_error_the_same_loss():
    moment = moment_of(normal(8, 100, 256) * torch.logspace(0, 1, 256), torch.ones(8, 100))
    rotation, errors = InputRotation.of(normal(256, seed=1).exp()), normal(5, 256, seed=2)

    def losses(rows, hessian):
        return (rows.double() @ multiplied_out(hessian) * rows).sum(1)

    rotated = losses(rotation.undone(errors), moment.hessian(rotation))
    torch.testing.assert_close(rotated, losses(errors, moment.hessian()), rtol=0.01, atol=0)


def test_only_sinks_and_first_tokens_are_emphasized():
    values, keys = normal(4, 64, 200).sign(), normal(4, 64, 200, seed=1).sign()
    values[:, 0], keys[:, 0] = 3, 0
    values[1, 20], keys[2, 30] = 10, 2
    expected = torch.ones(4, 64)
    expected[:, 0], expected[1, 20] = 9, 100
    torch.testing.assert_close(measured_emphasis([values, keys]), expected, rtol=0.02, atol=0)
    assert (measured_emphasis([keys])[:, 0] == FIRST_TOKEN_FLOOR).all()


def test_the_products_shapes_do_not_follow_the_emphasis(monkeypatch):
    """oneDNN keeps a kernel for each shape, so memory would grow with every layer."""

    def shapes(emphasized):
        seen, emphasis = set(), torch.ones(4, 150)
        emphasis[:, :emphasized] = 40

        def spy(x, weight):
            seen.add((x.shape, weight.shape))
            return x @ weight.T

        monkeypatch.setattr("ane_llama.quantization.moments.linear", spy)
        moment_of(normal(4, 150, 100), emphasis)
        return seen

    assert shapes(1) == shapes(7) == shapes(50) != set()
