"""Special functions of statistics, as series that hold to float32's precision."""

import math
from functools import partial

import numpy as np
import torch

from pumice.ir import DType, Operand, Scalar, Value, as_value, build, elementwise, where
from pumice.pytorch.translate.operators.approximation import fitted, on_half_line, series, single, special
from pumice.pytorch.translate.operators.arithmetic import clamp, exp, log, log1p, rounded, sin, sqrt, tan
from pumice.pytorch.translate.registry import aten, translates

_SHIFT = 6
"""Steps of the recurrence that take an argument to where Stirling's series is accurate."""
_STIRLING = (1 / 12, -1 / 360, 1 / 1260)
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160)
"""Each of the even ones, divided by the factorial of its number."""
_NEGLIGIBLE = 18
"""The exponential of its negative is below float32's rounding."""


@translates(aten.erfc.default, promote=True)
def erfc(x: Value) -> Value:
    fraction = single(x)
    for step in range(24, 0, -1):  # Laplace's continued fraction, where 1 - erf(x) would cancel
        fraction = x + step / 2 / fraction
    return where(x > 1.5, exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - elementwise(Scalar.ERF, x))


@translates(aten.erfinv.default, promote=True)
def inverse_erf(y: Value) -> Value:
    size = abs(single(y))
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
    mirrored = where(single(x) < 0, 1 - x, x)
    small = mirrored < _SHIFT
    z = where(small, mirrored + _SHIFT, mirrored)
    stirling = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series(1 / (z * z), _STIRLING) / z
    direct = stirling - where(
        small, log(math.prod((mirrored + n for n in range(1, _SHIFT)), start=mirrored)), 0
    )
    sine = abs(elementwise(Scalar.SIN, (x - rounded(Scalar.ROUND, x)) * math.pi))
    is_pole = abs(x).eq(math.inf) | ((x < 0) & sine.eq(0))
    return where(is_pole, math.inf, where(x < 0, math.log(math.pi) - log(sine) - direct, direct))


@translates(aten.digamma.default, promote=True)
def digamma(x: Value) -> Value:
    mirrored = where(single(x) < 0, 1 - x, x)
    z = mirrored + _SHIFT
    direct = log(z) - 0.5 / z - series(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252])
    for step in range(_SHIFT):
        direct = direct - 1 / (mirrored + step if step else mirrored)
    fraction = x - rounded(Scalar.ROUND, x)
    return where(x < 0, where(fraction.eq(0), math.nan, direct - math.pi / tan(fraction * math.pi)), direct)


@special(aten.special_erfcx.default)
def scaled_erfc(x: Value) -> Value:
    tail = on_half_line(lambda y: torch.special.erfcx(y) * (1 + y), abs(x), 2, 12) / (1 + abs(x))
    return where(x < 0, exp(x * x) * 2 - tail, tail)


@special(aten.special_log_ndtr.default)
def log_normal_cdf(x: Value) -> Value:
    scaled, exponent = scaled_erfc(abs(x) * math.sqrt(0.5)) * 0.5, x * -0.5 * x
    return where(x < 0, log(scaled) + exponent, log1p(-scaled * exp(exponent)))


@special(aten.special_ndtri.default)
def normal_quantile(p: Value) -> Value:
    def smooth(t: torch.Tensor) -> torch.Tensor:
        return torch.div(torch.special.ndtri((-t.exp()).exp()), (t / 2).exp())

    surprise = -log(elementwise(Scalar.MIN, p, 1 - p))
    tail = where(
        surprise.eq(math.inf), -math.inf, fitted(smooth, log(surprise), 0.6, 4.7, 10) * sqrt(surprise)
    )
    return where(surprise < 2, inverse_erf(p * 2 - 1) * math.sqrt(2), where(p < 0.5, tail, -tail))


