"""Python's arithmetic on dynamic sizes and integer arguments gives Python's answers."""

import math
import pickle
import random

import pytest
import torch
from support.oracle import assert_same
from support.routes import by_dynamo, by_export

import pumice

pytestmark = pytest.mark.filterwarnings("error:Pumice runs")


def by_file(model, x, dynamic):
    return pickle.loads(pickle.dumps(by_export(model, x, dynamic)))


def beyond_32_bits(x):
    n, few = x.shape[0], x[:2]
    whole = few.long() + n * 2654435761, torch.full((2,), 5 - n * n), few.long() * (n * n * n // 7)
    return *whole, few / (n * (n - 1)) * 1e9, few * (5 - n**3), few < n * n, few * (1 / n**5) * 1e20


@pytest.mark.parametrize("route", [by_export, by_file, by_dynamo])
def test_products_of_sizes_beyond_32_bits(route):
    compiled = route(beyond_32_bits, torch.ones(200), True)
    for length in 200, 65_536, 70_001:
        assert_same(compiled(torch.ones(length)), beyond_32_bits(torch.ones(length)), atol=0)


def test_a_product_of_sizes_survives_half_precision():
    def model(x):
        return x @ torch.eye(4) / (x.shape[0] * x.shape[0]) * 1e6

    sizes = [{0: torch.export.Dim.AUTO}]
    compiled = pumice.compile(model, (torch.ones(200, 4),), dynamic_shapes=sizes, precision="fp16")
    for rows in 200, 70_001:
        assert_same(compiled(torch.ones(rows, 4)), model(torch.ones(rows, 4)), rtol=2e-3, atol=0)


def test_a_range_of_floats_whose_whole_bounds_are_beyond_32_bits():
    def model(x):
        return x + torch.arange(0, 4 * 10**9, 10**9, dtype=x.dtype)

    assert_same(by_export(model, torch.ones(4), False)(torch.ones(4)), model(torch.ones(4)))


def test_a_bound_on_a_size_from_the_data_that_is_beyond_64_bits():
    def model(x):
        return ((x > 0).nonzero() > 0).nonzero()

    assert_same(by_export(model, torch.ones(10, 3), True)(torch.ones(19, 3)), model(torch.ones(19, 3)))


def cancelling(x):
    n, few = x.shape[0], x[:2]
    return few / (1 - 0.9999**n), few * ((n + 1) / n - 1), few * (n / 7 - n // 7), few * (1 + 1 / n) ** n


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.parametrize("has_float64", [True, False])
def test_floats_that_need_float64_on_the_way(route, has_float64, restrict):
    if not has_float64:
        restrict(float64=False)
    compiled = route(cancelling, torch.ones(5), True)
    for length in 3, 100_003:
        assert_same(compiled(torch.ones(length)), cancelling(torch.ones(length)), rtol=1e-5, atol=0)


def floats_as_integers(x):
    n = x.shape[0]
    numbers = n * 1000.5, torch.sym_float(n) // 0.7 * 1001, round(n / 7, 2) * 1e5
    return [torch.full((2,), number, dtype=torch.int64) for number in numbers]


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.parametrize("has_float64", [True, False])
def test_a_float_that_becomes_an_integer_keeps_its_digits(route, has_float64, restrict):
    if not has_float64:
        restrict(float64=False)
    with pytest.warns(match="aten.full"):  # the GPU has no form of `round` or of `//` for floats
        compiled = route(floats_as_integers, torch.ones(200), True)
        for length in 200, 100_003:
            assert_same(compiled(torch.ones(length)), floats_as_integers(torch.ones(length)))


def test_an_integer_argument_keeps_its_digits_among_floats():
    def model(x, n):
        return x * math.cos(n * 0.37), x * (math.sqrt(n + 1) - math.sqrt(n))

    compiled, x = by_dynamo(model, None, True), torch.ones(2)
    for n in 3, 20_000_003:
        assert_same(compiled(x, n), model(x, n), atol=0)


FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} // b)", "({} % b)", "({} // 3)", "({} % 5)", "abs({})"),
    *("max({}, {})", "min({}, {})", "int({} / 4)", "int({} / b)", "math.ceil({} / b)", "math.floor({} / b)"),
]


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["a", "a", "a", "b", "-1", "7"])
    return rng.choice(FORMS).format(*(random_expression(rng, rng.randrange(depth)) for _ in range(2)))


@pytest.mark.parametrize("seed", range(3))
def test_integer_arguments_of_either_sign(seed):
    rng = random.Random(seed)
    texts = [random_expression(rng, 3) for _ in range(10)] + [
        x.format("(a * b - 1)", "a") for x in FORMS[seed::3]
    ]
    model = eval(f"lambda x, a, b: [{', '.join(f'x + {text}' for text in texts)}]", {"math": math})
    compiled, x = by_dynamo(model, None, True), torch.zeros(2, dtype=torch.int64)
    for a, b in (9, 4), (-7, 3), (7, -3), (-9, -4), (100_003, -7):
        got, want = ([y[0].item() for y in f(x, a, b)] for f in (compiled, model))
        assert dict(zip(texts, got, strict=True)) == dict(zip(texts, want, strict=True)), (a, b)
