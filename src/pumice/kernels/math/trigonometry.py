"""Sine, cosine and arctangent. Vulkan promises the first two only between -pi and pi, and only roughly."""

import math
from functools import cache

from pumice.kernels.math.transcendental import exponent_of, horner, with_sign_of
from pumice.spirv import F32, I32, U32, Register


def sin(x: Register) -> Register:
    return with_sign_of(x, _sine(abs(x), 0))


def cos(x: Register) -> Register:
    return _sine(abs(x), 1)


def atan2(y: Register, x: Register) -> Register:
    steep = abs(y) > abs(x)
    low, high = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    ratio = low.eq(high).select(
        high.eq(0).select(0, high.like(1)), (high > 2.0**100).select(low / 16 / (high / 16), low / high)
    )
    past = ratio > math.tan(math.pi / 8)
    small = past.select((ratio - 1) / (ratio + 1), ratio)
    angle = small * horner(
        small * small, [(-1) ** n / (2 * n + 1) for n in range(9 if x.type == F32 else 20)]
    )
    angle = past.select(angle + math.pi / 4, angle)
    angle = steep.select(math.pi / 2 - angle, angle)
    angle = with_sign_of(y, x.sign_bit().select(math.pi - angle, angle))
    return x.is_nan().select(x, angle) if y.literal == 0 else angle  # a driver folds that ratio to zero


def _sine(x: Register, quarter_turns: int) -> Register:
    """sin(x + quarter_turns * pi / 2), for x >= 0."""
    quadrant, angle = _nearest_quarter(x)
    count, square = 5 if x.type == F32 else 9, angle * angle
    sine = angle * horner(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(count)])
    cosine = horner(square, [(-1) ** n / math.factorial(2 * n) for n in range(count)])
    quadrant = quadrant + quarter_turns
    result = (quadrant & 1).eq(0).select(sine, cosine)
    return (x < math.inf).select((quadrant & 2).eq(0).select(result, -result), math.nan)


def _nearest_quarter(x: Register) -> tuple[Register, Register]:
    """The nearest quarter turn and the angle from it, by fixed-point arithmetic that holds for any float."""
    digits, largest = (23, 127) if x.type == F32 else (52, 1023)
    *mantissa, top = x.bitcast(U32.vector(x.type.bits // 32)).scalars()
    mantissa.append(top & (1 << digits % 32) - 1 | 1 << digits % 32)
    length = 2 * len(mantissa)
    # Digits of 1 / (2 pi) before these make only whole turns. The table starts 64 places before the point.
    skipped = (exponent_of(x) + (64 - digits)).bitcast(U32)
    table = _turn_words((largest + 64 - digits) // 32 + length + 1)
    words = [x.function.u32(word) for word in table[: length + 1]]
    for start in range(1, len(table) - length):
        words = [(skipped >> 5).eq(start).select(table[start + at], held) for at, held in enumerate(words)]
    shift = skipped & 31
    window = [words[at] << shift | words[at + 1] >> 1 >> (31 - shift) for at in reversed(range(length))]
    *lower, upper = _low_product(mantissa, window)
    quadrant = upper + (1 << 29) >> 30
    trip_count = (upper - (quadrant << 30)).bitcast(I32).to(x.type)
    for place, word in enumerate(reversed(lower), start=1):
        trip_count = trip_count + word.to(x.type) * 2.0 ** (-32 * place)
    small = x < 0.75
    return small.select(0, quadrant), small.select(x, trip_count * (2 * math.pi * 2.0**-32))


def _low_product(short: list[Register], long: list[Register]) -> list[Register]:
    """As many words of the product as `long` has. All are listed from the least significant."""
    total = [long[0].like(0)] * len(long)
    for offset, a in enumerate(short):
        carry = a.like(0)
        for at, b in enumerate(long[: len(long) - offset], start=offset):
            partial = a * b + carry
            total[at] = total[at] + partial
            carry = _product_high(a, b) + (partial < carry).to(U32) + (total[at] < partial).to(U32)
    return total


def _product_high(a: Register, b: Register) -> Register:
    first = (a >> 16) * (b & 0xFFFF) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
    second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF)
    return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16)


@cache
def _turn_words(count: int) -> tuple[int, ...]:
    """Two words of zeros, then the binary digits of 1 / (2 pi), with pi from Machin's formula."""
    bits = 32 * (count - 2)
    one = 1 << bits + 64

    def arctan_of_inverse(n: int) -> int:
        terms = (one // (n**odd * odd) for odd in range(1, bits, 2))
        return sum(-term if at % 2 else term for at, term in enumerate(terms))

    digits = (one << bits) // (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239))
    return tuple(digits >> 32 * at & 0xFFFFFFFF for at in reversed(range(count)))
