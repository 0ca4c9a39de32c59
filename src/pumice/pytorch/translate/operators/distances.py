"""Distances between rows."""

import math

from pumice.ir import Scalar, TensorType, Value, build, fill, where
from pumice.pytorch.translate.operators.arithmetic import power
from pumice.pytorch.translate.registry import aten, translates


@translates(aten._cdist_forward.default, promote=True)
def distances(a: Value, b: Value, p: float, _how: object) -> Value:
    gaps = abs(build.unsqueeze(a, a.rank - 1) - build.unsqueeze(b, b.rank - 2))
    return build.squeeze(_norm(gaps, p), [gaps.rank - 1])


@translates(aten._pdist_forward.default, promote=True)
def pairwise_distances(x: Value, p: float = 2, *, out: TensorType) -> Value:
    count = x.shape[0]
    rows, columns = (build.iota((count, count), axis) for axis in (0, 1))
    # Pairs on and below the diagonal go to a spare place at the end.
    places = where(rows < columns, rows * (2 * count - 1 - rows) / 2 + columns - rows - 1, out.numel)
    listed = build.scatter(fill(0, x.dtype, [out.numel + 1]), [places], distances(x, x, p, None))
    return build.narrow(listed, 0, 0, out.numel)


def _norm(gaps: Value, p: float) -> Value:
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
