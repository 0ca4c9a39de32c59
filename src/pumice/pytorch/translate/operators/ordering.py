"""Scans, sorting, and what follows from an order."""

from functools import partial

from pumice.ir import (
    DType,
    Operand,
    Scalar,
    Size,
    TensorType,
    Value,
    as_value,
    build,
    elementwise,
    fill,
    where,
)
from pumice.ir.selection import first_in_order
from pumice.ir.size_classes import likely_at_most, surely_at_most
from pumice.pytorch.translate.operators.comparisons import common_dtype
from pumice.pytorch.translate.operators.indexing import at_least_1d
from pumice.pytorch.translate.registry import aten, axis_of, translates

_MOST_COUNTED = 128


def _cumulative(kind: Scalar, x: Value, dim: int, *, out: TensorType) -> Value:
    return build.scan(kind, x.to(out.dtype).to(out.dtype.arithmetic), axis_of(x, dim)) if x.rank else x


def _running_extreme(kind: Scalar, x: Value, dim: int) -> list[Value]:
    line, axis = at_least_1d(x), axis_of(x, dim)
    best = build.scan(kind, line, axis)
    places = build.scan(
        Scalar.MAX, where(line.eq(best) | line.ne(line), build.iota(line.shape, axis), 0), axis
    )
    return [build.reshape(best, x.shape), build.reshape(places, x.shape)]


translates(aten.cumsum.default)(partial(_cumulative, Scalar.ADD))
translates(aten.cumprod.default)(partial(_cumulative, Scalar.MUL))
translates(aten.logcumsumexp.default)(partial(_cumulative, Scalar.LOG_ADD_EXP))
translates(aten.cummax.default)(partial(_running_extreme, Scalar.MAX))
translates(aten.cummin.default)(partial(_running_extreme, Scalar.MIN))


def _ranked(x: Value, dim: int, descending: bool, first: Size, count: Size, out: TensorType) -> list[Value]:
    """The elements from `first` on in sorted order, and where they stood."""
    line, axis = at_least_1d(x), axis_of(x, dim)
    places = build.narrow(first_in_order(line, axis, first + count, descending), axis, first, count)
    values = build.take_along(line, axis, places)
    return [build.reshape(values, out.shape), build.reshape(places, out.shape)]


@translates(aten.sort.default, aten.sort.stable)
def sort(
    x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None, out: TensorType
) -> list[Value]:
    return _ranked(x, dim, descending, 0, at_least_1d(x).shape[dim], out)


@translates(aten.topk.default, keeps_precision=True)  # rounded candidates could come in another order
def top(
    x: Value, k: Size, dim: int = -1, largest: bool = True, _sorted: bool = True, *, out: TensorType
) -> list[Value]:
    return _ranked(x, dim, largest, 0, k, out)


@translates(aten.kthvalue.default, keeps_precision=True)
def kth_value(x: Value, k: Size, dim: int = -1, _keepdim: bool = False, *, out: TensorType) -> list[Value]:
    return _ranked(x, dim, False, k - 1, 1, out)


def _median(
    skips_nan: bool, x: Value, dim: int | None = None, _keepdim: bool = False, *, out: TensorType
) -> list[Value] | Value:
    line, axis = (build.reshape(x, [x.numel]), 0) if dim is None else (at_least_1d(x), axis_of(x, dim))
    numbers = build.reduce(Scalar.ADD, line.eq(line).to(DType.INT32), [axis])
    rank = (numbers - 1) / 2
    if not skips_nan:  # NaN sorts last, so the first of them follows the numbers
        rank = where(numbers < line.shape[axis], numbers, rank)
    places = build.gather(build.sort(line, axis), build.along(line, axis, rank), rank.shape)
    values = build.reshape(build.gather(line, build.along(line, axis, places), rank.shape), out.shape)
    return values if dim is None else [values, build.reshape(places, out.shape)]


translates(aten.median.default, aten.median.dim)(partial(_median, False))
translates(aten.nanmedian.default, aten.nanmedian.dim)(partial(_median, True))


@translates(aten.mode.default)
def mode(x: Value, dim: int = -1, _keepdim: bool = False, *, out: TensorType) -> list[Value]:
    """The least of the most frequent elements, and where it last stands."""
    line, axis = at_least_1d(x), axis_of(x, dim)
    values, places = _ranked(line, axis, False, 0, line.shape[axis], line.type)
    ranks = build.iota(line.shape, axis)
    before = build.gather(values, build.along(line, axis, elementwise(Scalar.MAX, ranks - 1, 0)), line.shape)
    lengths = ranks - build.scan(Scalar.MAX, where(values.ne(before), ranks, 0), axis)
    is_longest = lengths.eq(build.reduce(Scalar.MAX, lengths, [axis]))
    end = build.reduce(Scalar.MIN, where(is_longest, ranks, line.shape[axis]), [axis])
    found = (build.take_along(y, axis, end) for y in (values, places))
    return [build.reshape(y, out.shape) for y in found]


@translates(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    sequence: Value,
    wanted: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """In a short sequence it counts the elements that come first. In a long one it bisects."""
    dtype, last, length = common_dtype(sequence, wanted), sequence.rank - 1, sequence.shape[-1]
    keys, sequence = as_value(wanted, dtype), sequence.to(dtype)

    def is_earlier(element: Value, key: Value) -> Value:
        return ~(element > key) if right or side == "right" else ~(element >= key)

    if likely_at_most(length, _MOST_COUNTED):
        row = build.unsqueeze(sequence, last) if last else sequence
        earlier = is_earlier(row, build.unsqueeze(keys, keys.rank)).to(DType.INT32)
        return build.reshape(build.reduce(Scalar.ADD, earlier, [earlier.rank - 1]), keys.shape)
    if sorter is not None:
        sequence = build.gather(sequence, build.along(sequence, last, sorter), sequence.shape)
    # A last element makes every position valid, even in a sequence whose dynamic length is zero.
    sequence, count = (
        build.pad(sequence, [0] * (last + 1), [*[0] * last, 1]),
        fill(0, DType.INT32, keys.shape),
    )
    steps = next(x for x in (8, 12, 16, 20, 24, 30, 31) if surely_at_most(length, 2**x - 1) or x == 31)
    for step in reversed(range(steps)):
        place = elementwise(Scalar.MIN, count + (2**step - 1), length)
        element = build.gather(sequence, build.along(sequence, last, place), keys.shape)
        count = where((place < length) & is_earlier(element, keys), place + 1, count)
    return count


@translates(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return search_sorted(boundaries, x, right=right)
