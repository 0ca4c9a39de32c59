"""Scans, sorting, and what follows from an order."""

from functools import partial

from pumice.ir import DType, Operand, Scalar, Size, TensorType, Value, as_value, build, where
from pumice.pytorch.translate.operators.comparisons import common_dtype
from pumice.pytorch.translate.operators.indexing import at_least_1d
from pumice.pytorch.translate.registry import aten, axis_of, translates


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
    places = build.narrow(build.sort(line, axis, descending), axis, first, count)
    values = build.gather(line, build.along(line, axis, places), places.shape)
    return [build.reshape(values, out.shape), build.reshape(places, out.shape)]


@translates(aten.sort.default, aten.sort.stable)
def sort(
    x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None, out: TensorType
) -> list[Value]:
    return _ranked(x, dim, descending, 0, at_least_1d(x).shape[dim], out)


@translates(aten.topk.default)
def top(
    x: Value, k: Size, dim: int = -1, largest: bool = True, _sorted: bool = True, *, out: TensorType
) -> list[Value]:
    return _ranked(x, dim, largest, 0, k, out)


@translates(aten.kthvalue.default)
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
    """Counts the elements that come first, which takes no notice of their order."""
    dtype = common_dtype(sequence, wanted)
    keys = as_value(wanted, dtype)
    sequence, column = sequence.to(dtype), build.unsqueeze(keys, keys.rank)
    row = build.unsqueeze(sequence, sequence.rank - 1) if sequence.rank > 1 else sequence
    earlier = ~(row > column) if right or side == "right" else ~(row >= column)
    return build.reshape(build.reduce(Scalar.ADD, earlier.to(DType.INT32), [earlier.rank - 1]), keys.shape)


@translates(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return search_sorted(boundaries, x, right=right)


@translates(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Value, *, output_size: Size | None = None, out: TensorType) -> Value:
    return search_sorted(build.scan(Scalar.ADD, repeats, 0), build.iota(out.shape, 0), right=True)
