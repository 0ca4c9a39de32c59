"""Writing into copies of tensors: at slices, and at positions that tensors hold."""

from collections.abc import Sequence

from pumice.errors import UnsupportedError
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
from pumice.ir.graph import behind_views
from pumice.ir.scalar import identity
from pumice.ir.size_classes import likely_at_most
from pumice.pytorch.translate.operators.arithmetic import divide
from pumice.pytorch.translate.operators.indexing import advanced_sources, at_least_1d
from pumice.pytorch.translate.operators.views import slice_bound
from pumice.pytorch.translate.registry import aten, axis_of, translates

_KINDS = {
    "add": Scalar.ADD,
    "sum": Scalar.ADD,
    "mean": Scalar.ADD,
    "multiply": Scalar.MUL,
    "prod": Scalar.MUL,
    "amax": Scalar.MAX,
    "amin": Scalar.MIN,
}
_IN_PLACE_FROM = 1 << 12
"""Elements left untouched from which writing in place beats a rewrite that fuses with its neighbours."""


@translates(aten.slice_scatter.default)
def slice_scatter(
    x: Value, part: Value, dim: int = 0, start: Size | None = None, _end: object = None, step: int = 1
) -> Value:
    axis, part = axis_of(x, dim), part.to(x.dtype)
    first, length = slice_bound(start or 0, x.shape[axis]), part.shape[axis]
    if length == x.shape[axis] or length == 0:
        return x if length == 0 else part
    if step == 1 and likely_at_most(x.numel - part.numel, _IN_PLACE_FROM - 1):
        after = build.narrow(x, axis, first + length, x.shape[axis] - first - length)
        return build.concat([build.narrow(x, axis, 0, first), part, after], axis)
    positions = build.iota(part.shape, axis) * step + first
    return build.scatter(x, build.along(x, axis, positions), part, distinct=True)


@translates(aten.select_scatter.default)
def select_scatter(x: Value, part: Value, dim: int, index: Size) -> Value:
    return slice_scatter(x, build.unsqueeze(part, axis_of(x, dim)), dim, index)


@translates(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Value, dim: int, positions: Value, source: Operand, *, reduce: str | None = None) -> Value:
    axis = axis_of(x, dim)
    number = build.number_in(behind_views(source)) if isinstance(source, Value) else source
    is_one_hot = build.number_in(behind_views(x)) is not None and reduce is None
    if number is None or not (
        is_one_hot
        and x.rank
        and 0 not in x.shape
        and positions.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    ):
        return scatter_reduce(x, dim, positions, source, reduce)
    # As in cross entropy's gradient. A comparison fuses into its readers, and the lookup checks the range.
    places = build.iota(x.shape, axis)
    chosen = build.gather(build.iota([x.shape[axis]], 0), [positions], positions.shape)
    return where(places.eq(chosen), as_value(number, x.dtype), x)


@translates(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, positions: Value, source: Value) -> Value:
    return scatter_reduce(x, dim, positions, source, "sum")


@translates(aten.scatter_reduce.two)
def scatter_reduce(
    x: Value, dim: int, positions: Value, source: Operand, how: str | None, *, include_self: bool = True
) -> Value:
    if 0 in positions.shape:
        return x
    lookup, updates = at_least_1d(positions), as_value(source, x.dtype)
    for axis in range(updates.rank):
        updates = build.narrow(updates, axis, 0, lookup.shape[axis])
    sources = build.along(lookup, axis_of(x, dim), lookup)
    return _combined(x, sources, build.broadcast(updates, lookup.shape), how, include_self)


@translates(aten.index_reduce.default)
def index_reduce(
    x: Value, dim: int, positions: Value, source: Value, how: str | None, *, include_self: bool = True
) -> Value:
    source, axis = at_least_1d(source), axis_of(x, dim)
    lookup = build.reshape(positions, (positions.numel, *[1] * (source.rank - axis - 1)))
    return _combined(x, build.along(source, axis, lookup), source, how, include_self)


@translates(aten.index_copy.default)
def index_copy(x: Value, dim: int, positions: Value, source: Value) -> Value:
    return index_reduce(x, dim, positions, source, None)


@translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, positions: Value, number: Operand) -> Value:
    """PyTorch 2.11's decomposition writes in place for a permuted tensor, which breaks tracing."""
    line, axis = at_least_1d(x), axis_of(x, dim)
    lookup = build.reshape(positions, (positions.numel, *[1] * (line.rank - axis - 1)))
    shape = (*line.shape[:axis], positions.numel, *line.shape[axis + 1 :])
    updates = build.broadcast(as_value(number, x.dtype), shape)
    return _combined(x, build.along(line, axis, lookup), updates, None, wraps=True)


@translates(aten.index_add.default)
def index_add(x: Value, dim: int, positions: Value, source: Value, *, alpha: Operand = 1) -> Value:
    return index_reduce(x, dim, positions, source * alpha, "sum")


