"""Rewrites primitives that have no kernel of their own here, or a poor one for their shape, into others."""

import math

from pumice.ir import DType, Graph, Scalar, Value, build, elementwise, ops, where
from pumice.ir.scalar import identity
from pumice.ir.symbolic import hint, product
from pumice.spirv import Capabilities

_LONG_ROW = 1 << 16
_PIECE = 1 << 12


def expand(graph: Graph, device: Capabilities) -> Graph:
    def rule(_: Value, value: Value) -> Value:
        match value.op:
            case ops.Attention():
                return _attention(value, value.op)
            case ops.Matmul():
                return _matmul(value)
            case ops.Reduce():
                return _reduce(value, value.op, device)
        return value

    return graph.rewrite(rule)


def _attention(value: Value, op: ops.Attention) -> Value:
    query, key, values, *mask = value.operands
    scores = _matmul(build.matmul(query, build.transpose(_share_heads(key, query)))) * op.scale
    if op.causal:
        rows, columns = (build.iota(scores.shape, axis) for axis in (scores.rank - 2, scores.rank - 1))
        scores = where(columns <= rows, scores, -math.inf)
    for applied in mask:
        visible = applied.dtype is DType.BOOL
        scores = where(applied, scores, -math.inf) if visible else scores + applied.to(scores.dtype)
    keys = [scores.rank - 1]
    peak = build.reduce(Scalar.MAX, scores, keys)
    weights = elementwise(Scalar.EXP, scores - where(peak.eq(-math.inf), 0, peak))
    total = build.reduce(Scalar.ADD, weights, keys)
    weights = weights * where(total.eq(0), 0, 1 / total)
    return _retyped(_matmul(build.matmul(weights.to(values.dtype), _share_heads(values, query))), value.dtype)


def _share_heads(x: Value, query: Value) -> Value:
    """Repeat each of the heads of `x` for its group of query heads."""
    if x.rank < 3 or x.shape[-3] in (1, query.shape[-3]):
        return x
    *batch, heads, length, width = x.shape
    grouped = build.broadcast(
        build.unsqueeze(x, x.rank - 2), (*batch, heads, query.shape[-3] // heads, length, width)
    )
    return build.reshape(grouped, (*batch, query.shape[-3], length, width))


def _matmul(value: Value) -> Value:
    """A tile would be nearly empty for a vector, and tiles hold nothing but float32 and half."""
    if not isinstance(value.op, ops.Matmul):
        return value
    a, b = value.operands
    rows = product(a.shape[b.rank - 2 : -1])
    if a.dtype.arithmetic is DType.FLOAT32 and rows != 1 and b.shape[-1] != 1:
        return value
    wide = a.dtype.arithmetic
    products = build.unsqueeze(a, a.rank).to(wide) * build.unsqueeze(b, b.rank - 2).to(wide)
    sums = build.reduce(Scalar.ADD, products, [products.rank - 2])
    return _retyped(build.reshape(sums, value.shape), value.dtype)


def _reduce(value: Value, op: ops.Reduce, device: Capabilities) -> Value:
    """A few very long rows would each occupy one workgroup, so reduce pieces of them first."""
    (x,) = value.operands
    width = product(x.shape[axis] for axis in op.axes)
    if hint(width) < _LONG_ROW or hint(value.numel) >= device.cores:
        return value
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    rows = build.reshape(build.permute(x, [*kept, *op.axes]), (value.numel, width))
    pieces = (width + _PIECE - 1) // _PIECE
    padded = build.pad(rows, (0, 0), (0, pieces * _PIECE - width), identity(op.kind, x.dtype))
    partial = build.reduce(
        op.kind, build.reshape(padded, (value.numel, pieces, _PIECE)).to(x.dtype.arithmetic), [2]
    )
    return _retyped(build.reshape(build.reduce(op.kind, partial, [1]), value.shape), value.dtype)


def _retyped(value: Value, dtype: DType) -> Value:
    """`value` stored as `dtype`. A product needs no cast for that, which would round it before its bias."""
    if isinstance(value.op, ops.Matmul):
        return Value(value.op, value.operands, dtype, value.shape)
    return value.to(dtype)
