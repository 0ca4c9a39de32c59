"""Elementwise arithmetic."""

import math
from functools import partial

from pumice.errors import UnsupportedError
from pumice.ir import (
    DType,
    Expr,
    Operand,
    Scalar,
    TensorType,
    Value,
    as_value,
    build,
    elementwise,
    fill,
    where,
)
from pumice.pytorch.translate.registry import aten, translates

_DIRECT = {
    aten.neg: Scalar.NEG,
    aten.sqrt: Scalar.SQRT,
    aten.rsqrt: Scalar.RSQRT,
    aten.exp: Scalar.EXP,
    aten.expm1: Scalar.EXPM1,
    aten.log1p: Scalar.LOG1P,
    aten.log.default: Scalar.LOG,
    aten.sin: Scalar.SIN,
    aten.cos: Scalar.COS,
    aten.tanh: Scalar.TANH,
    aten.erf: Scalar.ERF,
    aten.mul: Scalar.MUL,
    aten.minimum: Scalar.MIN,
    aten.maximum: Scalar.MAX,
    aten.bitwise_and: Scalar.AND,
    aten.bitwise_or: Scalar.OR,
    aten.bitwise_xor: Scalar.XOR,
    aten.bitwise_not: Scalar.NOT,
}
for _operator, _function in _DIRECT.items():
    translates(_operator, promote=True)(partial(elementwise, _function))

_ROUNDING = {
    aten.floor: Scalar.FLOOR,
    aten.ceil: Scalar.CEIL,
    aten.trunc: Scalar.TRUNC,
    aten.round.default: Scalar.ROUND,
}


def rounded(function: Scalar, x: Value) -> Value:
    return elementwise(function, x) if x.dtype.is_float else x


for _operator, _function in _ROUNDING.items():
    translates(_operator, promote=True)(partial(rounded, _function))


def exp(x: Value) -> Value:
    return elementwise(Scalar.EXP, x)


def log(x: Value) -> Value:
    return elementwise(Scalar.LOG, x)


def sin(x: Value) -> Value:
    return elementwise(Scalar.SIN, x)


def cos(x: Value) -> Value:
    return elementwise(Scalar.COS, x)


def log1p(x: Value) -> Value:
    return elementwise(Scalar.LOG1P, x)


def sqrt(x: Value) -> Value:
    return elementwise(Scalar.SQRT, x)


@translates(aten.abs, promote=True)
def absolute(x: Value) -> Value:
    return abs(x) if x.dtype.limits[0] < 0 else x


@translates(aten.add.Tensor, aten.add.Scalar, promote=True)
def add(a: Operand, b: Operand, alpha: Operand = 1, *, out: TensorType) -> Value:
    return as_value(a, out.dtype.arithmetic) + as_value(b, out.dtype.arithmetic) * alpha


@translates(aten.sub.Tensor, aten.sub.Scalar, promote=True)
def subtract(a: Operand, b: Operand, alpha: Operand = 1, *, out: TensorType) -> Value:
    return as_value(a, out.dtype.arithmetic) - as_value(b, out.dtype.arithmetic) * alpha


@translates(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, promote=True)
def divide(a: Operand, b: Operand, *, rounding_mode: str | None = None, out: TensorType) -> Value:
    a, b = as_value(a, out.dtype.arithmetic), as_value(b, out.dtype.arithmetic)
    if rounding_mode != "floor":
        return a / b if rounding_mode is None else rounded(Scalar.TRUNC, a / b)
    rest = elementwise(Scalar.FMOD, a, b)
    # The remainder is exact, so this quotient is within rounding of a whole number, unlike a / b.
    whole = rounded(Scalar.ROUND, (a - rest) / b)
    floored = where(_signs_differ(rest, b), whole - 1, whole)
    if not out.dtype.is_float:
        return floored
    is_negative = elementwise(Scalar.SIGN_BIT, a).ne(elementwise(Scalar.SIGN_BIT, b))
    return where(b.eq(0), a / b, where(floored.eq(0), where(is_negative, fill(-0.0, a.dtype), 0), floored))


def _rounded_to(out: TensorType, x: Operand) -> Value:
    """For a product, PyTorch keeps a number beside halves in float32. For a remainder it does not."""
    return as_value(x, out.dtype).to(out.dtype.arithmetic)


@translates(aten.fmod)
def fmod(a: Operand, b: Operand, *, out: TensorType) -> Value:
    return elementwise(Scalar.FMOD, _rounded_to(out, a), _rounded_to(out, b))


@translates(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Operand, b: Operand, *, out: TensorType) -> Value:
    rest, divisor = fmod(a, b, out=out), _rounded_to(out, b)
    return where(_signs_differ(rest, divisor), rest + divisor, rest)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@translates(aten.reciprocal, promote=True)
def reciprocal(x: Value) -> Value:
    return 1 / x


@translates(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, promote=True)
def power(base: Value, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        if exponent < 0 and not base.dtype.is_float:
            raise UnsupportedError("PyTorch refuses integers to a negative power")
        if exponent == 0:
            return fill(1, base.dtype, base.shape)
        if abs(exponent) == 0.5:
            return elementwise(Scalar.SQRT if exponent > 0 else Scalar.RSQRT, base)
        if exponent in (-2, -1, 1, 2, 3, 4):
            whole = math.prod([base] * (abs(int(exponent)) - 1), start=base)
            return whole if exponent > 0 else 1 / whole
    if isinstance(exponent, Expr) and not base.dtype.is_float:
        size = as_value(exponent, DType.INT32)
        exponent = where(elementwise(Scalar.REQUIRE, size >= 0), size, 0).to(base.dtype)
    return elementwise(Scalar.POW, base, exponent)


@translates(aten.pow.Scalar, promote=True)
def power_of_a_number(base: Operand, exponent: Value, *, out: TensorType) -> Value:
    return elementwise(Scalar.POW, _rounded_to(out, base), exponent)


@translates(aten.sign, aten.sgn.default, promote=True)
def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.dtype.limits[0] < 0 else x.ne(0)


@translates(aten.clamp.default, aten.clamp.Tensor, promote=True)
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else elementwise(Scalar.MAX, x, low)
    return x if high is None else elementwise(Scalar.MIN, x, high)


@translates(aten.log2.default, promote=True)
def log2(x: Value) -> Value:
    return log(x) / math.log(2)


@translates(aten.log10.default, promote=True)
def log10(x: Value) -> Value:
    return log(x) / math.log(10)


@translates(aten.tan.default, promote=True)
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@translates(aten._to_copy.default)
def convert(x: Value) -> Value:
    return x


@translates(aten.copy.default)
def overwrite(_target: Value, source: Operand, _non_blocking: bool = False, *, out: TensorType) -> Value:
    return build.broadcast(as_value(source, out.dtype), out.shape)
