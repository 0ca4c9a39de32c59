"""Functions that Vulkan lacks, leaves undefined at the edges, or computes too roughly.

float32 builds on the hardware's `exp`. float64 has no such instruction, so it uses series.
"""

import math
from collections.abc import Sequence

from pumice.spirv import F32, F64, I32, U32, Glsl, Opcode, Register

# log2(erfc(x)) / -x on [0, 4], fitted so that erf is within 8e-8.
_ERFC_EXPONENT = (
    1.62791373, 0.918328638, 0.148963696, -0.0294525661, 0.00230228503, 0.000461552682, -0.000100217782,
)  # fmt: skip
# log2 of the normal distribution's tail, fitted so that GELU is within 5e-7. It keeps falling beyond the fit.
_TAIL_EXPONENT = (-1, -1.15107016, -0.459368184, -0.0523880656, 0.00730068025, -0.000502870916)
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)
_LN2_PARTS = (6.93147180369123816490e-01, 1.90821492927058770002e-10)


def exp(x: Register) -> Register:
    if x.type == F32:
        return x.call(Glsl.Exp)
    bounded = (abs(x) > 750).select((x < 0).select(x.like(-750), 750), x)
    twos = (bounded * (1 / math.log(2))).call(Glsl.RoundEven)
    series = horner(_reduced(bounded, twos, _LN2_PARTS), [1 / math.factorial(n) for n in range(14)])
    exponent = twos.to(I32)
    return series * power_of_two(x, exponent >> 1) * power_of_two(x, exponent - (exponent >> 1))


def expm1(x: Register) -> Register:
    series = x * horner(x, [1 / math.factorial(n + 1) for n in range(7 if x.type == F32 else 13)])
    return (abs(x) < 0.25).select(series, exp(x) - 1)


def log(x: Register) -> Register:
    """Within a rounding or so, unlike the hardware's: models truncate logarithms to find buckets."""
    tiny = x < (2.0**-100 if x.type == F32 else 2.0**-1000)
    scaled = tiny.select(x * 2.0**64, (x > 2.0**100).select(x * 2.0**-64, x))
    exponent = exponent_of(scaled * math.sqrt(2))
    twos = (exponent + tiny.select(exponent.like(-64), (x > 2.0**100).select(exponent.like(64), 0))).to(
        x.type
    )
    high, low = (0.693145751953125, 1.428606765330187e-06) if x.type == F32 else _LN2_PARTS
    rest = _log_series(scaled * power_of_two(x, -exponent) - 1)
    with x.function.exact():
        result = twos * high + (twos * low + rest)
    finite = (x < math.inf).select(result, x)
    return (x > 0).select(finite, x.eq(0).select(x.like(-math.inf), math.nan))


def log1p(x: Register) -> Register:
    return (abs(x) < 0.25).select(_log_series(x), log(x + 1))


def tanh(x: Register) -> Register:
    size = (abs(x) > 20).select(20, abs(x))
    if x.type == F64:
        grown = expm1(size * 2)
        return with_sign_of(x, grown / (grown + 2))
    return (size < 0.3).select(x * horner(x * x, _TANH_SERIES), with_sign_of(x, 1 - 2 / (exp(size * 2) + 1)))


def erf(x: Register) -> Register:
    if x.type == F64:
        return _erf64(x)
    size = (abs(x) > 4).select(4, abs(x))
    far = 1 - (-size * horner(size, _ERFC_EXPONENT)).call(Glsl.Exp2)
    near = x * horner(x * x, [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10)])
    return (size < 0.125).select(near, with_sign_of(x, far))


def normal_cdf(x: Register) -> Register:
    if x.type == F64:
        return _erf64(x * math.sqrt(0.5)) * 0.5 + 0.5
    tail = horner(abs(x), _TAIL_EXPONENT).call(Glsl.Exp2)
    return (x < 0).select(tail, 1 - tail)


