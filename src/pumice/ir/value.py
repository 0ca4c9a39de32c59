"""Values: the nodes of a graph, with Python's operators to make more of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir import ops
from pumice.ir.indexing import Shape
from pumice.ir.scalar import COMPARISONS, Scalar
from pumice.ir.symbolic import Expr, Size, fits_int32
from pumice.ir.types import DType, Number, TensorType

_serials = itertools.count()
_WORD = 2**32


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a value comes from."""

    operator: str
    module: str = ""
    line: str = ""
    keeps_precision: bool = False
    """It is a step of an algorithm, such as an FFT, that passes must neither narrow nor quantise."""


class Value:
    """A tensor, and the primitive that computes it. `==` is identity; `eq` compares elements."""

    __slots__ = ("op", "operands", "origin", "serial", "type")

    def __init__(self, op: ops.Op, operands: Sequence[Value], dtype: DType, shape: Sequence[Size]) -> None:
        self.op, self.operands, self.type = op, tuple(operands), TensorType(dtype, tuple(shape))
        self.origin: Origin | None = None
        self.serial = next(_serials)  # operands are older, so this orders a graph

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Size:
        return self.type.numel

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.type}>"

    def to(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else Value(ops.Cast(), [self], dtype, self.shape)

    def eq(self, other: Operand) -> Value:
        return elementwise(Scalar.EQ, self, other)

    def ne(self, other: Operand) -> Value:
        return elementwise(Scalar.NE, self, other)

    def __add__(self, other: Operand) -> Value:
        return elementwise(Scalar.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return elementwise(Scalar.SUB, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise(Scalar.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise(Scalar.MUL, self, other)

    def __pow__(self, other: Operand) -> Value:
        return elementwise(Scalar.POW, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise(Scalar.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise(Scalar.DIV, other, self)

    def __and__(self, other: Operand) -> Value:
        return elementwise(Scalar.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return elementwise(Scalar.OR, self, other)

    def __lt__(self, other: Operand) -> Value:
        return elementwise(Scalar.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return elementwise(Scalar.LE, self, other)

    def __gt__(self, other: Operand) -> Value:
        return elementwise(Scalar.LT, other, self)

    def __ge__(self, other: Operand) -> Value:
        return elementwise(Scalar.LE, other, self)

    def __neg__(self) -> Value:
        return elementwise(Scalar.NEG, self)

    def __abs__(self) -> Value:
        return elementwise(Scalar.ABS, self)

    def __invert__(self) -> Value:
        return elementwise(Scalar.NOT, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while a graph is built; use where()")

    __radd__, __rmul__ = __add__, __mul__


Operand: TypeAlias = Value | Number | Expr


def fill(number: Number, dtype: DType, shape: Sequence[Size] = ()) -> Value:
    return Value(ops.Fill(dtype.convert(number)), [], dtype, shape)


def as_value(operand: Operand, dtype: DType) -> Value:
    """A tensor, a number or a symbolic size as a tensor of `dtype`."""
    if not isinstance(operand, Expr):
        return operand.to(dtype) if isinstance(operand, Value) else fill(operand, dtype)
    if fits_int32(operand) or (dtype.is_integer and dtype.itemsize <= 4):
        return as_count(operand, dtype)
    # The host computes a size exactly, but passes it in signed words. A small one has a high word of zero.
    high, wide = (operand + _WORD // 2) // _WORD, dtype.arithmetic if dtype.is_float else DType.INT64
    return (as_value(high, wide) * _WORD + as_count(operand - high * _WORD, wide)).to(dtype)


def as_count(size: Size, dtype: DType) -> Value:
    """For a size that is known to fit in 32 bits, as the length of any loop does."""
    return (
        fill(size, dtype) if isinstance(size, int) else Value(ops.Iota(size), [], DType.INT32, ()).to(dtype)
    )


def elementwise(function: Scalar, *operands: Operand) -> Value:
    """Numbers take the type of the tensors beside them. Nothing else is converted."""
    data = operands[1:] if function is Scalar.WHERE else operands
    dtype = max((x.dtype for x in data if isinstance(x, Value)), key=lambda dtype: dtype.itemsize)
    values = [x if isinstance(x, Value) else as_value(x, dtype.arithmetic) for x in operands]
    result = DType.BOOL if function in COMPARISONS else dtype
    return Value(ops.Elementwise(function), values, result, broadcast_shapes(*(x.shape for x in values)))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return elementwise(Scalar.WHERE, condition, if_true, if_false)


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]
