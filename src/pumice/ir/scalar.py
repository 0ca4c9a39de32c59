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


COMPARISONS = frozenset({Scalar.EQ, Scalar.NE, Scalar.LT, Scalar.LE, Scalar.SIGN_BIT})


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