def round_even(x: Register) -> Register:
    if x.type == F32:
        return x.call(Glsl.RoundEven)
    below = x.call(Glsl.Floor)  # lavapipe's own gives 1 for a float64 1.5
    up = (x - below > 0.5) | (x - below).eq(0.5) & _is_odd(below)
    return up.select(below + 1, below)


def log_add_exp(a: Register, b: Register) -> Register:
    larger = (a < b).select(b, a)
    return a.eq(b).select(a + math.log(2), larger + log1p(exp(-abs(a - b))))


def power(base: Register, exponent: Register) -> Register:
    size = abs(base)
    result = size.eq(1).select(1, exp(exponent * log(size)))
    whole = exponent.eq(exponent.call(Glsl.Floor))
    # By squaring, a small whole power is exact wherever it can be.
    count, square, product = (abs(exponent) < 64).select(abs(exponent), 0).to(U32), size, size.like(1)
    for bit in range(6):
        product, square = (count >> bit & 1).eq(1).select(product * square, product), square * square
    is_usable = (product > 2.0**-100) & ((exponent > 0) | (product < 2.0**100))
    in_range = whole & (abs(exponent) < 64) & is_usable
    result = in_range.select((exponent < 0).select(1 / product, product), result)
    odd = whole & _is_odd(exponent)
    negated = odd.select(-result, (whole | size.eq(math.inf) | size.eq(0)).select(result, math.nan))
    return exponent.eq(0).select(1, base.sign_bit().select(negated, result))


def fmod(a: Register, b: Register) -> Register:
    """Long division, in which every step is exact."""
    k = a.function
    gap = exponent_of(a) - exponent_of(b)
    valid = (abs(a) < math.inf) & (abs(b) > 0)
    steps = (valid & (abs(a) >= abs(b))).select(gap + 1, 0).to(U32)
    rest = k.variable(abs(a))
    with k.exact():
        divisor = k.variable(abs(b) * power_of_two(a, gap >> 1) * power_of_two(a, gap - (gap >> 1)))
        with k.loop(0, steps, trip_count=a.type.bits):
            left, right = rest.get(), divisor.get()
            rest.set((left >= right).select(left - right, left))
            divisor.set(right * 0.5)
    return valid.select(with_sign_of(a, rest.get()), math.nan)


def exponent_of(x: Register) -> Register:
    shift, bias = (23, 127) if x.type == F32 else (20, 1023)
    return (x.high_word() >> shift & 2 * bias + 1).bitcast(I32) - bias


def power_of_two(like: Register, exponent: Register) -> Register:
    if like.type == F32:
        return (exponent + 127 << 23).bitcast(F32)
    k = like.function
    words = k.compute(
        Opcode.CompositeConstruct, U32.vector(2), k.u32(0), (exponent + 1023 << 20).bitcast(U32)
    )
    return words.bitcast(F64)


def _is_odd(whole: Register) -> Register:
    return (whole * 0.5).ne((whole * 0.5).call(Glsl.Floor))


def with_sign_of(x: Register, magnitude: Register) -> Register:
    return x.sign_bit().select(-magnitude, magnitude)


def horner(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduced(x: Register, multiple: Register, parts: Sequence[float]) -> Register:
    """`x - multiple * sum(parts)`. The leading parts end in zero bits, so their products are exact."""
    with x.function.exact():
        for part in parts:
            x = x - multiple * part
    return x


def _log_series(x: Register) -> Register:
    """log(1 + x) for small x."""
    ratio = x / (x + 2)
    tail = ratio * ratio * horner(ratio * ratio, [2 / (2 * n + 3) for n in range(4 if x.type == F32 else 10)])
    return x - ratio * (x - tail)  # the division's error touches only the small term


def _erf64(x: Register) -> Register:
    k, size = x.function, (abs(x) > 6).select(6, abs(x))
    term, total = k.variable(size), k.variable(size)
    with k.loop(3, 240, 2, trip_count=120) as odd:
        term.set(term.get() * (size * size * 2) / odd.to(F64))
        total.set(total.get() + term.get())
    result = total.get() * exp(-size * size) * (2 / math.sqrt(math.pi))
    return with_sign_of(x, (size >= 6).select(1, result))
