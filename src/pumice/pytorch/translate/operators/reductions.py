"""Reductions."""

import math
from collections.abc import Sequence
from functools import partial

from pumice.ir import DType, Scalar, Shape, Size, TensorType, Value, as_count, build, elementwise, ops, where
from pumice.ir.indexing import axes, flatten
from pumice.ir.symbolic import minimum, product
from pumice.pytorch.translate.operators.arithmetic import sqrt
from pumice.pytorch.translate.registry import aten, axis_of, translates

Dims = Sequence[int] | int | None
_LONG_ROW, _CHUNK = 1 << 15, 1 << 12
"""A longer row would be read again for a second reduction. A chunk of it stays in registers for both."""


def reduced_axes(x: Value, dims: Dims) -> list[int]:
    """The axes that `dims` names. An empty list names all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis_of(x, dim) for dim in dims) if x.rank else []


def _reduce(kind: Scalar, x: Value, dims: Dims = None, _keepdim: bool = False, *, out: TensorType) -> Value:
    x = x.to(out.dtype).to(out.dtype.arithmetic)
    return build.reshape(build.reduce(kind, x, reduced_axes(x, dims)).to(out.dtype), out.shape)


translates(aten.sum.default, aten.sum.dim_IntList)(partial(_reduce, Scalar.ADD))
translates(aten.prod.default, aten.prod.dim_int)(partial(_reduce, Scalar.MUL))
translates(aten.amax.default, aten.max.default)(partial(_reduce, Scalar.MAX))
translates(aten.amin.default, aten.min.default)(partial(_reduce, Scalar.MIN))


@translates(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Value, dims: Dims = None, _keepdim: bool = False, *, out: TensorType) -> Value:
    over = [] if dims == [] else reduced_axes(x, dims)
    return build.reshape(build.reduce(Scalar.MAX, x.to(DType.BOOL), over), out.shape)


@translates(aten.mean.default, aten.mean.dim, promote=True)
def mean(x: Value, dims: Dims = None, _keepdim: bool = False, *, out: TensorType) -> Value:
    return build.reshape(build.mean(x, reduced_axes(x, dims)).to(out.dtype), out.shape)


def _long_width(x: Value, over: Sequence[int]) -> int | None:
    width = product(x.shape[axis] for axis in over)
    return width if isinstance(width, int) and width > _LONG_ROW else None


def _chunked(x: Value, over: Sequence[int], width: int) -> tuple[Value, Size]:
    """As `[rows, chunks, _CHUNK]`, and each element's place in its row. The last two chunks may overlap."""
    kept = [axis for axis in range(x.rank) if axis not in over]
    rows = build.reshape(build.permute(x, [*kept, *over]), (product(x.shape[axis] for axis in kept), width))
    shape, alignment = (rows.shape[0], -(-width // _CHUNK), _CHUNK), math.gcd(width, _CHUNK)
    row, chunk, within = axes(shape)
    place = minimum(chunk * _CHUNK // alignment, (width - _CHUNK) // alignment) * alignment + within
    return build.view(rows, shape, (row, place)), place


def _iota(expression: Size, shape: Shape) -> Value:
    return Value(ops.Iota(expression), [], DType.INT32, shape)


def moments(x: Value, over: Sequence[int], correction: float = 0) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance, by the corrected two-pass algorithm.

    One pass cancels badly. Without the correction, a norm would magnify the rounding of equal elements' mean.
    """
    count = as_count(product(x.shape[axis] for axis in over), x.dtype)
    estimate = build.mean(x, over)
    deviations = x - estimate
    residue, squares = (build.reduce(Scalar.ADD, y, over) for y in (deviations, deviations * deviations))
    error = where(abs(residue) < math.inf, residue / count, 0)
    squares = where(squares < math.inf, elementwise(Scalar.MAX, squares - residue * error, 0), squares)
    average = estimate + error
    return average, x - average, squares / elementwise(Scalar.MAX, count - correction, 0)


@translates(aten.var_mean.correction, promote=True)
def variance_and_mean(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False, out: TensorType
) -> list[Value]:
    average, _, variance = moments(x, reduced_axes(x, dims), 1 if correction is None else correction)
    return [build.reshape(variance, out.shape), build.reshape(average, out.shape)]


@translates(aten.var.correction, promote=True)
def variance(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False, out: TensorType
) -> Value:
    return variance_and_mean(x, dims, correction=correction, out=out)[0]


@translates(aten.std.correction, promote=True)
def deviation(
    x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False, out: TensorType
) -> Value:
    return sqrt(variance(x, dims, correction=correction, out=out))


def extreme_and_place(kind: Scalar, x: Value, over: Sequence[int], places: Value) -> tuple[Value, Value]:
    """The least or greatest element, and the first of `places` at which it, or a NaN, stands."""
    best = build.reduce(kind, x, over)
    found = x.eq(best) | x.ne(x) if x.dtype.is_float else x.eq(best)
    return best, build.reduce(Scalar.MIN, where(found, places, DType.INT32.limits[1]), over)


def _extreme(
    kind: Scalar, x: Value, dim: int | None = None, _keepdim: bool = False, *, out: TensorType
) -> list[Value]:
    over = reduced_axes(x, dim)
    if (width := _long_width(x, over)) is None:
        shape = tuple(size if axis in over else 1 for axis, size in enumerate(x.shape))
        places = _iota(flatten(axes(shape), shape), shape)
    else:
        chunks, place = _chunked(x, over, width)
        (x, places), over = extreme_and_place(kind, chunks, [2], _iota(place, (1, *chunks.shape[1:]))), [1]
    return [build.reshape(result, out.shape) for result in extreme_and_place(kind, x, over, places)]


def _place(
    kind: Scalar, x: Value, dim: int | None = None, _keepdim: bool = False, *, out: TensorType
) -> Value:
    return _extreme(kind, x, dim, out=out)[1]


translates(aten.max.dim)(partial(_extreme, Scalar.MAX))
translates(aten.min.dim)(partial(_extreme, Scalar.MIN))
translates(aten.argmax.default)(partial(_place, Scalar.MAX))
translates(aten.argmin.default)(partial(_place, Scalar.MIN))
