"""The primitives in NumPy, for values that are known while compiling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.ir import Array, Scalar, Size, Value, ops
from pumice.ir.indexing import affine_strides, axes, flatten
from pumice.ir.scalar import CHECKS
from pumice.ir.symbolic import hint, substitute
from pumice.passes.large_arrays import concatenated, converted


class NotEvaluableError(Exception):
    """The value is left for the device, which has a kernel for it or will report its error."""


def evaluate(value: Value) -> Array:
    """The elements of a value that depends on no input and no symbol."""
    operands = [evaluate(operand) for operand in value.operands]
    with np.errstate(all="ignore"):
        result = converted(np.asarray(_apply(value, operands)), value.dtype.numpy)
    return np.broadcast_to(result, _numbers(value.shape))


def _apply(value: Value, operands: list[Array]) -> Any:
    shape = _numbers(value.shape)
    match value.op:
        case ops.Constant(weight):
            return weight.array
        case ops.Fill(number):
            return np.array(number, value.dtype.numpy)
        case ops.Iota(expression):
            return _over(shape, expression)
        case ops.Cast():
            return operands[0]
        case ops.View(index):
            return _view(operands[0], index, shape)
        case ops.Pad(before):
            result = np.full(shape, operands[1], value.dtype.numpy)
            spans = zip(_numbers(before), operands[0].shape, strict=True)
            result[tuple(slice(start, start + size) for start, size in spans)] = operands[0]
            return result
        case ops.Concat(axis):
            return concatenated(operands, axis)
        case ops.Gather():
            return _gather(value.op, operands[0], operands[1:], shape)
    wide = [
        array.astype(x.dtype.arithmetic.numpy, copy=False)
        for x, array in zip(value.operands, operands, strict=True)
    ]
    match value.op:
        case ops.Elementwise(function) if function not in CHECKS:
            return _FUNCTIONS[function](*wide)
        case ops.Reduce(kind, axes):
            exact = np.float64 if value.dtype.is_float else value.dtype.numpy
            return _FUNCTIONS[kind].reduce(wide[0], axis=axes, dtype=exact, keepdims=True)  # type: ignore[attr-defined]
        case ops.Scan(kind, axis):
            exact = np.float64 if value.dtype.is_float else value.dtype.numpy
            return _FUNCTIONS[kind].accumulate(wide[0], axis=axis, dtype=exact)  # type: ignore[attr-defined]
        case ops.Matmul():
            return wide[0] @ wide[1]
    raise NotEvaluableError


def _numbers(sizes: Sequence[Size]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def _over(shape: tuple[int, ...], expression: Size) -> Any:
    grids = np.indices(shape, sparse=True)
    return substitute(expression, {f"i{axis}": grid for axis, grid in enumerate(grids)})


def _view(source: Array, index: Sequence[Size], shape: tuple[int, ...]) -> Array:
    if shape[::-1] == source.shape and tuple(index) == axes(shape)[::-1]:
        return source.T  # whatever its strides, without a copy
    linear = affine_strides(flatten(tuple(index), source.shape), shape)
    if linear is None:
        return np.asarray(source[tuple(_over(shape, position) for position in index)])
    strides = [stride * source.itemsize for stride in _numbers(linear[1])]
    bits = np.ascontiguousarray(source).reshape(-1).view(f"u{source.itemsize}")
    return np.lib.stride_tricks.as_strided(bits[hint(linear[0]) :], shape, strides).view(source.dtype)


def _gather(op: ops.Gather, table: Array, lookups: list[Array], shape: tuple[int, ...]) -> Array:
    grids, pending = np.indices(shape, sparse=True), iter(lookups)
    index = tuple(next(pending).astype(np.int64) if axis is None else grids[axis] for axis in op.sources)
    for positions, size in zip(index, table.shape, strict=True):
        if positions.max() >= size or positions.min() < (-size if op.wraps else 0):
            raise NotEvaluableError
    return table[index]


def _dividing(
    on_integers: Callable[[Array, Array], Array], on_floats: Callable[..., Any]
) -> Callable[..., Any]:
    def divide(a: Array, b: Array) -> Any:
        if a.dtype.kind == "f":
            return on_floats(a, b)
        if not b.all():
            raise NotEvaluableError
        return on_integers(a, b)

    return divide


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "f" and (exponent < 0).any():
        raise NotEvaluableError
    return np.asarray(np.power(base, exponent))


_FUNCTIONS: dict[Scalar, Callable[..., Any]] = {
    Scalar.ADD: np.add,
    Scalar.SUB: np.subtract,
    Scalar.MUL: np.multiply,
    Scalar.DIV: _dividing(lambda a, b: (a - np.fmod(a, b)) // b, np.divide),
    Scalar.FMOD: _dividing(np.fmod, np.fmod),
    Scalar.POW: _power,
    Scalar.MIN: np.minimum,
    Scalar.MAX: np.maximum,
    Scalar.NEG: np.negative,
    Scalar.ABS: np.abs,
    Scalar.FLOOR: np.floor,
    Scalar.CEIL: np.ceil,
    Scalar.TRUNC: np.trunc,
    Scalar.ROUND: np.rint,
    Scalar.SQRT: np.sqrt,
    Scalar.RSQRT: lambda x: 1 / np.sqrt(x),
    Scalar.EXP: np.exp,
    Scalar.EXPM1: np.expm1,
    Scalar.LOG: np.log,
    Scalar.LOG1P: np.log1p,
    Scalar.SIN: np.sin,
    Scalar.COS: np.cos,
    Scalar.TANH: np.tanh,
    Scalar.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Scalar.NORMAL_CDF: np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes=[np.float64]),
    Scalar.ATAN2: np.arctan2,
    Scalar.LOG_ADD_EXP: np.logaddexp,
    Scalar.SIGN_BIT: np.signbit,
    Scalar.SHIFT_LEFT: np.left_shift,
    Scalar.SHIFT_RIGHT: np.right_shift,
    Scalar.AND: np.bitwise_and,
    Scalar.OR: np.bitwise_or,
    Scalar.XOR: np.bitwise_xor,
    Scalar.NOT: np.invert,
    Scalar.EQ: np.equal,
    Scalar.NE: np.not_equal,
    Scalar.LT: np.less,
    Scalar.LE: np.less_equal,
    Scalar.WHERE: np.where,
}
