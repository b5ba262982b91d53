import pytest
import torch

from ane_llama.model.products import linear, product


@pytest.mark.parametrize("size", [5, 130])
def test_products_and_gradients_equal_float64s_in_any_layout(size):
    generator = torch.Generator().manual_seed(0)
    x, weight, at_output = (torch.randn(3, 200, 200, generator=generator) / 10)[:, :size, :140]
    for own in (weight, weight.contiguous(), weight.T.contiguous().T):
        rows = x[None].clone().requires_grad_()
        y = linear(rows, own, bias=at_output[:, 0])
        expected = x.double() @ weight.double().T + at_output[:, 0]
        torch.testing.assert_close(y[0], expected.float())
        (gradient,) = torch.autograd.grad(y, rows, at_output[None, :, :size])
        torch.testing.assert_close(gradient[0], at_output[:, :size] @ weight)
    torch.testing.assert_close(product(x.T, weight), (x.double().T @ weight.double()).float())
