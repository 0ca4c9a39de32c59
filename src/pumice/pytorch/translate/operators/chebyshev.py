"""Chebyshev's polynomials of the four kinds, in closed form."""

from functools import partial

from pumice.ir import Operand, Scalar, TensorType, Value, as_value, elementwise, where
from pumice.pytorch.translate.operators.approximation import special
from pumice.pytorch.translate.operators.arithmetic import cos, rounded, sin
from pumice.pytorch.translate.operators.special import acos, acosh, cosh, sinh
from pumice.pytorch.translate.registry import aten

_FORMS = {"t": (False, 0), "u": (True, 1), "v": (False, 0.5), "w": (True, 0.5)}
"""Whether f is the sine or the cosine, and the offset, in f((n + offset) * acos(x)) / f(offset * acos(x))."""


def _from_zero_on(kind: str, x: Value, n: Value) -> Value:
    has_sine, offset = _FORMS[kind]
    circular, hyperbolic = (sin, sinh) if has_sine else (cos, cosh)
    inside = circular((n + offset) * acos(x)) / circular(acos(x) * offset)
    outside = hyperbolic((n + offset) * acosh(x)) / hyperbolic(acosh(x) * offset)
    return where(x.eq(1), (n + offset) / offset if has_sine else 1, where(x < 1, inside, outside))


def _polynomial(kind: str, is_shifted: bool, x: Operand, n: Operand, *, out: TensorType) -> Value:
    x, n = as_value(x, out.dtype), rounded(Scalar.TRUNC, as_value(n, out.dtype))
    x = x * 2 - 1 if is_shifted else x
    mirrored = _from_zero_on({"v": "w", "w": "v"}.get(kind, kind), abs(x), n)
    mirrored = where(elementwise(Scalar.FMOD, n, 2).eq(0), mirrored, -mirrored)
    return where(n < 0, 0, where(n.eq(0), 1, where(x < 0, mirrored, _from_zero_on(kind, abs(x), n))))


for _kind in _FORMS:
    special(getattr(aten, f"special_chebyshev_polynomial_{_kind}"))(partial(_polynomial, _kind, False))
    special(getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}"))(partial(_polynomial, _kind, True))
