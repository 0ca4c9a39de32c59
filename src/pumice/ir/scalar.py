"""The scalar operations that `Elementwise` and the reductions apply."""

from enum import StrEnum, auto

from pumice.ir.types import DType, Number


class Scalar(StrEnum):
    """Each has PyTorch's meaning, for NaN, infinities and negative operands too."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # rounds toward zero on integers
    FMOD = auto()  # has the sign of the dividend
    POW = auto()
    MIN = auto()
    MAX = auto()
    NEG = auto()
    ABS = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # halves go to the even neighbour
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ERF = auto()
    NORMAL_CDF = auto()  # as (1 + erf) / 2 has it, but in fewer steps
    ATAN2 = auto()
    LOG_ADD_EXP = auto()
    SIGN_BIT = auto()
    SHIFT_LEFT = auto()  # shifts are by less than the type's width
    SHIFT_RIGHT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    WHERE = auto()
    REQUIRE = auto()  # its operand, which must be true
    REQUIRE_INVERTIBLE = auto()  # likewise, each with an error of its own
    REQUIRE_POSITIVE_DEFINITE = auto()
    REQUIRE_CONVERGED = auto()


def _named(names: str) -> frozenset[Scalar]:
    return frozenset(map(Scalar, names.split()))


COMPARISONS = _named("eq ne lt le sign_bit")
_FLOAT_FUNCTIONS = _named(
    "floor ceil trunc round sqrt rsqrt exp expm1 log log1p sin cos tanh erf normal_cdf sign_bit"
)
CHECKS = _named("require require_invertible require_positive_definite require_converged")
_UNARY = _FLOAT_FUNCTIONS | CHECKS | _named("neg abs not")
_FOR_FLOATS = _FLOAT_FUNCTIONS | _named("atan2 log_add_exp")
_FOR_INTEGERS = _named("shift_left shift_right")
_FOR_BITS = _named("and or xor not")
_FOR_NUMBERS = _named("sub div fmod pow neg abs")


def arity(function: Scalar) -> int:
    return 1 if function in _UNARY else 3 if function is Scalar.WHERE else 2


def accepts(function: Scalar, dtype: DType) -> bool:
    if dtype is DType.BOOL:
        return function not in _FOR_FLOATS | _FOR_INTEGERS | _FOR_NUMBERS
    barred = _FOR_INTEGERS | _FOR_BITS if dtype.is_float else _FOR_FLOATS
    return function not in CHECKS and function not in barred


def combines(kind: Scalar, dtype: DType) -> bool:
    """Whether elements of `dtype` can be reduced with `kind`."""
    return kind in (Scalar.ADD, Scalar.MUL, Scalar.MAX, Scalar.MIN, Scalar.LOG_ADD_EXP) and accepts(
        kind, dtype
    )


def identity(kind: Scalar, dtype: DType) -> Number:
    """The result of reducing no elements with `kind`."""
    least, greatest = dtype.limits
    identities = {
        Scalar.ADD: 0,
        Scalar.MUL: 1,
        Scalar.MAX: least,
        Scalar.MIN: greatest,
        Scalar.LOG_ADD_EXP: least,
    }
    return dtype.convert(identities[kind])
