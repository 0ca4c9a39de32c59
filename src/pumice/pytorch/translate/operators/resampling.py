"""Resampling that PyTorch does not decompose."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Size, Value, as_value, build, where
from pumice.ir.symbolic import ceil_div, maximum
from pumice.pytorch.translate.operators.arithmetic import clamp, rounded
from pumice.pytorch.translate.registry import aten, translates

SHARPNESS = -0.75
"""Of the cubic filter, without antialiasing."""


class Taps(NamedTuple):
    """What each place of a resampled axis reads, as `[places, taps]`."""

    places: Value
    weights: Value
    inside: Value
    """Which of the taps count."""


def _antialiased(
    radius: int, x: Value, sizes: Sequence[Size], align_corners: bool, *scales: float | None
) -> Value:
    """Along each axis, a weighted sum over a window. A matmul would spread a NaN over the image."""
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch resamples integers in fixed point")
    for size, factor in reversed(list(zip(sizes, [*scales, None, None], strict=False))):
        places, weights, inside = antialiased_taps(radius, x.shape[-1], size, align_corners, factor, x.dtype)
        # PyTorch leaves an axis alone if its size stays, whatever the factor. Its gradient does not.
        stays = as_value(size, DType.INT32).eq(x.shape[-1])
        places, weights = where(stays, build.iota(places.shape, 0), places), where(stays, 1, weights)
        inside = where(stays, build.iota(places.shape, 1).eq(0), inside)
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
