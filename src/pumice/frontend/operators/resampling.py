"""Resampling that PyTorch does not decompose."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from pumice.errors import UnsupportedError
from pumice.frontend.operators.arithmetic import clamp, rounded
from pumice.frontend.registry import aten, translates
from pumice.ir import DType, Scalar, Size, TensorType, Value, as_value, build, elementwise, fill, where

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
    x: Value,
    sizes: Sequence[Size],
    align_corners: bool,
    *scales: float | None,
) -> Value:
    """Along each axis, a product with the matrix of the filter's weights."""
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch resamples integers in fixed point")
    for size, factor in reversed(list(zip(sizes, [*scales, None, None], strict=False))):
        old, new = as_value(x.shape[-1], x.dtype), as_value(size, x.dtype)
        if align_corners:
            scale = where(new > 1, (old - 1) / (new - 1), 0)
        else:
            scale = as_value(1 / factor, x.dtype) if factor else old / new
        sources, targets = (build.iota((x.shape[-1], size), axis, x.dtype) + 0.5 for axis in (0, 1))
        weights = kernel(abs(sources - targets * scale) / clamp(scale, 1))
        x = build.transpose(build.matmul(x, weights / build.reduce(Scalar.ADD, weights, [0])))
    return x


def _triangle(distance: Value) -> Value:
    return clamp(1 - distance, 0)


def _cubic(d: Value) -> Value:
    return where(d < 1, (d * 1.5 - 2.5) * d * d + 1, where(d < 2, ((d * -0.5 + 2.5) * d - 4) * d + 2, 0))


translates(aten._upsample_bilinear2d_aa.default, promote=True)(partial(_antialiased, _triangle))
translates(aten._upsample_bicubic2d_aa.default, promote=True)(partial(_antialiased, _cubic))
