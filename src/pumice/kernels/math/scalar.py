"""The IR's scalar operations as kernel code, with PyTorch's answers where Vulkan gives none."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import cast

from pumice.ir import DType, Number, Scalar
from pumice.kernels.math import quotients, transcendental, trigonometry
from pumice.kernels.vectors import format_of
from pumice.spirv import BOOL, F32, I32, U32, Fault, Glsl, Kernel, Opcode, Register, rounded


def literal(k: Kernel, number: Number, dtype: DType) -> Register:
    return k.constant(format_of(dtype).type, number)


def apply(function: Scalar, dtype: DType, *operands: Register) -> Register:
    """`dtype` is the result's."""
    data = operands[-1]
    rule = (_ON_BOOLEANS if data.type == BOOL else {}).get(function) or _RULES[function]
    result = rule(*operands)
    return rounded(format_of(dtype), result) if dtype.is_integer and function in _MAY_OVERFLOW else result


def convert(value: Register, dtype: DType) -> Register:
    format = format_of(dtype)
    if (
        value.type == F32
        and format.type != F32
        and _made_by(value) in (Opcode.ConvertSToF, Opcode.ConvertUToF)
    ):
        # Drivers join two conversions into one, and so lose the rounding between them.
        value = (value.bitcast(U32) | cast(Kernel, value.function).unknown_zero).bitcast(F32)
    return rounded(format, value.to(format.type))


def _made_by(value: Register) -> Opcode | None:
    return value.definition[0] if value.definition else None


def _in_order(combine: Callable[[Register, Register], Register]) -> Callable[[Register, Register], Register]:
    """Drivers regroup sums, which undoes `x + big - big` and Kahan's sum. A product may still be fused in."""

    def add(a: Register, b: Register) -> Register:
        makers = {_made_by(a), _made_by(b)}
        with a.function.exact(
            bool(makers & {Opcode.FAdd, Opcode.FSub, Opcode.FNegate}) and Opcode.FMul not in makers
        ):
            return combine(a, b)

    return add


def _divide(a: Register, b: Register) -> Register:
    k = cast(Kernel, a.function)
    if a.type.kind != "float":
        if not b.literal:
            k.report(Fault.ZERO_DIVISION, b.eq(0))
        # The most negative number over -1 is undefined, and traps on CPUs.
        divisor = (b.eq(0) | b.eq(-1)).select(1, b)
        # A driver that knows the divisor may turn `a - a / b * b` into a remainder, which ignores signs.
        quotient = k.compute(Opcode.SDiv, a.type, a, divisor + k.unknown_zero.bitcast(I32).to(a.type))
        return b.eq(-1).select(-a, quotient)
    return quotients.divide(a, b)


def _fmod(a: Register, b: Register) -> Register:
    return transcendental.fmod(a, b) if a.type.kind == "float" else a - _divide(a, b) * b


