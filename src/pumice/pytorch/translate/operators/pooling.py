"""Pooling."""

from collections.abc import Sequence
from functools import partial

from pumice.ir import DType, Scalar, Shape, Size, TensorType, Value, build, elementwise, fill, ops, where
from pumice.ir.indexing import axes, flatten
from pumice.ir.symbolic import ceil_div, maximum, minimum, product
from pumice.pytorch.translate.operators.matmul import window_of
from pumice.pytorch.translate.operators.reductions import extreme_and_place
from pumice.pytorch.translate.registry import aten, translates


def _max_pool(
    rank: int,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    _ceil_mode: bool = False,
    *,
    out: TensorType,
) -> list[Value]:
    window = window_of([*size] * (rank // len(size)), stride or size, padding, dilation)
    shape = (*out.shape, *window.size)
    places, taps = axes(shape)[x.rank - rank : x.rank], axes(shape)[x.rank :]
    positions = [
        places[axis] * window.stride[axis] + taps[axis] * window.dilation[axis] - window.padding[axis]
        for axis in range(rank)
    ]
    bounds = [(0, extent) for extent in x.shape[-rank:]]
    return [
        build.window_reduce(Scalar.MAX, x, window, out.shape[-rank:]),
        _greatest(x, shape, positions, bounds)[1],
    ]


def _average_pool(
    rank: int,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    _ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
    *,
    out: TensorType,
) -> Value:
    window, space = window_of([*size] * (rank // len(size)), stride or size, padding, [1]), out.shape[-rank:]
    return build.window_reduce(Scalar.ADD, x, window, space) / (
        divisor or average_divisors(x, window, space, count_padding)
    )


def average_divisors(x: Value, window: ops.Window, space: Shape, count_padding: bool) -> Value:
    counts = []
    for axis, (place, extent) in enumerate(zip(axes(space), x.shape[-len(space) :], strict=True)):
        margin = window.padding[axis] if count_padding else 0
        start = place * window.stride[axis] - window.padding[axis]
        counts.append(minimum(start + window.size[axis], extent + margin) - maximum(start, -margin))
    return _numbers(product(counts), space).to(x.dtype)


def _adaptive_windows(
    x: Value, space: Sequence[Size]
) -> tuple[tuple[Size, ...], list[Size], list[tuple[Size, Size]]]:
    """The shape of all windows side by side, each tap's position, and the range of positions that count."""
    rank, extents = len(space), x.shape[-len(space) :]
    longest = [
        size // n if size % n == 0 else ceil_div(size, n) + 1 for size, n in zip(extents, space, strict=True)
    ]
    shape = (*x.shape[:-rank], *space, *longest)
    places, taps = axes(shape)[x.rank - rank : x.rank], axes(shape)[x.rank :]
    bounds = [
        (at * size // n, ceil_div((at + 1) * size, n))
        for at, size, n in zip(places, extents, space, strict=True)
    ]
    return shape, [start + tap for (start, _), tap in zip(bounds, taps, strict=True)], bounds


@translates(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default, promote=True)
def adaptive_average_pool(x: Value, space: Sequence[Size], *, out: TensorType) -> Value:
    shape, positions, bounds = _adaptive_windows(x, space)
    windows, inside = _windows(x, shape, positions, bounds)
    sums = build.reduce(Scalar.ADD, where(inside, windows, 0), range(x.rank, len(shape)))
    counts = _numbers(product(end - start for start, end in bounds), out.shape)
    return build.reshape(sums, out.shape) / counts.to(x.dtype)


@translates(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Value, space: Sequence[Size]) -> list[Value]:
    return _greatest(x, *_adaptive_windows(x, space))


def _greatest(
    x: Value, shape: Sequence[Size], positions: Sequence[Size], bounds: Sequence[tuple[Size, Size]]
) -> list[Value]:
    """Each window's maximum, and its place in the pooled axes taken as one."""
    windows, inside = _windows(x, shape, positions, bounds)
    flat = _numbers(flatten(tuple(positions), x.shape[-len(positions) :]), shape)
    visible, places = where(inside, windows, x.dtype.limits[0]), where(inside, flat, DType.INT32.limits[1])
    # Pooling points at the last NaN, unlike `max`. Negated, that place is the least.
    places = where(visible.ne(visible), -places, places) if x.dtype.is_float else places
    best, place = extreme_and_place(Scalar.MAX, visible, range(x.rank, len(shape)), places)
    return [build.reshape(result, shape[: x.rank]) for result in (best, abs(place))]


def _windows(
    x: Value, shape: Sequence[Size], positions: Sequence[Size], bounds: Sequence[tuple[Size, Size]]
) -> tuple[Value, Value]:
    """The windows' elements along new trailing axes, and which of them lie within `bounds`."""
    rank, inside = len(positions), fill(True, DType.BOOL)
    for position, (start, end) in zip(positions, bounds, strict=True):
        margin = elementwise(
            Scalar.MIN, _numbers(position - start, shape), _numbers(end - 1 - position, shape)
        )
        inside = inside & (margin >= 0)
    clamped = [minimum(maximum(at, 0), size - 1) for at, size in zip(positions, x.shape[-rank:], strict=True)]
    return build.view(x, shape, (*axes(tuple(shape))[: x.rank - rank], *clamped)), inside


def _numbers(expression: Size, shape: Sequence[Size]) -> Value:
    if isinstance(expression, int):
        return fill(expression, DType.INT32)
    return Value(ops.Iota(expression), [], DType.INT32, shape)


for _rank in (2, 3):
    translates(getattr(aten, f"max_pool{_rank}d_with_indices").default)(partial(_max_pool, _rank))
    translates(getattr(aten, f"avg_pool{_rank}d").default, promote=True)(partial(_average_pool, _rank))