@translates(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Value, indices: Sequence[Value | None], updates: Value, accumulate: bool = False) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    (first, mask), *others = given.items()
    if mask.dtype in (DType.BOOL, DType.UINT8) and not others:
        trailing, selected = x.rank - first - mask.rank, mask.to(DType.BOOL)
        mask = build.reshape(selected, (*mask.shape, *[1] * trailing))
        if any(size != 1 for size in updates.shape[: max(updates.rank - trailing, 0)]):
            updates = _one_for_each(x, first, selected, updates.to(x.dtype))
        else:
            updates = build.reshape(updates.to(x.dtype), updates.shape[max(updates.rank - trailing, 0) :])
        return where(mask, x + updates if accumulate else updates, x)
    sources, shape = advanced_sources(x, indices)
    updates = build.broadcast(
        build.reshape(updates, updates.shape[max(updates.rank - len(shape), 0) :]), shape
    )
    return _combined(x, sources, updates, "sum" if accumulate else None, wraps=True)


def _one_for_each(x: Value, first: int, mask: Value, updates: Value) -> Value:
    """The updates of `x[..., mask] = updates`, each in its place. The mask begins at the axis `first`."""
    rank, ones = x.rank - mask.rank + 1, [1] * (x.rank - first - mask.rank)
    updates = build.reshape(updates, (*[1] * (rank - updates.rank), *updates.shape[-rank:]))
    count, flat = updates.shape[first], build.reshape(mask, [mask.numel]).to(DType.INT32)
    fits = elementwise(
        Scalar.REQUIRE, build.reduce(Scalar.ADD, flat, [0]).eq(count) | as_value(count, flat.dtype).eq(1)
    )
    places = where(
        fits & flat.eq(1), elementwise(Scalar.MIN, build.scan(Scalar.ADD, flat, 0), count) - 1, count
    )
    spare = [int(axis == first) for axis in range(rank)]
    table = build.broadcast(updates, (*x.shape[:first], count, *x.shape[first + mask.rank :]))
    sources: list[int | Value] = [
        *range(first),
        build.reshape(places, (*mask.shape, *ones)),
        *range(first + mask.rank, x.rank),
    ]
    return build.gather(build.pad(table, [0] * rank, spare), sources, x.shape)


@translates(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value, *, out: TensorType) -> Value:
    chosen = build.reshape(build.broadcast(mask, out.shape), [out.numel])
    if 0 in source.shape:
        raise UnsupportedError("its source is empty")
    positions = where(chosen, build.scan(Scalar.ADD, chosen.to(DType.INT32), 0) - 1, 0)
    taken = build.gather(build.reshape(source, [source.numel]), [positions], chosen.shape)
    return where(mask, build.reshape(taken, out.shape), x)


def _combined(
    x: Value,
    sources: Sequence[int | Value],
    updates: Value,
    how: str | None,
    include_self: bool = True,
    wraps: bool = False,
) -> Value:
    if how is None:
        return build.reshape(build.scatter(at_least_1d(x), sources, updates, wraps=wraps), x.shape)
    kind, start = _KINDS[how], at_least_1d(x).to(x.dtype.arithmetic)
    ones = fill(1, DType.INT32, updates.shape)
    counts = build.scatter(fill(0, DType.INT32, start.shape), sources, ones, Scalar.ADD, wraps=wraps)
    if not include_self:
        start = where(counts > 0, identity(kind, start.dtype), start)
    result = build.scatter(start, sources, updates, kind, wraps=wraps)
    if how == "mean":
        divisor = counts + 1 if include_self else where(counts > 0, counts, 1)
        result = divide(result, divisor, rounding_mode=None if x.dtype.is_float else "floor", out=result.type)
    return build.reshape(result, x.shape)


@translates(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, part: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    along, others = build.iota(part.shape, part.rank - 1), iter(range(part.rank))
    moved = {axis_of(x, dim1): along + max(-offset, 0), axis_of(x, dim2): along + max(offset, 0)}
    sources: list[int | Value] = [moved[axis] if axis in moved else next(others) for axis in range(x.rank)]
    return build.scatter(x, sources, part, distinct=True)


@translates(aten.put.default)
def put(x: Value, positions: Value, source: Value, accumulate: bool = False) -> Value:
    flat, lookup, updates = (build.reshape(y, [y.numel]) for y in (x, positions, source))
    return build.reshape(
        _combined(flat, [lookup], updates, "sum" if accumulate else None, wraps=True), x.shape
    )


@translates(aten.nonzero_static.default)
def nonzero_static(x: Value, *, size: Size, fill_value: int = -1) -> Value:
    chosen = build.reshape(x.to(DType.BOOL), [x.numel])
    rows = build.scan(Scalar.ADD, chosen.to(DType.INT32), 0) - 1
    places = [
        build.reshape(build.broadcast(build.iota(x.shape, axis), x.shape), (x.numel, 1))
        for axis in range(x.rank)
    ]
    is_kept = build.unsqueeze(chosen & (rows < size), 1)
    targets, blank = (
        where(is_kept, build.unsqueeze(rows, 1), 0),
        fill(fill_value, DType.INT64, (size + 1, x.rank)),
    )
    listed = build.scatter(blank, [targets, 1], build.concat(places, 1), distinct=True, enabled=is_kept)
    return build.narrow(listed, 0, 0, size)  # the spare row keeps position 0 valid where `size` is zero
