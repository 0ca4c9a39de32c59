"""LU, Cholesky, QR and triangular solves. Each halves its matrix down to panels, so most work is in matmuls.

Matrices are the last two axes, and have static sizes. Batch axes and right-hand sides may be dynamic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pumice.errors import UnsupportedError
from pumice.ir import build, ops
from pumice.ir.indexing import axes
from pumice.ir.scalar import Scalar
from pumice.ir.symbolic import Size, hint, product
from pumice.ir.types import DType
from pumice.ir.value import Operand, Value, broadcast_shapes, elementwise, fill, where


class Lu(NamedTuple):
    packed: Value
    order: Value
    """`[..., m]`: the row of the matrix that each row of L times U is."""
    swaps: Value
    """`[..., min(m, n)]`: the row that each was swapped with in its turn, from zero."""


class Qr(NamedTuple):
    packed: Value
    tau: Value


def rows(x: Value, start: Size, end: Size | None = None) -> Value:
    return build.narrow(x, x.rank - 2, start, (x.shape[-2] if end is None else end) - start)


def columns(x: Value, start: Size, end: Size | None = None) -> Value:
    return build.narrow(x, x.rank - 1, start, (x.shape[-1] if end is None else end) - start)


def above_diagonal(x: Value) -> Value:
    """How far each element is. Negative below it."""
    return build.iota(x.shape[-2:], 1) - build.iota(x.shape[-2:], 0)


def triangle(x: Value, upper: bool, diagonal: Operand | None = None) -> Value:
    kept = where(above_diagonal(x) >= 0 if upper else above_diagonal(x) <= 0, x, 0)
    return kept if diagonal is None else where(above_diagonal(x).eq(0), diagonal, kept)


def symmetric(x: Value, upper: bool) -> Value:
    """From one triangle."""
    return where(above_diagonal(x) >= 0 if upper else above_diagonal(x) <= 0, x, build.transpose(x))


def identity(like: Value, height: Size, width: Size) -> Value:
    ones = build.iota((height, width), 0).eq(build.iota((height, width), 1)).to(like.dtype)
    return build.broadcast(ones, (*like.shape[:-2], height, width))


def diagonal_of(x: Value) -> Value:
    shape = (*x.shape[:-2], min(map(hint, x.shape[-2:])))
    return build.view(x, shape, (*axes(shape), axes(shape)[-1]))


def take_rows(x: Value, order: Value) -> Value:
    batch = broadcast_shapes(x.shape[:-2], order.shape[:-1])
    x = build.broadcast(x, batch + x.shape[-2:])
    sources = build.along(x, len(batch), build.unsqueeze(order, order.rank))
    return build.gather(x, sources, (*batch, order.shape[-1], x.shape[-1]))


def take(x: Value, order: Value) -> Value:
    """Along the last axis."""
    return build.take_along(x, x.rank - 1, order)


def sequential(op: ops.Sequential, width: Size, *matrices: Value) -> Value:
    """The primitive, for any batch axes. Its result has `width` columns."""
    batch, height = broadcast_shapes(*(x.shape[:-2] for x in matrices)), matrices[0].shape[-2]
    if hint(height) > ops.MOST_PANEL_ROWS:
        raise UnsupportedError(f"its matrix has over {ops.MOST_PANEL_ROWS} rows")
    if any(0 in x.shape for x in matrices):
        return fill(0, matrices[0].dtype, (*batch, height, width))
    flat = [
        build.reshape(build.broadcast(x, batch + x.shape[-2:]), (product(batch), *x.shape[-2:]))
        for x in matrices
    ]
    return build.reshape(
        Value(op, flat, flat[0].dtype, (product(batch), height, width)), (*batch, height, width)
    )


def solve_triangular(a: Value, b: Value, upper: bool, unit_diagonal: bool = False) -> Value:
    """Only that triangle of `a` is read."""
    order = hint(a.shape[-1])
    if order <= ops.PANEL_WIDTH:
        if upper:
            return _reversed(solve_triangular(_reversed(a, 1, 2), _reversed(b, 2), False, unit_diagonal), 2)
        return sequential(ops.TriangularSolve(unit_diagonal), b.shape[-1], a, b)
    spans = (0, _half(order)), (_half(order), order)
    first, second = spans[::-1] if upper else spans
    solved = solve_triangular(columns(rows(a, *first), *first), rows(b, *first), upper, unit_diagonal)
    rest = rows(b, *second) - build.matmul(columns(rows(a, *second), *first), solved)
    rest = solve_triangular(columns(rows(a, *second), *second), rest, upper, unit_diagonal)
    return _stacked([rest, solved] if upper else [solved, rest])


def cholesky(a: Value) -> Value:
    """From the lower triangle. From the first minor that is not positive definite on, the diagonal is NaN."""
    order = hint(a.shape[-1])
    if order <= ops.PANEL_WIDTH:
        packed = columns(sequential(ops.LuPanel(pivots=False), order + 2, symmetric(a, False)), 0, order)
        pivots = build.unsqueeze(diagonal_of(packed), a.rank - 2)
        roots = where(pivots > 0, elementwise(Scalar.SQRT, pivots), math.nan)
        return triangle(packed * roots, False, roots)
    half = _half(order)
    first = cholesky(columns(rows(a, 0, half), 0, half))
    beside = solve_triangular(first, build.transpose(columns(rows(a, half), 0, half)), upper=False)
    last = cholesky(columns(rows(a, half), half) - build.matmul(build.transpose(beside), beside))
    zeros = fill(0, a.dtype, beside.shape)
    return _stacked([_side_by_side([first, zeros]), _side_by_side([build.transpose(beside), last])])


def lu(a: Value, pivots: bool = True) -> Lu:
    height, width = map(hint, a.shape[-2:])
    if width <= min(height, ops.PANEL_WIDTH):
        panel = sequential(ops.LuPanel(pivots), width + 2, a)
        order, swaps = (build.select(panel, a.rank - 1, at).to(DType.INT32) for at in (width, width + 1))
        return Lu(columns(panel, 0, width), order if width else _counting(order), columns(swaps, 0, width))
    half = height if width > height else _half(width)
    left = lu(columns(a, 0, half), pivots)
    right = take_rows(columns(a, half), left.order)
    beside = solve_triangular(rows(left.packed, 0, half), rows(right, 0, half), False, unit_diagonal=True)
    top, below = _side_by_side([rows(left.packed, 0, half), beside]), rows(left.packed, half)
    if half == height:
        return left._replace(packed=top)
    last = lu(rows(right, half) - build.matmul(below, beside), pivots)
    return Lu(
        _stacked([top, _side_by_side([take_rows(below, last.order), last.packed])]),
        _side_by_side([columns(left.order, 0, half), take(columns(left.order, half), last.order)]),
        _side_by_side([left.swaps, last.swaps + half]),
    )


def order_after(swaps: Value, height: int) -> Value:
    """The permutation that the swaps make in turn. Neighbours are composed pairwise."""
    count, last = 1 << max(hint(swaps.shape[-1]) - 1, 0).bit_length(), swaps.rank - 1
    turn, place = (build.iota((count, height), axis) for axis in (0, 1))
    other = build.unsqueeze(
        build.pad(swaps, [0] * swaps.rank, [*[0] * last, count - swaps.shape[-1]]), last + 1
    )
    other = where(turn < swaps.shape[-1], other, turn)
    orders = where(place.eq(turn), other, where(place.eq(other), turn, place))
    while (count := count // 2) > 0:
        orders = take(*(build.narrow(orders, last, first, count, step=2) for first in (0, 1)))
    return build.squeeze(orders, [last])


def qr(a: Value) -> Qr:
    height, width = map(hint, a.shape[-2:])
    if width <= min(height, ops.PANEL_WIDTH):
        panel = sequential(ops.QrPanel(), width + 1, a)
        return Qr(columns(panel, 0, width), columns(build.select(panel, a.rank - 1, width), 0, width))
    half = height if width > height else _half(width)
    left = qr(columns(a, 0, half))
    right = reflected(left, columns(a, half), transposed=True)
    if half == height:
        return Qr(_side_by_side([left.packed, right]), left.tau)
    last = qr(rows(right, half))
    packed = _side_by_side([left.packed, _stacked([rows(right, 0, half), last.packed])])
    return Qr(packed, _side_by_side([left.tau, last.tau]))


def reflected(factors: Qr, x: Value, transposed: bool = False) -> Value:
    """Q, or its transpose, times `x`. With V as the reflectors, Q is I - V T V', and T's inverse is known."""
    tau = build.unsqueeze(factors.tau, factors.tau.rank)
    v = triangle(columns(factors.packed, 0, tau.shape[-2]), False, 1)
    products, weights = (tau * build.matmul(build.transpose(v), y) for y in (v, x))
    return x - build.matmul(v, solve_triangular(products, weights, not transposed, unit_diagonal=True))


def _half(order: int) -> int:
    """Whole panels, so that many blocks are alike and share kernels."""
    return 1 << (order - 1).bit_length() - 1


def _counting(like: Value) -> Value:
    return build.broadcast(build.iota(like.shape, like.rank - 1), like.shape)


def _reversed(x: Value, *from_the_end: int) -> Value:
    return build.flip(x, [x.rank - back for back in from_the_end])


def _stacked(parts: Sequence[Value]) -> Value:
    return build.concat(parts, parts[0].rank - 2)


def _side_by_side(parts: Sequence[Value]) -> Value:
    return build.concat(parts, parts[0].rank - 1)
