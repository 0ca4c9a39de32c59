"""Bessel's and Airy's functions. Each is a polynomial, times what it grows or oscillates with."""

import math
from functools import partial

import torch
from torch import special as exact

from pumice.ir import Scalar, Value, elementwise, where
from pumice.pytorch.translate.operators.approximation import Reference, fitted, on_half_line, series, special
from pumice.pytorch.translate.operators.arithmetic import cos, exp, log, sin, sqrt
from pumice.pytorch.translate.registry import aten

_J, _Y = (exact.bessel_j0, exact.bessel_j1), (exact.bessel_y0, exact.bessel_y1)
_I, _K = (exact.i0, exact.i1), (exact.scaled_modified_bessel_k0, exact.scaled_modified_bessel_k1)
_OSCILLATING, _DECAYING = 4, 1
"""From where the forms for large arguments serve."""


def _scaled_i(order: int, x: Value) -> Value:
    size = abs(x)
    if order == 0:
        return on_half_line(lambda y: exact.i0e(y) * (1 + y).sqrt(), size, 3, 20) / sqrt(1 + size)
    smooth = on_half_line(lambda y: exact.i1e(y) * (1 + y) ** 1.5 / y, size, 3, 20)
    return where(size.eq(math.inf), 0, smooth * (x / (1 + size)) / sqrt(1 + size))


def _i(order: int, x: Value) -> Value:
    return _scaled_i(order, x) * exp(abs(x))


def _regular(order: int, function: Reference, x: Value, end: float) -> Value:
    """Near zero, J and I are x to their order, times a smooth function of its square."""
    smooth = fitted(lambda s: function(s.sqrt()) / s ** (order / 2), x * x, 0, end**2, 8)
    return smooth * x if order else smooth


def _singular(
    order: int, function: Reference, regular: Reference, factor: float, x: Value, end: float
) -> Value:
    """Near zero, Y and K also have a logarithm times J or I, and a pole of their order."""

    def smooth(s: torch.Tensor) -> torch.Tensor:
        return torch.mul(function(s.sqrt()) - factor * s.log() / 2 * regular(s.sqrt()), s ** (order / 2))

    rest, logarithm = fitted(smooth, x * x, 0, end**2, 8), log(x) * factor * _regular(order, regular, x, end)
    return rest / x + where(x.eq(0), 0, logarithm) if order else rest + logarithm


def _k(order: int, is_scaled: bool, x: Value) -> Value:
    near = _singular(order, lambda y: _K[order](y) / y.exp(), _I[order], 2 * order - 1, x, _DECAYING)
    far = fitted(lambda t: _K[order](1 / t) / t.sqrt(), 1 / x, 0, 1 / _DECAYING, 12) / sqrt(x)
    return (
        where(x < _DECAYING, near * exp(x), far) if is_scaled else where(x < _DECAYING, near, far * exp(-x))
    )


def _waves(order: int, x: Value) -> tuple[Value, Value]:
    """J and Y far from zero. With the phase x taken out, J + iY is smooth in 1 / x."""

    def envelope(part: int, t: torch.Tensor) -> torch.Tensor:
        hankel = torch.complex(_J[order](1 / t), _Y[order](1 / t)) * torch.exp(-1j / t) / t.sqrt()
        return torch.view_as_real(hankel)[:, part]

    p, q = (fitted(partial(envelope, part), 1 / x, 0, 1 / _OSCILLATING, 8) / sqrt(x) for part in (0, 1))
    return p * cos(x) - q * sin(x), p * sin(x) + q * cos(x)


def _j(order: int, x: Value) -> Value:
    far, _ = _waves(order, abs(x))
    far = where(x < 0, -far, far) if order else far
    return where(abs(x) < _OSCILLATING, _regular(order, _J[order], x, _OSCILLATING), far)


def _y(order: int, x: Value) -> Value:
    near = _singular(order, _Y[order], _J[order], 2 / math.pi, x, _OSCILLATING)
    return where(x < _OSCILLATING, near, _waves(order, x)[1])


for _order, _first_kind in enumerate((aten.i0, aten.special_i1)):
    for _name, _function in {
        "i{}e": _scaled_i,
        "modified_bessel_i{}": _i,
        "modified_bessel_k{}": lambda order, x: _k(order, False, x),
        "scaled_modified_bessel_k{}": lambda order, x: _k(order, True, x),
        "bessel_j{}": _j,
        "bessel_y{}": _y,
    }.items():
        special(getattr(aten, f"special_{_name.format(_order)}").default)(partial(_function, _order))
    special(_first_kind.default)(partial(_i, _order))


@special(aten.special_spherical_bessel_j0.default)
def spherical_j0(x: Value) -> Value:
    return where(abs(x) < 0.01, 1 - x * x / 6, where(abs(x).eq(math.inf), 0, sin(x) / x))


@special(aten.special_airy_ai.default)
def airy(x: Value) -> Value:
    def smooth(t: torch.Tensor) -> torch.Tensor:
        y = (1.5 / t) ** (2 / 3)
        return torch.mul(exact.airy_ai(y), (1 / t).exp() * y**0.25)

    size = elementwise(Scalar.MIN, abs(x), 1e25)
    phase, root = size * sqrt(size) * (2 / 3), sqrt(sqrt(size))
    decay = fitted(smooth, elementwise(Scalar.MAX, 1 / phase, 0.005), 0.005, 1.5, 12) * exp(-phase) / root
    # The asymptotic series of DLMF 9.7.9.
    terms = [math.gamma(3 * k + 0.5) / (54**k * math.factorial(k) * math.gamma(k + 0.5)) for k in range(6)]
    even, odd = series(-1 / (phase * phase), terms[::2]), series(-1 / (phase * phase), terms[1::2]) / phase
    wave = ((even - odd) * cos(phase) + (even + odd) * sin(phase)) / (root * math.sqrt(2 * math.pi))
    found = where(x > 1, decay, where(x < -7, wave, fitted(exact.airy_ai, x, -7, 1, 22)))
    return where(abs(x).eq(math.inf), math.nan, found)