def _zeta_of_positive(x: Value, q: Value) -> Value:
    """Nine terms of the sum, and the rest by Euler and Maclaurin."""
    x, q = (build.unsqueeze(y, y.rank) for y in (x, q))
    terms = (q + build.iota([9], 0, q.dtype)) ** -x
    w, last = q + 9, terms.rank - 1
    rest = as_value(_BERNOULLI[-1], q.dtype)
    for k, coefficient in reversed(list(enumerate(_BERNOULLI[:-1]))):
        rest = rest * ((x + (2 * k + 1)) / w) * ((x + (2 * k + 2)) / w) + coefficient
    scale = w ** (1 - x)
    rest = where(scale.eq(0), 0, scale * (1 / (x - 1) + (rest * x / w + 0.5) / w))
    return build.squeeze(build.reduce(Scalar.ADD, terms, [last]) + rest, [last])


@special(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def zeta(x: Operand, q: Operand) -> Value:
    x, q = (single(y) if isinstance(y, Value) else as_value(y, DType.FLOAT32) for y in (x, q))
    below, above = rounded(Scalar.FLOOR, q), rounded(Scalar.CEIL, q)
    # The terms with a negative base are those of a mirrored sum, less its tail.
    mirrored = _zeta_of_positive(x, above - q) - _zeta_of_positive(x, 1 - q)
    mirrored = where(elementwise(Scalar.FMOD, x, 2).eq(0), mirrored, -mirrored)
    found = _zeta_of_positive(x, where(q > 0, q, q - below)) + where(q > 0, 0, mirrored)
    found = where(q.eq(math.inf) | ((q < 0) & x.ne(rounded(Scalar.FLOOR, x))), math.nan, found)
    return where(x < 1, math.nan, where(x.eq(1) | ((q <= 0) & q.eq(below)), math.inf, found))


@special(aten.polygamma.default)
def polygamma(n: int, x: Value) -> Value:
    if n != 1:
        return zeta(n + 1, x) * (math.factorial(n) * (-1.0) ** (n + 1)) if n else digamma(x)
    direct = _zeta_of_positive(as_value(2, x.dtype), where(single(x) < 0.5, 1 - x, x))
    return where(x < 0.5, math.pi**2 / (sin(x * math.pi) * sin(x * math.pi)) - direct, direct)


def _beyond_linear(s: Value) -> Value:
    """exp(s) - 1 - s, without cancelling."""
    near = series(s, [1 / math.factorial(k) for k in range(2, 11)]) * s * s
    return where(abs(s) < 1, near, elementwise(Scalar.EXPM1, s) - s)


def log_poisson(count: Value, rate: Value) -> Value:
    """count * log(rate) - rate - lgamma(count + 1). Those terms would cancel where both are large."""
    excess = (rate - count) / count
    gap = where(abs(excess - 0.5) < 1.1, _beyond_linear(log1p(excess)), excess - log(rate / count))
    large = -count * gap - log(count * math.tau) * 0.5 - series(1 / (count * count), _STIRLING) / count
    return where(count < _SHIFT, count * log(rate) - rate - log_gamma(count + 1), large)


def _incomplete_gamma(upper: bool, a: Value, x: Value) -> Value:
    """The tail that lies beyond x, seen from a. Gauss and Legendre integrate it over the logarithm."""
    a, x = (build.unsqueeze(single(y), y.rank) for y in (a, x))
    is_upper, reach, gap = x >= a, _NEGLIGIBLE / x, abs(x - a)
    length = sqrt(reach * 2) + reach
    length = clamp(where(is_upper, log1p(length), length), None, _NEGLIGIBLE / gap)
    nodes, weights = (
        build.constant("Legendre", y.astype(np.float32)) for y in np.polynomial.legendre.leggauss(48)
    )
    s = (nodes + 1) * 0.5 * length
    terms = exp(-gap * s - x * _beyond_linear(where(is_upper, s, -s))) * weights
    tail = build.reduce(Scalar.ADD, terms, [s.rank - 1]) * (length * 0.5 * a) * exp(log_poisson(a, x))
    is_extreme = a.eq(0) | x.eq(0) | gap.eq(math.inf)
    tail = clamp(where(is_extreme, 0, tail), None, 1)
    found = where(
        (a < 0) | (x < 0) | (is_extreme & ~(gap > 0)), math.nan, where(is_upper.eq(upper), tail, 1 - tail)
    )
    return build.squeeze(found, [s.rank - 1])


special(aten.igamma.default)(partial(_incomplete_gamma, False))
special(aten.igammac.default)(partial(_incomplete_gamma, True))
