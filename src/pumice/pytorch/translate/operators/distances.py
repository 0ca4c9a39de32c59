"""Distances between rows."""

import math

from pumice.ir import Scalar, Size, TensorType, Value, build, elementwise, fill, where
from pumice.pytorch.translate.operators.arithmetic import power, sign
from pumice.pytorch.translate.registry import aten, translates


@translates(aten._cdist_forward.default, promote=True)
def distances(a: Value, b: Value, p: float, _how: object) -> Value:
    gaps = abs(build.unsqueeze(a, a.rank - 1) - build.unsqueeze(b, b.rank - 2))
    return build.squeeze(norm(gaps, p), [gaps.rank - 1])


@translates(aten._pdist_forward.default, promote=True)
def pairwise_distances(x: Value, p: float = 2, *, out: TensorType) -> Value:
    places, is_listed = _listed_pairs(x.shape[0])
    zeros = fill(0, x.dtype, out.shape)
    return build.scatter(zeros, [places], distances(x, x, p, None), distinct=True, enabled=is_listed)


def _listed_pairs(count: Size) -> tuple[Value, Value]:
    """For each pair of rows, its place in `pdist`'s list, and whether it is listed in this order."""
    rows, columns = (build.iota((count, count), axis) for axis in (0, 1))
    first, last = (elementwise(kind, rows, columns) for kind in (Scalar.MIN, Scalar.MAX))
    return where(rows.ne(columns), first * (2 * count - 1 - first) / 2 + last - first - 1, 0), rows < columns


@translates(aten._cdist_backward.default, promote=True)
def distances_backward(
    gradient: Value, a: Value, b: Value, p: float, found: Value, *, out: TensorType
) -> Value:
    gaps = build.unsqueeze(a, a.rank - 1) - build.unsqueeze(b, b.rank - 2)
    gradient, found = (build.unsqueeze(x, x.rank) for x in (gradient, found))
    if p in (0, math.inf):
        slopes = where(abs(gaps).eq(found) & (p > 0), sign(gaps), 0)
    else:
        slopes = where(gaps.eq(0) | found.eq(0), 0, sign(gaps) * power(abs(gaps) / found, p - 1))
    kept = (1,) * (gaps.rank - 1 - len(out.shape)) + out.shape[:-1]  # tracing may want a batch summed up
    summed = [gaps.rank - 2, *(axis for axis, size in enumerate(kept) if size == 1)]
    return build.reshape(build.reduce(Scalar.ADD, slopes * gradient, summed), out.shape)


@translates(aten._pdist_backward.default, promote=True)
def pairwise_distances_backward(gradient: Value, x: Value, p: float, found: Value) -> Value:
    if 0 in found.shape:
        return fill(0, x.dtype, x.shape)
    places, _ = _listed_pairs(x.shape[0])
    gradient, found = (build.gather(listed, [places], places.shape) for listed in (gradient, found))
    return distances_backward(gradient, x, x, p, found, out=x.type)


def norm(gaps: Value, p: float) -> Value:
    last = [gaps.rank - 1]
    if p == math.inf:
        return (
            build.reduce(Scalar.MAX, gaps, last)
            if gaps.shape[-1] != 0
            else fill(0, gaps.dtype, (*gaps.shape[:-1], 1))
        )
    if p == 0:
        return build.reduce(Scalar.ADD, gaps.ne(0).to(gaps.dtype), last)
    return power(build.reduce(Scalar.ADD, power(gaps, p), last), 1 / p)
