"""Drivers rewrite arithmetic whose operands they know, or can trace, in ways that change its result."""

import math
import operator

import pytest
import torch
from support.oracle import check

ORDERING = [operator.lt, operator.le, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul]
DIVIDING = [operator.floordiv, operator.mod, torch.fmod, lambda a, b: torch.div(a, b, rounding_mode="trunc")]


def against(functions, numbers):
    return lambda x: [torch.stack([function(x, number) for number in numbers]) for function in functions]


def on_tensors(function):
    return lambda x, number: function(x, x.new_full((), number))


def reflected(functions):
    return [lambda a, b, function=function: function(b, a) for function in functions]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
@pytest.mark.slow
def test_integers(dtype):
    low, high, bits = (getattr(torch.iinfo(dtype), name) for name in ("min", "max", "bits"))
    near = [
        sign * (2**power + step)
        for power in (0, 2, 6, 30, 31, 32, 62)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    x = torch.tensor(
        [value for value in (low + 1, high, 49, -98, *near) if low < value <= high or value == 0], dtype=dtype
    )
    numbers = [number for number in (1, -1, 4, -4, 49, -7, 2**32, high) if low <= number <= high]
    check(against(ORDERING + ARITHMETIC + DIVIDING + [torch.clamp_min, torch.clamp_max], numbers), x)
    check(against(reflected([operator.sub, operator.floordiv, operator.mod]), numbers), x[x != 0])
    check(against([operator.lshift, operator.rshift], [0, 1, bits // 2, bits - 1]), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.slow
def test_floats(dtype):
    sizes = torch.tensor([0, 0.375, 1, 3, 49, 147, 2**20 * 147, math.inf, math.nan], dtype=dtype)
    x, limits = torch.cat([sizes, -sizes]), [0.0, -0.0, 1.0, -1.0, 49.0, math.inf, -math.inf, math.nan]
    exact = ORDERING + ARITHMETIC + reflected([operator.sub]) + [torch.clamp_min, torch.clamp_max]
    check(against(exact, limits), x, rtol=0, atol=0)
    rounding = [torch.div, torch.atan2, torch.hypot]
    check(against([*map(on_tensors, rounding + reflected(rounding))], limits), x, rtol=1e-6, atol=0)
    check(against(DIVIDING, [0.0, 1.0, -1.0, 0.25, 3.0, -49.0]), x, rtol=0, atol=0)
    check(against([operator.pow], [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5]), x, rtol=1e-5, atol=0)


def test_nan_is_outside_every_range():
    def ranges(x):
        return [x * x >= 0, x.abs() >= 0, x.exp() >= 0, x.abs() > -1, -x.abs() <= 0, x.sigmoid() < 2]

    check(ranges, torch.tensor([-1.5, 0, math.inf, math.nan]))


def test_sums_keep_their_order():
    def sums(x, y):
        total = x + y
        return x + 12582912.0 - 12582912.0, x + 1e30 - 1e30, (total - x) - y, (x - y) + y, x + -x

    x = torch.tensor([0.375, -1.7, 100.5, 2.0**40, math.inf, math.nan])
    check(sums, x[:, None], x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_an_integer_is_rounded_on_its_way_through_float32(dtype):
    x = torch.tensor([7, 2**24 + 1, -(2**24) - 3, 2**30 + 1], dtype=dtype)
    check(lambda x: x.float().long(), x)
    check(lambda x: x.float().double(), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_zeros_keep_their_signs(dtype):
    x = torch.tensor([0.0, -0.0, 0.25, -0.25, 3, -3], dtype=dtype)
    functions = [*ARITHMETIC, torch.div, operator.floordiv, torch.fmod, *reflected([operator.sub, torch.div])]
    results = against([*map(on_tensors, functions)], [0.0, -0.0, 1.0, -3.0])
    check(lambda x: [*(y.signbit() | y.isnan() for y in results(x)), (x * 0).signbit(), x * 2], x)