def _power(base: Register, exponent: Register) -> Register:
    if base.type.kind == "float":
        return transcendental.power(base, exponent)
    k = base.function
    result, square = k.variable(base.like(1)), k.variable(base)
    with k.loop(0, base.type.bits - 1, trip_count=base.type.bits) as bit:
        wanted = (exponent >> bit.to(I32).to(base.type) & 1).eq(1)
        result.set(wanted.select(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return ((exponent < 0) & abs(base).ne(1)).select(0, result.get())


def _extreme(larger: bool) -> Callable[[Register, Register], Register]:
    def choose(a: Register, b: Register) -> Register:
        if a.literal is not None:
            a, b = b, a
        takes_b = a < b if larger else b < a
        if a.type.kind == "float" and (b.literal is None or math.isnan(b.literal)):
            takes_b = takes_b | b.is_nan()
        return takes_b.select(b, a)

    return choose


def _require(fault: Fault, condition: Register) -> Register:
    cast(Kernel, condition.function).report(fault, ~condition)
    return condition


def _glsl(function: Glsl) -> Callable[[Register], Register]:
    return lambda x: x.call(function)


def is_less(a: Register, b: Register) -> Register:
    return ~a & b if a.type == BOOL else a < b


def _false_for_nan(
    compare: Callable[[Register, Register], Register],
) -> Callable[[Register, Register], Register]:
    """Keeps a comparison false for NaN. Drivers fold `abs(x) >= 0` to true otherwise."""

    def ordered(a: Register, b: Register) -> Register:
        if a.type.kind != "float" or (a.literal is None and b.literal is None):
            return compare(a, b)
        return compare(a, b) & ~(a if a.literal is None else b).is_nan()

    return ordered


_RULES: dict[Scalar, Callable[..., Register]] = {
    Scalar.ADD: _in_order(operator.add),
    Scalar.SUB: _in_order(operator.sub),
    Scalar.MUL: operator.mul,
    Scalar.DIV: _divide,
    Scalar.FMOD: _fmod,
    Scalar.POW: _power,
    Scalar.MIN: _extreme(larger=False),
    Scalar.MAX: _extreme(larger=True),
    Scalar.NEG: operator.neg,
    Scalar.ABS: abs,
    Scalar.FLOOR: _glsl(Glsl.Floor),
    Scalar.CEIL: _glsl(Glsl.Ceil),
    Scalar.TRUNC: _glsl(Glsl.Trunc),
    Scalar.ROUND: transcendental.round_even,
    Scalar.SQRT: _glsl(Glsl.Sqrt),
    Scalar.RSQRT: _glsl(Glsl.InverseSqrt),
    Scalar.EXP: transcendental.exp,
    Scalar.EXPM1: transcendental.expm1,
    Scalar.LOG: transcendental.log,
    Scalar.LOG1P: transcendental.log1p,
    Scalar.SIN: trigonometry.sin,
    Scalar.COS: trigonometry.cos,
    Scalar.TANH: transcendental.tanh,
    Scalar.ERF: transcendental.erf,
    Scalar.NORMAL_CDF: transcendental.normal_cdf,
    Scalar.ATAN2: trigonometry.atan2,
    Scalar.LOG_ADD_EXP: transcendental.log_add_exp,
    Scalar.SIGN_BIT: Register.sign_bit,
    Scalar.SHIFT_LEFT: operator.lshift,
    Scalar.SHIFT_RIGHT: operator.rshift,
    Scalar.AND: operator.and_,
    Scalar.OR: operator.or_,
    Scalar.XOR: operator.xor,
    Scalar.NOT: operator.invert,
    Scalar.EQ: Register.eq,
    Scalar.NE: Register.ne,
    Scalar.LT: _false_for_nan(is_less),
    Scalar.LE: _false_for_nan(operator.le),
    Scalar.REQUIRE: partial(_require, Fault.ASSERTION),
    Scalar.REQUIRE_INVERTIBLE: partial(_require, Fault.SINGULAR),
    Scalar.REQUIRE_POSITIVE_DEFINITE: partial(_require, Fault.NOT_POSITIVE_DEFINITE),
    Scalar.REQUIRE_CONVERGED: partial(_require, Fault.NOT_CONVERGED),
    Scalar.WHERE: Register.select,
}
_ON_BOOLEANS: dict[Scalar, Callable[..., Register]] = {
    Scalar.ADD: operator.or_,
    Scalar.MAX: operator.or_,
    Scalar.MUL: operator.and_,
    Scalar.MIN: operator.and_,
    Scalar.LE: lambda a, b: ~is_less(b, a),
}
_MAY_OVERFLOW = {
    Scalar.ADD,
    Scalar.SUB,
    Scalar.MUL,
    Scalar.DIV,
    Scalar.POW,
    Scalar.NEG,
    Scalar.ABS,
    Scalar.NOT,
    Scalar.SHIFT_LEFT,
}
