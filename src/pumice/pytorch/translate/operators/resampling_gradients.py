"""The gradients of resampling, padding and adaptive pooling. Elements go back to the taps they read."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_

from pumice.ir import DType, Operand, Scalar, Size, Value, as_value, build, fill, where
from pumice.ir.symbolic import ceil_div
from pumice.pytorch.translate.operators.arithmetic import clamp, rounded
from pumice.pytorch.translate.operators.resampling import (
    SHARPNESS,
    Taps,
    antialiased_taps,
    cubic,
    triangle,
)
from pumice.pytorch.translate.registry import aten, translates


def _spread(gradient: Value, lengths: Sequence[Size], taps_along: Callable[[int, Size, Size], Taps]) -> Value:
    """`taps_along` takes the number of a resampled axis, and its length before and after."""
    for number, length in enumerate(lengths):
        axis = gradient.rank - len(lengths) + number
        taps, ones = taps_along(number, length, gradient.shape[axis]), [1] * (len(lengths) - 1 - number)
        places, weights, inside = (build.reshape(x, (*x.shape, *ones)) if x.rank else x for x in taps)
        sources: list[int | Value] = [*range(axis), places, *range(axis + 2, gradient.rank + 1)]
        shares = build.unsqueeze(gradient, axis + 1) * weights
        zeros = fill(0, gradient.dtype, (*gradient.shape[:axis], length, *gradient.shape[axis + 1 :]))
        gradient = build.scatter(zeros, sources, shares, Scalar.ADD, enabled=inside)
    return gradient


def _clamped(places: Value, weights: Operand, length: Size, dtype: DType) -> Taps:
    return Taps(
        clamp(places.to(DType.INT32), 0, length - 1), as_value(weights, dtype), fill(True, DType.BOOL)
    )


def _scale(length: Size, size: Size, factor: float | None, dtype: DType) -> Value:
    return as_value(1 / factor, dtype) if factor else as_value(length, dtype) / size


def _nearest(
    offset: float, gradient: Value, sizes: Sequence[Size], shape: Sequence[Size], *factors: float | None
) -> Value:
    def taps(number: int, length: Size, size: Size) -> Taps:
        scale = _scale(length, size, [*factors, None, None, None][number], DType.FLOAT32)
        if not offset:  # PyTorch overrules the factor where the size stays or doubles
            own = _scale(length, size, None, DType.FLOAT32)
            scale = where(own.eq(1) | own.eq(0.5), own, scale)
        return _clamped((build.iota((size, 1), 0, DType.FLOAT32) + offset) * scale, 1, length, gradient.dtype)

    return _spread(gradient, shape[2:], taps)


def _interpolated(
    count: int,
    gradient: Value,
    sizes: Sequence[Size],
    shape: Sequence[Size],
    align_corners: bool,
    *factors: float | None,
) -> Value:
    """With two taps it is linear, and with four cubic."""
    dtype = gradient.dtype
    stay = [as_value(old, dtype).eq(new) for old, new in zip(shape[2:], sizes, strict=True)]

    def taps(number: int, length: Size, size: Size) -> Taps:
        at, offsets = build.iota((size, 1), 0, dtype), build.iota((1, count), 1, dtype) - (count // 2 - 1)
        if align_corners:
            position = at * where(as_value(size, dtype) > 1, _scale(length - 1, size - 1, None, dtype), 0)
        else:
            position = (at + 0.5) * _scale(length, size, [*factors, None, None, None][number], dtype) - 0.5
        if count == 2:
            position = where(stay[number], at, clamp(position, 0))
        else:
            position = where(reduce(and_, stay), at, position)
        below = clamp(rounded(Scalar.FLOOR, position), None, length - 1)
        distance = abs(clamp(position - below, 0, 1) - offsets)
        weights = triangle(distance) if count == 2 else cubic(distance, SHARPNESS)
        return _clamped(below + offsets, weights, length, dtype)

    return _spread(gradient, shape[2:], taps)


def _antialiased(
    radius: int,
    gradient: Value,
    _sizes: Sequence[Size],
    shape: Sequence[Size],
    align_corners: bool,
    *factors: float | None,
) -> Value:
    def taps(number: int, length: Size, size: Size) -> Taps:
        factor = [*factors, None, None][number]
        return antialiased_taps(radius, length, size, align_corners, factor, gradient.dtype)

    return _spread(gradient, shape[2:], taps)


def _replicated(gradient: Value, x: Value, amounts: Sequence[Size]) -> Value:
    def taps(number: int, length: Size, size: Size) -> Taps:
        return _clamped(build.iota((size, 1), 0) - amounts[-2 - 2 * number], 1, length, gradient.dtype)

    return _spread(gradient, x.shape[-len(amounts) // 2 :], taps)


def _adaptively_pooled(rank: int, gradient: Value, x: Value) -> Value:
    def taps(_: int, length: Size, size: Size) -> Taps:
        windows = size, ceil_div(length, size) + 1
        at = build.iota(windows, 0, DType.INT64)
        start, end = at * length / size, ((at + 1) * length + (size - 1)) / size
        places = start + build.iota(windows, 1, DType.INT64)
        weights = build.broadcast(1 / (end - start).to(gradient.dtype), windows)
        return Taps(where(places < end, places, 0), weights, places < end)

    return _spread(gradient, x.shape[-rank:], taps)


_registered = partial(translates, promote=True)
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _registered(getattr(aten, f"upsample_nearest{_rank}d_backward").default)(partial(_nearest, 0))
    _registered(getattr(aten, f"_upsample_nearest_exact{_rank}d_backward").default)(partial(_nearest, 0.5))
    _registered(getattr(aten, f"upsample_{_linear}{_rank}d_backward").default)(partial(_interpolated, 2))
    _registered(getattr(aten, f"replication_pad{_rank}d_backward").default)(_replicated)
_registered(aten.upsample_bicubic2d_backward.default)(partial(_interpolated, 4))
_registered(aten._upsample_bilinear2d_aa_backward.default)(partial(_antialiased, 1))
_registered(aten._upsample_bicubic2d_aa_backward.default)(partial(_antialiased, 2))
_registered(aten._adaptive_avg_pool2d_backward.default)(partial(_adaptively_pooled, 2))
_registered(aten._adaptive_avg_pool3d_backward.default)(partial(_adaptively_pooled, 3))
