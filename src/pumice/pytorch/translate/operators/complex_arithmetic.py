"""Elementwise functions of complex numbers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from pumice.errors import UnsupportedError
from pumice.ir import DType, TensorType, Value, where
from pumice.pytorch.translate.complex_numbers import Complex
from pumice.pytorch.translate.operators import arithmetic as real
from pumice.pytorch.translate.operators.special import atan2, copy_sign, cosh, hypot, sinh
from pumice.pytorch.translate.registry import F, aten, translates_complex


def _promoting(*operators: Any) -> Callable[[F], F]:
    """Registers a function whose arguments arrive as complex tensors of the result's precision."""

    def register(function: F) -> F:
        def translation(*args: Any, out: TensorType, **named: Any) -> Any:
            if named.pop("rounding_mode", None):
                raise UnsupportedError("complex quotients cannot be rounded")
            dtypes = [x.dtype for x in args if isinstance(x, Complex | Value)]
            dtype = (
                out.dtype
                if out.dtype.is_float
                else DType.FLOAT64
                if DType.FLOAT64 in dtypes
                else DType.FLOAT32
            )
            return function(*(Complex.of(x, dtype) for x in (*args, *named.values())))

        translates_complex(*operators)(translation)
        return function

    return register


_promoting(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha=None: a + (b * alpha if alpha else b))
_promoting(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha=None: a - (b * alpha if alpha else b))
_promoting(aten.mul.Tensor, aten.mul.Scalar)(Complex.__mul__)
_promoting(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)(Complex.__truediv__)
_promoting(aten.eq.Tensor, aten.eq.Scalar)(lambda a, b: a.real.eq(b.real) & a.imag.eq(b.imag))
_promoting(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: a.real.ne(b.real) | a.imag.ne(b.imag))
_promoting(aten.isnan.default)(lambda z: z.real.ne(z.real) | z.imag.ne(z.imag))
_promoting(aten.isinf.default)(lambda z: abs(z.real).eq(math.inf) | abs(z.imag).eq(math.inf))
_promoting(aten.abs.default)(lambda z: hypot(z.real, z.imag))
_promoting(aten.angle.default)(lambda z: atan2(z.imag, z.real))
_promoting(aten.sin.default)(
    lambda z: Complex(real.sin(z.real) * cosh(z.imag), real.cos(z.real) * sinh(z.imag))
)
_promoting(aten.cos.default)(
    lambda z: Complex(real.cos(z.real) * cosh(z.imag), -real.sin(z.real) * sinh(z.imag))
)
translates_complex(aten.complex.default)(lambda a, b: Complex(*Complex(a, b).parts))


@translates_complex(aten.polar.default)
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * real.cos(angle), size * real.sin(angle))


@_promoting(aten.reciprocal.default)
def reciprocal(z: Complex) -> Complex:
    return Complex.of(1, z.dtype) / z


@_promoting(aten.sgn.default)
def direction(z: Complex) -> Complex:
    size = hypot(z.real, z.imag)
    return z.map(lambda part: where(size.eq(0), 0, part / size))


@_promoting(aten.exp.default)
def exp(z: Complex) -> Complex:
    found = polar(real.exp(z.real), z.imag)
    return Complex(found.real, where(z.imag.eq(0), z.imag, found.imag))


@_promoting(aten.log.default)
def log(z: Complex) -> Complex:
    return Complex(real.log(hypot(z.real, z.imag)), atan2(z.imag, z.real))


@_promoting(aten.sqrt.default)
def sqrt(z: Complex) -> Complex:
    larger = real.sqrt(hypot(z.real, z.imag) * 0.5 + abs(z.real) * 0.5)
    smaller = where(larger.eq(0), 0, where(abs(z.imag).eq(math.inf), math.inf, abs(z.imag) * 0.5 / larger))
    return Complex(where(z.real < 0, smaller, larger), copy_sign(where(z.real < 0, larger, smaller), z.imag))


_promoting(aten.rsqrt.default)(lambda z: reciprocal(sqrt(z)))


def _power(base: Any, exponent: Any, *, out: TensorType) -> Complex:
    z = Complex.of(base, out.dtype)
    if isinstance(exponent, int | float) and exponent in (0, 1, 2, 3, -1, -2, 0.5):
        whole = reduce(Complex.__mul__, [z] * abs(int(exponent)) or [Complex.of(1, out.dtype)])
        whole = whole.map(partial(real.overwrite, z.real, out=TensorType(out.dtype, out.shape)))
        return sqrt(z) if exponent == 0.5 else reciprocal(whole) if exponent < 0 else whole
    w = Complex.of(exponent, out.dtype)
    found = exp(log(z) * w)
    return found.map(lambda part: where(z.real.eq(0) & z.imag.eq(0) & (w.real > 0), 0, part))


translates_complex(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)(_power)
