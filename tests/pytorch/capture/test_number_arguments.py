"""Numbers whose value changes what an operator does: an exponent, or the factor of a bias."""

import pytest
import torch
from support.oracle import assert_same
from support.routes import agrees, by_dynamo, by_export, on_vk


@pytest.mark.filterwarnings("ignore:Pumice runs")
@pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])
def test_integers_to_a_negative_power_raise(route):
    with pytest.raises(RuntimeError, match="Integers to negative integer powers"):
        route(lambda x: x**-2, torch.arange(3), False)(torch.arange(3))


@pytest.mark.filterwarnings("error:Pumice runs")
@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_integers_to_the_power_of_a_dynamic_size(route):
    compiled = route(lambda x: x ** (6 - x.shape[0]), torch.arange(3), True)
    assert compiled(torch.arange(4)).tolist() == [0, 1, 4, 9]
    with pytest.raises(RuntimeError, match="assert"):
        compiled(torch.arange(8))


@pytest.mark.filterwarnings("error:Pumice runs")
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.t() ** (x.shape[0] - 3),
        lambda x: x ** (2 / x.shape[0]),
        lambda x: (x.shape[0] - 3) ** x.t(),
        lambda x: x.sum().to(torch.int8) ** (x.shape[0] - 3),
    ],
)
def test_a_power_holds_for_the_sizes_that_make_it_one_two_or_a_half(model):
    compiled = by_export(model, torch.ones(5, 2), True)
    for rows in 4, 5, 6:
        x = torch.arange(2.0 * rows).view(rows, 2) / 16
        assert_same(compiled(x), model(x))


@pytest.mark.parametrize("route", [by_export, on_vk])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_beta_that_rounds_to_zero_drops_a_bias_that_is_not_finite(route, dtype):
    def model(x):
        bias = x * torch.nan
        products = [
            [
                torch.addmm(bias, x, x, beta=beta),
                torch.addmv(bias[0], x, x[0], beta=beta)[None],
                torch.addr(bias, x[0], x[1], beta=beta),
            ]
            for beta in (1e-50, 1e-30)
        ]
        return torch.stack(list(map(torch.cat, products)))

    agrees(route, False, model, lambda: torch.ones(3, 3, dtype=dtype))


@pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_is_rounded_to_half_for_a_remainder_or_as_a_base(route, dtype):
    def model(x):
        return torch.stack([x % 0.1, x.fmod(6.283), 1001.7 % x, 1e5**x, 1.003**x])

    agrees(route, False, model, lambda: torch.tensor([3, 0.1, -2, 44, 100, 1000], dtype=dtype))
