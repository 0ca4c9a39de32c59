"""Resampling that PyTorch does not decompose."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Size, TensorType, Value, as_value, build, elementwise, fill, where
from pumice.ir.symbolic import ceil_div, maximum
from pumice.pytorch.translate.operators.arithmetic import clamp, rounded
from pumice.pytorch.translate.registry import aten, translates

_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2


@translates(aten.grid_sampler_3d.default, promote=True)
def grid_sample(
    x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *, out: TensorType
) -> Value:
    choices = []
    for axis, size in enumerate(x.shape[2:]):
        coordinate = build.permute(build.narrow(grid, 4, 2 - axis, 1), [0, 4, 1, 2, 3])
        position = _unnormalized(coordinate, as_value(size, x.dtype), padding, align_corners)
        if mode == _NEAREST:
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


def _unnormalized(coordinate: Value, size: Value, padding: int, align_corners: bool) -> Value:
    span, low = (size - 1, 0.0) if align_corners else (size, -0.5)
    position = (coordinate + 1) * 0.5 * span + low
    if padding == _REFLECTION:
        folded = elementwise(Scalar.FMOD, abs(position - low), span * 2)
        position = where(span.eq(0), 0, span - abs(folded - span) + low)
    return position if padding == _ZEROS else clamp(position, 0, size - 1)


def _antialiased(
    kernel: Callable[[Value], Value],
    radius: int,
    x: Value,
    sizes: Sequence[Size],
    align_corners: bool,
    *scales: float | None,
) -> Value:
    """Along each axis, a weighted sum over a window. A matmul would spread a NaN over the image."""
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch resamples integers in fixed point")
    for size, factor in reversed(list(zip(sizes, [*scales, None, None], strict=False))):
        length = x.shape[-1]
        old, new = as_value(length, x.dtype), as_value(size, x.dtype)
        if align_corners:
            scale = where(new > 1, (old - 1) / (new - 1), 0)
            most_taps = ceil_div(2 * radius * (length - 1), maximum(size - 1, 1))
        elif factor:
            scale, most_taps = as_value(1 / factor, x.dtype), math.ceil(2 * radius / factor)
        else:
            scale, most_taps = old / new, ceil_div(2 * radius * length, size)
        windows, stretch = (size, maximum(most_taps, 2 * radius) + 1), clamp(scale, 1)
        centres = (build.iota(windows, 0, x.dtype) + 0.5) * scale
        first, end = (
            clamp(rounded(Scalar.FLOOR, centres + stretch * side + 0.5), 0, old) for side in (-radius, radius)
        )
        sources = first + build.iota(windows, 1, x.dtype)
        inside = sources < end
        weights = where(inside, kernel(abs(sources - centres + 0.5) / stretch), 0)
        places = where(inside, sources, 0).to(DType.INT32)
        taps = build.gather(x, [*range(x.rank - 1), places], (*x.shape[:-1], *windows))
        terms = where(inside, taps * (weights / build.reduce(Scalar.ADD, weights, [1])), 0)
        x = build.transpose(build.squeeze(build.reduce(Scalar.ADD, terms, [x.rank]), [x.rank]))
    return x


def _triangle(distance: Value) -> Value:
    return clamp(1 - distance, 0)


def _cubic(d: Value) -> Value:
    return where(d < 1, (d * 1.5 - 2.5) * d * d + 1, where(d < 2, ((d * -0.5 + 2.5) * d - 4) * d + 2, 0))


translates(aten._upsample_bilinear2d_aa.default, promote=True)(partial(_antialiased, _triangle, 1))
translates(aten._upsample_bicubic2d_aa.default, promote=True)(partial(_antialiased, _cubic, 2))
