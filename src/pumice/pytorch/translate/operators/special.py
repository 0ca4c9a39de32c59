"""Inverse and hyperbolic functions, and operators on signs and bits."""

import math

from pumice.ir import DType, Operand, Scalar, TensorType, Value, as_value, elementwise, where
from pumice.pytorch.translate.operators.arithmetic import exp, log, log1p, rounded, sqrt
from pumice.pytorch.translate.registry import aten, translates


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return where(sign_bit(x), -magnitude, magnitude)


@translates(aten.signbit.default)
def sign_bit(x: Value) -> Value:
    return elementwise(Scalar.SIGN_BIT, x) if x.dtype.is_float else x.to(DType.INT64) < 0


@translates(aten.copysign.Tensor, aten.copysign.Scalar, promote=True)
def copy_sign(x: Value, sign: Operand) -> Value:
    return _with_sign_of(as_value(sign, x.dtype), abs(x))


@translates(aten.atan2.default, promote=True)
def atan2(y: Operand, x: Operand) -> Value:
    return elementwise(Scalar.ATAN2, y, x)


@translates(aten.atan.default, promote=True)
def atan(x: Value) -> Value:
    return atan2(x, 1)


@translates(aten.asin.default, promote=True)
def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@translates(aten.acos.default, promote=True)
def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@translates(aten.cosh.default, promote=True)
def cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh does
    return root * 0.5 * root + exp(-abs(x)) * 0.5


@translates(aten.sinh.default, promote=True)
def sinh(x: Value) -> Value:
    grown = elementwise(Scalar.EXPM1, abs(x))
    return _with_sign_of(x, where(abs(x) > 20, cosh(x), (grown + grown / (grown + 1)) * 0.5))


@translates(aten.asinh.default, promote=True)
def asinh(x: Value) -> Value:
    near = log1p(abs(x) + x * x / (sqrt(x * x + 1) + 1))
    return _with_sign_of(x, where(abs(x) > 1e9, log(abs(x)) + math.log(2), near))


@translates(aten.acosh.default, promote=True)
def acosh(x: Value) -> Value:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return where(x > 1e9, log(x) + math.log(2), near)


@translates(aten.atanh.default, promote=True)
def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


@translates(aten.exp2.default, promote=True)
def exp2(x: Value) -> Value:
    return elementwise(Scalar.POW, 2, x)


@translates(aten.logaddexp.default, promote=True)
def log_add_exp(a: Value, b: Value) -> Value:
    return elementwise(Scalar.LOG_ADD_EXP, a, b)


@translates(aten.hypot.default, promote=True)
def hypot(a: Value, b: Value) -> Value:
    larger, smaller = (elementwise(kind, abs(a), abs(b)) for kind in (Scalar.MAX, Scalar.MIN))
    ratio = where(larger.eq(0), 0, smaller / larger)
    return where(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, larger * sqrt(ratio * ratio + 1))


@translates(aten.fmax.default, promote=True)
def fmax(a: Value, b: Value) -> Value:
    return where(a.ne(a) | (b > a), b, a)


@translates(aten.fmin.default, promote=True)
def fmin(a: Value, b: Value) -> Value:
    return where(a.ne(a) | (b < a), b, a)


@translates(aten.bitwise_left_shift, aten.__lshift__, promote=True)
def shift_left(x: Operand, bits: Operand, *, out: TensorType) -> Value:
    amount, valid = _shift_amount(bits, out.dtype)
    return where(valid, elementwise(Scalar.SHIFT_LEFT, x, amount), 0)


@translates(aten.bitwise_right_shift, aten.__rshift__, promote=True)
def shift_right(x: Operand, bits: Operand, *, out: TensorType) -> Value:
    amount, valid = _shift_amount(bits, out.dtype)
    return where(
        valid, elementwise(Scalar.SHIFT_RIGHT, x, amount), -(as_value(x, out.dtype) < 0).to(out.dtype)
    )


def _shift_amount(bits: Operand, dtype: DType) -> tuple[Value, Value]:
    amount = as_value(bits, dtype)
    valid = (amount >= 0) & (amount < 8 * dtype.itemsize)
    return where(valid, amount, 0), valid


@translates(aten.angle.default, promote=True)
def angle(x: Value) -> Value:
    return where(x.ne(x), x, (x < 0).to(x.dtype) * math.pi)


@translates(aten.round.decimals, promote=True)
def round_to(x: Value, *, decimals: int) -> Value:
    power = 10.0 ** abs(decimals)
    return (
        rounded(Scalar.ROUND, x * power) / power
        if decimals >= 0
        else rounded(Scalar.ROUND, x / power) * power
    )
