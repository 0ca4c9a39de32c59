"""Resampling that PyTorch does not decompose."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Size, TensorType, Value, as_value, build, elementwise, fill, where
from pumice.ir.symbolic import ceil_div, maximum
from pumice.pytorch.translate.operators.arithmetic import clamp, rounded
from pumice.pytorch.translate.registry import aten, translates

NEAREST = 1
ZEROS, _REFLECTION = 0, 2


class Taps(NamedTuple):
    """What each place of a resampled axis reads, as `[places, taps]`."""

    places: Value
    weights: Value
    inside: Value
    """Which of the taps count."""


@translates(aten.grid_sampler_3d.default, promote=True)
def grid_sample(
    x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *, out: TensorType
) -> Value:
    choices = []
    for axis, size in enumerate(x.shape[2:]):
        coordinate = build.permute(build.narrow(grid, 4, 2 - axis, 1), [0, 4, 1, 2, 3])
        length = as_value(size, x.dtype)
        position, _ = padded(
            unnormalized(coordinate, length, align_corners)[0], length, padding, align_corners
        )
        if mode == NEAREST:
            choices.append([(rounded(Scalar.ROUND, position), fill(1, x.dtype))])
        else:
            below = rounded(Scalar.FLOOR, position)
            choices.append([(below, below + 1 - position), (below + 1, position - below)])
    total = fill(0, x.dtype)
    for corner in product(*choices):
        inside, weight = fill(True, DType.BOOL), fill(1, x.dtype)
        for (position, share), size in zip(corner, x.shape[2:], strict=True):
            inside, weight = inside & (position >= 0) & (position < size), weight * share
        places = [where(inside, position, 0).to(DType.INT32) for position, _ in corner]
        total = total + where(inside, build.gather(x, [0, 1, *places], out.shape) * weight, 0)
    return total


def unnormalized(coordinate: Value, size: Value, align_corners: bool) -> tuple[Value, Value]:
    """A grid's coordinate in pixels, and its derivative."""
    span, low = (size - 1, 0.0) if align_corners else (size, -0.5)
    return (coordinate + 1) * 0.5 * span + low, span * 0.5


def padded(position: Value, size: Value, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """The position that stands in for one beyond the border, and its derivative."""
    (span, low), direction = (size - 1, 0.0) if align_corners else (size, -0.5), fill(1, size.dtype)
    if padding == _REFLECTION:
        folded = elementwise(Scalar.FMOD, abs(position - low), span * 2)
        direction = where((position < low).ne(folded >= span), -direction, direction)
        position = where(span.eq(0), 0, where(folded < span, folded, span * 2 - folded) + low)
    if padding == ZEROS:
        return position, direction
    return clamp(position, 0, size - 1), where((position > 0) & (position < size - 1), direction, 0)


def _antialiased(
    radius: int, x: Value, sizes: Sequence[Size], align_corners: bool, *scales: float | None
) -> Value:
    """Along each axis, a weighted sum over a window. A matmul would spread a NaN over the image."""
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch resamples integers in fixed point")
    for size, factor in reversed(list(zip(sizes, [*scales, None, None], strict=False))):
        places, weights, inside = antialiased_taps(radius, x.shape[-1], size, align_corners, factor, x.dtype)
        taps = build.gather(x, [*range(x.rank - 1), places], (*x.shape[:-1], *places.shape))
        sums = build.reduce(Scalar.ADD, where(inside, taps * weights, 0), [x.rank])
        x = build.transpose(build.squeeze(sums, [x.rank]))
    return x


def antialiased_taps(
    radius: int, length: Size, size: Size, align_corners: bool, factor: float | None, dtype: DType
) -> Taps:
    """The filter is linear for a `radius` of one, and cubic for two."""
    old, new = as_value(length, dtype), as_value(size, dtype)
    if align_corners:
        scale = where(new > 1, (old - 1) / (new - 1), 0)
        most_taps = ceil_div(2 * radius * (length - 1), maximum(size - 1, 1))
    elif factor:
        scale, most_taps = as_value(1 / factor, dtype), math.ceil(2 * radius / factor)
    else:
        scale, most_taps = old / new, ceil_div(2 * radius * length, size)
    windows, stretch = (size, maximum(most_taps, 2 * radius) + 1), clamp(scale, 1)
    centres = (build.iota(windows, 0, dtype) + 0.5) * scale
    first, end = (
        clamp(rounded(Scalar.FLOOR, centres + stretch * side + 0.5), 0, old) for side in (-radius, radius)
    )
    sources = first + build.iota(windows, 1, dtype)
    inside, distance = sources < end, abs(sources - centres + 0.5) / stretch
    weights = where(inside, triangle(distance) if radius == 1 else cubic(distance, -0.5), 0)
    places = where(inside, sources, 0).to(DType.INT32)
    return Taps(places, weights / build.reduce(Scalar.ADD, weights, [1]), inside)


def triangle(distance: Value) -> Value:
    return clamp(1 - distance, 0)


def cubic(d: Value, a: float) -> Value:
    """Keys's filter at a distance."""
    return where(d < 1, (d * (a + 2) - (a + 3)) * d * d + 1, where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


translates(aten._upsample_bilinear2d_aa.default, promote=True)(partial(_antialiased, 1))
translates(aten._upsample_bicubic2d_aa.default, promote=True)(partial(_antialiased, 2))
