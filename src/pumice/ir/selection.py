"""Top-k, which sorts only the part of a long row that can hold the answer."""

import math

from pumice.ir import build
from pumice.ir.scalar import Scalar
from pumice.ir.size_classes import surely_at_most
from pumice.ir.symbolic import Size, ceil_div
from pumice.ir.types import DType
from pumice.ir.value import Value, where

_GROUP = 32
_LEAST_SAVING = 4
_SHORT_ROW = 2048
"""Sorting it whole takes only two dispatches."""


def first_in_order(x: Value, axis: int, count: Size, descending: bool) -> Value:
    """The first `count` positions of `build.sort`.

    They all lie in the `count` groups of neighbours whose best elements come first.
    """
    length = x.shape[axis]
    is_long = count != length and surely_at_most(_SHORT_ROW + 1, length) and x.dtype is not DType.BOOL
    if not (is_long and surely_at_most(1, count) and surely_at_most(_LEAST_SAVING * _GROUP * count, length)):
        return build.narrow(build.sort(x, axis, descending), axis, 0, count)

    def resized(*sizes: Size) -> tuple[Size, ...]:
        return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    groups, (least, greatest) = ceil_div(length, _GROUP), x.dtype.limits
    last = least if descending else math.nan if x.dtype.is_float else greatest
    after = [groups * _GROUP - length if at == axis else 0 for at in range(x.rank)]
    padded = build.pad(x, [0] * x.rank, after, last)
    bests = _first(build.reshape(padded, resized(groups, _GROUP)), axis + 1, descending)
    chosen = first_in_order(build.reshape(bests, resized(groups)), axis, count, descending)
    chosen = build.take_along(chosen, axis, build.sort(chosen, axis))  # equal elements must keep their order
    places = build.unsqueeze(chosen, axis + 1) * _GROUP + build.iota(resized(count, _GROUP), axis + 1)
    places = build.reshape(places, resized(count * _GROUP))
    order = build.sort(build.take_along(padded, axis, places), axis, descending)
    return build.take_along(places, axis, build.narrow(order, axis, 0, count))


def _first(x: Value, axis: int, descending: bool) -> Value:
    """The element that sorting would put first. NaN is greatest."""
    if descending or not x.dtype.is_float:
        return build.reduce(Scalar.MAX if descending else Scalar.MIN, x, [axis])
    has_number = build.reduce(Scalar.MAX, x.eq(x).to(DType.INT32), [axis]) > 0
    return where(has_number, build.reduce(Scalar.MIN, where(x.eq(x), x, math.inf), [axis]), math.nan)
