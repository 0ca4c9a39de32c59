"""Special functions of statistics, as series that hold to float32's precision."""

import math
from collections.abc import Sequence

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Value, elementwise, where
from pumice.pytorch.translate.operators.arithmetic import exp, log, rounded, sqrt, tan
from pumice.pytorch.translate.registry import aten, translates

_SHIFT = 6
"""Steps of the recurrence that take an argument to where Stirling's series is accurate."""


def _single(x: Value) -> Value:
    if x.dtype is not DType.FLOAT32:
        raise UnsupportedError("its GPU form is only as precise as float32")
    return x


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@translates(aten.erfc.default, promote=True)
def erfc(x: Value) -> Value:
    fraction = _single(x)
    for step in range(24, 0, -1):  # Laplace's continued fraction, where 1 - erf(x) would cancel
        fraction = x + step / 2 / fraction
    return where(x > 1.5, exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - elementwise(Scalar.ERF, x))


@translates(aten.erfinv.default, promote=True)
def inverse_erf(y: Value) -> Value:
    size = abs(_single(y))
    logarithm = elementwise(Scalar.LOG1P, -size) + elementwise(Scalar.LOG1P, size)
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    x = sqrt(-logarithm / 0.147 / (sqrt(middle * middle - logarithm / 0.147) + middle))  # Winitzki's estimate
    for _ in range(2):
        excess = where(size < 0.9, elementwise(Scalar.ERF, x) - size, 1 - size - erfc(x))
        step = excess * exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    x = where(size.eq(1), math.inf, x)
    return where(elementwise(Scalar.SIGN_BIT, y), -x, x)


@translates(aten.lgamma.default, promote=True)
def log_gamma(x: Value) -> Value:
    mirrored = where(_single(x) < 0, 1 - x, x)
    small = mirrored < _SHIFT
    z = where(small, mirrored + _SHIFT, mirrored)
    stirling = (
        (z - 0.5) * (log(z) - 1)
        + (math.log(2 * math.pi) - 1) / 2
        + _series(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260]) / z
    )
    direct = stirling - where(
        small, log(math.prod((mirrored + n for n in range(1, _SHIFT)), start=mirrored)), 0
    )
    sine = abs(elementwise(Scalar.SIN, (x - rounded(Scalar.ROUND, x)) * math.pi))
    return where(abs(x).eq(math.inf), math.inf, where(x < 0, math.log(math.pi) - log(sine) - direct, direct))


@translates(aten.digamma.default, promote=True)
def digamma(x: Value) -> Value:
    mirrored = where(_single(x) < 0, 1 - x, x)
    z = mirrored + _SHIFT
    direct = log(z) - 0.5 / z - _series(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252])
    for step in range(_SHIFT):
        direct = direct - 1 / (mirrored + step if step else mirrored)
    fraction = x - rounded(Scalar.ROUND, x)
    return where(x < 0, where(fraction.eq(0), math.nan, direct - math.pi / tan(fraction * math.pi)), direct)
