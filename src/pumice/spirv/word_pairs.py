"""int64 as a pair of words, for devices without it. The low word comes first, as in memory.

Such a value keeps the type `I64`, which the module then declares as a vector. `Function.compute` hands every
instruction that involves one to `emulate`, so templates never know.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple, cast

from pumice.spirv.opcodes import Glsl, Opcode
from pumice.spirv.types import F32, I32, I64, PAIR, U32, Opaque, Type
from pumice.spirv.value import Handle, Register, composite

_WORD = 2.0**32


class _Words(NamedTuple):
    low: Register
    high: Register


def emulate(op: Opcode, type: Type, operands: tuple[Handle | int, ...]) -> Register:
    values = [x for x in operands if isinstance(x, Register)]
    if op is Opcode.Bitcast:
        return _reinterpret(values[0], type)
    if op in (Opcode.SConvert, Opcode.ConvertFToS, Opcode.ConvertSToF):
        return _convert(values[0], type)
    return (_GLSL[Glsl(cast(int, operands[1]))] if op is Opcode.ExtInst else _RULES[op])(*values)


def _split(x: Register) -> _Words:
    if x.literal is not None:
        return _Words(*(x.function.u32(int(x.literal) >> shift & 0xFFFFFFFF) for shift in (0, 32)))
    return _Words(*x.bitcast(PAIR).scalars())


def _join(low: Register, high: Register) -> Register:
    return composite([low, high]).bitcast(I64)


def _reinterpret(x: Register, type: Type) -> Register:
    is_same = {x.type, type} == {I64, PAIR}
    result = cast(Register, x.function.derive(Opcode.CopyObject if is_same else Opcode.Bitcast, type, x))
    result.definition = (Opcode.Bitcast, (x,))
    return result


def _signed(word: Register) -> Register:
    return word.bitcast(I32)


def _sign_word(word: Register) -> Register:
    return (_signed(word) >> 31).bitcast(U32)


def _word_by_word(function: Callable[..., Register]) -> Callable[..., Register]:
    return lambda *values: _join(*map(function, *map(_split, values)))


def _add(a: Register, b: Register) -> Register:
    x, y = _split(a), _split(b)
    low = x.low + y.low
    return _join(low, x.high + y.high + (low < x.low).to(U32))


def _subtract(a: Register, b: Register) -> Register:
    x, y = _split(a), _split(b)
    return _join(x.low - y.low, x.high - y.high - (x.low < y.low).to(U32))


def wide_product(a: Register, b: Register) -> list[Register]:
    """Of two words: the low word and the high one."""
    k = a.function
    both = Opaque(k.module.declare(Opcode.TypeStruct, *[k.module.type_id(U32)] * 2))
    product = k.derive(Opcode.UMulExtended, both, a, b)
    return [k.compute(Opcode.CompositeExtract, U32, product, member) for member in range(2)]


def _multiply(a: Register, b: Register) -> Register:
    x, y = _split(a), _split(b)
    low, carry = wide_product(x.low, y.low)
    return _join(low, carry + x.low * y.high + x.high * y.low)


def _divide(a: Register, b: Register) -> Register:
    """Division towards zero. Numbers that fit a word skip the long division."""
    k, dividend, divisor = a.function, abs(a), abs(b)
    x, y = _split(dividend), _split(divisor)
    quotient = k.variable(_join(x.low // y.low.eq(0).select(1, y.low), k.u32(0)))
    with k.when((x.high | y.high).ne(0)):
        # The dividend's bits leave at the top as the quotient's enter at the bottom.
        quotient.set(dividend)
        rest = k.variable(a.like(0))
        with k.loop(0, 64, trip_count=64):
            bits = quotient.get()
            doubled = rest.get() << 1 | (bits < 0).to(I64)
            fits = ~_is_less(doubled, divisor, signed=False)
            rest.set(fits.select(doubled - divisor, doubled))
            quotient.set(bits << 1 | fits.to(I64))
    size = quotient.get()
    return ((a ^ b) < 0).select(-size, size)


def _shift_left(a: Register, count: Register) -> Register:
    x, (is_far, near) = _split(a), _distance(count)
    low, high = x.low << near, x.high << near | x.low >> 1 >> 31 - near
    return _join(is_far.select(0, low), is_far.select(low, high))


def _shift_right(a: Register, count: Register) -> Register:
    x, (is_far, near) = _split(a), _distance(count)
    low, high = x.low >> near | x.high << 1 << 31 - near, (_signed(x.high) >> _signed(near)).bitcast(U32)
    return _join(is_far.select(high, low), is_far.select(_sign_word(x.high), high))


def _distance(count: Register) -> tuple[Register, Register]:
    """Whether a shift crosses a whole word, and the rest of it."""
    low = _split(count).low
    return (low & 32).ne(0), low & 31


def _is_equal(a: Register, b: Register) -> Register:
    x, y = _split(a), _split(b)
    return x.low.eq(y.low) & x.high.eq(y.high)


def _is_less(a: Register, b: Register, signed: bool = True) -> Register:
    x, y = _split(a), _split(b)
    by_high = _signed(x.high) < _signed(y.high) if signed else x.high < y.high
    return by_high | x.high.eq(y.high) & (x.low < y.low)


def _convert(x: Register, type: Type) -> Register:
    if x.type.kind == "float":
        return _truncate(x)
    if type == I64:
        return _join(x.bitcast(U32), _sign_word(x))
    low, high = _split(x)
    if type.kind != "float":
        return low.bitcast(type)
    if type == F32:
        return _nearest_float32(x)
    return _signed(high).to(type) * _WORD + low.to(type)  # only the sum rounds


def _truncate(x: Register) -> Register:
    """Float to int64, exactly. What does not fit becomes the most negative number, as on x86."""
    fits = abs(x) < 2.0**63
    size = fits.select(abs(x), 0)
    with x.function.exact():
        high = (size * (1 / _WORD)).to(U32)
        whole = _join((size - high.to(x.type) * _WORD).to(U32), high)
    return fits.select((x < 0).select(-whole, whole), -(2**63))


def _nearest_float32(x: Register) -> Register:
    """Ties go to even. Converting the words one by one would round twice."""
    low, high = _split(abs(x))
    top = high.eq(0).select(low.call(Glsl.FindUMsb), high.call(Glsl.FindUMsb) + 32)
    rest, leading = _split(abs(x) << (63 - top).to(I64))
    kept, dropped = leading >> 8, leading & 0xFF | rest.ne(0).to(U32)
    # The leading one adds one to the exponent, and so does a mantissa that rounding overflows.
    bits = (top + 126 << 23) + kept + (dropped + (kept & 1) > 0x80).to(U32)
    return x.eq(0).select(0, bits | _split(x).high & 0x80000000).bitcast(F32)


_RULES: dict[Opcode, Callable[..., Register]] = {
    Opcode.IAdd: _add,
    Opcode.ISub: _subtract,
    Opcode.IMul: _multiply,
    Opcode.SDiv: _divide,
    Opcode.SNegate: lambda x: 0 - x,
    Opcode.ShiftLeftLogical: _shift_left,
    Opcode.ShiftRightArithmetic: _shift_right,
    Opcode.BitwiseAnd: _word_by_word(operator.and_),
    Opcode.BitwiseOr: _word_by_word(operator.or_),
    Opcode.BitwiseXor: _word_by_word(operator.xor),
    Opcode.Not: _word_by_word(operator.invert),
    Opcode.IEqual: _is_equal,
    Opcode.INotEqual: lambda a, b: ~_is_equal(a, b),
    Opcode.SLessThan: _is_less,
    Opcode.SLessThanEqual: lambda a, b: ~_is_less(b, a),
    Opcode.Select: lambda condition, a, b: _word_by_word(condition.select)(a, b),
}
_GLSL: dict[Glsl, Callable[..., Register]] = {
    Glsl.SAbs: lambda x: (x < 0).select(-x, x),
    Glsl.SMin: lambda a, b: (b < a).select(b, a),
    Glsl.SMax: lambda a, b: (a < b).select(b, a),
}
