"""`grid_sample` and its gradient. A tap outside the image is left out, not weighted by zero."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import NamedTuple

from pumice.ir import DType, Scalar, TensorType, Value, as_value, build, elementwise, fill, where
from pumice.pytorch.translate.operators.arithmetic import clamp, rounded
from pumice.pytorch.translate.operators.resampling import SHARPNESS, cubic
from pumice.pytorch.translate.registry import aten, translates

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


class _Corner(NamedTuple):
    """One tap along each axis."""

    sources: list[int | Value]
    inside: Value
    weights: Sequence[Value]
    slopes: Sequence[Value]


@translates(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, promote=True)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, aligned: bool, *, out: TensorType) -> Value:
    total = fill(0, x.dtype)
    for sources, inside, weights, _ in _corners(x, grid, mode, padding, aligned):
        total += where(inside, build.gather(x, sources, out.shape) * reduce(mul, weights), 0)
    return total


@translates(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default, promote=True)
def grid_sample_backward(
    gradient: Value, x: Value, grid: Value, mode: int, padding: int, aligned: bool, _wanted: object
) -> list[Value]:
    to_input, to_grid = fill(0, x.dtype, x.shape), [fill(0, x.dtype, gradient.shape)] * (x.rank - 2)
    for sources, inside, weights, slopes in _corners(x, grid, mode, padding, aligned):
        shares = gradient * reduce(mul, weights)
        to_input = build.scatter(to_input, sources, shares, Scalar.ADD, enabled=inside)
        if mode != _NEAREST:
            both = build.gather(x, sources, gradient.shape) * gradient
            for at, slope in enumerate(slopes):
                to_grid[at] += where(
                    inside, reduce(mul, [*weights[:at], *weights[at + 1 :]], both * slope), 0
                )
    totals = [build.reshape(build.reduce(Scalar.ADD, part, [1]), (*grid.shape[:-1], 1)) for part in to_grid]
    return [to_input, build.concat(totals[::-1], x.rank - 1)]


def _corners(x: Value, grid: Value, mode: int, padding: int, aligned: bool) -> Iterator[_Corner]:
    rank = x.rank - 2
    coordinates = [build.unsqueeze(build.select(grid, rank + 1, rank - 1 - at), 1) for at in range(rank)]
    sizes = [as_value(size, x.dtype) for size in x.shape[2:]]
    choices = [_grid_taps(*pair, mode, padding, aligned) for pair in zip(coordinates, sizes, strict=True)]
    for taps in product(*choices):
        positions, weights, slopes = zip(*taps, strict=True)
        inside = reduce(and_, ((at >= 0) & (at < size) for at, size in zip(positions, sizes, strict=True)))
        yield _Corner(
            [0, 1, *(where(inside, at, 0).to(DType.INT32) for at in positions)], inside, weights, slopes
        )


class _GridTap(NamedTuple):
    position: Value
    weight: Value
    slope: Value
    """The weight's derivative by the grid's coordinate."""


def _grid_taps(coordinate: Value, size: Value, mode: int, padding: int, aligned: bool) -> list[_GridTap]:
    position, slope = _unnormalized(coordinate, size, aligned)
    if mode == _BICUBIC:
        below, taps = rounded(Scalar.FLOOR, position), []
        for offset in range(-1, 3):
            d, a = abs(position - below - offset), SHARPNESS
            steepness = (
                (d * (3 * a + 6) - (2 * a + 6)) * d if offset in (0, 1) else ((d * 3 - 10) * d + 8) * a
            )
            place, _ = _padded(below + offset, size, padding, aligned)
            taps.append(_GridTap(place, cubic(d, a), steepness * (slope if offset <= 0 else -slope)))
        return taps
    position, direction = _padded(position, size, padding, aligned)
    if mode == _NEAREST:
        return [_GridTap(rounded(Scalar.ROUND, position), fill(1, size.dtype), fill(0, size.dtype))]
    below, slope = rounded(Scalar.FLOOR, position), slope if padding == _ZEROS else slope * direction
    return [_GridTap(below, below + 1 - position, -slope), _GridTap(below + 1, position - below, slope)]


def _unnormalized(coordinate: Value, size: Value, align_corners: bool) -> tuple[Value, Value]:
    """A grid's coordinate in pixels, and its derivative."""
    span, low = (size - 1, 0.0) if align_corners else (size, -0.5)
    return (coordinate + 1) * 0.5 * span + low, span * 0.5


def _padded(position: Value, size: Value, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """The position that stands in for one beyond the border, and its derivative."""
    (span, low), direction = (size - 1, 0.0) if align_corners else (size, -0.5), fill(1, size.dtype)
    if padding == _REFLECTION:
        folded = elementwise(Scalar.FMOD, abs(position - low), span * 2)
        direction = where((position < low).ne(folded >= span), -direction, direction)
        position = where(span.eq(0), 0, where(folded < span, folded, span * 2 - folded) + low)
    if padding == _ZEROS:
        return position, direction
    return clamp(position, 0, size - 1), where((position > 0) & (position < size - 1), direction, 0)
