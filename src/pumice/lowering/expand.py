"""Rewrites primitives that have no kernel of their own here, or a poor one for their shape, into others."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pumice.ir import DType, Graph, Scalar, Size, Value, build, elementwise, fill, ops, where
from pumice.ir.graph import behind_views
from pumice.ir.indexing import axes, flatten
from pumice.ir.scalar import identity
from pumice.ir.symbolic import bounds, ceil_div, hint, minimum, product
from pumice.ir.value import broadcast_shapes
from pumice.lowering.fusion import MOST_PARTS
from pumice.lowering.sharings import reads_weight_once
from pumice.lowering.tiles import blockings, suits_rows
from pumice.passes.find_attention import find_attention
from pumice.passes.simplify import simplify
from pumice.spirv import Capabilities

_LONG_ROW = 1 << 16
_PIECE = 1 << 12
_LONG_SCAN, _SCANNED = 1 << 14, 512
_SMALL_TILE, _LEAST_STRETCH = 32 * 32, 2048
_FIRST_MERGE, _LATER_MERGES = 128, 16
_LEAST_KEYS_A_TURN = 8
_MOST_VIEWS = 32
"""In a row. Staging applies all of a result's views in one kernel, however many there are."""


def expand(graph: Graph, device: Capabilities) -> Graph:
    def rule(_: Value, value: Value) -> Value:
        match value.op:
            case ops.Matmul():
                return _matmul(value, device)
            case ops.Reduce():
                return _reduce(value, value.op, device)
            case ops.Scan():
                return _scan(value, value.op, device)
            case ops.Sort():
                return _sort(value, value.op)
            case ops.Scatter(kind=None, distinct=False):
                return _last_update_wins(value, value.op)
            case ops.Concat(axis):
                return _concat_tree(value.operands, axis) if len(value.operands) > MOST_PARTS else value
            case ops.View() if _views_in_a_row(value) > _MOST_VIEWS:
                return build.copy(value)
            case ops.Assign() if isinstance(behind_views(value.operands[0]).op, ops.State):
                # Assignments happen one after another, so none may read what another writes.
                return Value(value.op, [build.copy(value.operands[0])], value.dtype, value.shape)
        return value

    def has_kernel(attention: Value) -> bool:
        fits = bool(blockings(attention, device)) or suits_rows(attention)
        return fits and not _has_too_many_keys(attention, device)

    def attention_rule(_: Value, value: Value) -> Value:
        if isinstance(value.op, ops.Attention) and not has_kernel(value):
            return _attention(value, value.op)
        return value

    graph = find_attention(graph, has_kernel).rewrite(attention_rule).rewrite(rule)
    if (longest := device.longest_loop) is not None:
        graph = graph.rewrite(lambda _, value: _with_short_loops(value, longest))
    return simplify(graph)


def _concat_tree(parts: Sequence[Value], axis: int) -> Value:
    while len(parts) > 1:
        parts = [build.concat(parts[at : at + MOST_PARTS], axis) for at in range(0, len(parts), MOST_PARTS)]
    return parts[0]


def _views_in_a_row(value: Value) -> int:
    return 1 + _views_in_a_row(value.operands[0]) if isinstance(value.op, ops.View) else 0


def _with_short_loops(value: Value, longest: int) -> Value:
    """A kernel can unroll only for a length that it knows, so a dynamic one is cut into pieces instead."""
    match value.op:
        case ops.Matmul():
            length, split = value.operands[0].shape[-1], _matmul_in_pieces
        case ops.Reduce(_, reduced):
            length, split = product(value.operands[0].shape[axis] for axis in reduced), _reduce_in_pieces
        case ops.Scan(_, axis):
            length, split = value.shape[axis], _scan_in_pieces
        case _:
            return value
    if isinstance(length, int) or bounds(length)[1] <= longest:
        return value
    return split(value, ceil_div(length, longest), minimum(length, longest))


def _has_too_many_keys(value: Value, device: Capabilities) -> bool:
    """For its kernel's loop. Keys that only may grow so far count if the scores would still fit in memory."""
    if device.loop_turns is None:
        return False
    assert isinstance(value.op, ops.Attention)
    query, key, *_, start = value.op.split(value.operands)
    keys, most = key.shape[-2], device.loop_turns * _LEAST_KEYS_A_TURN // 2
    has_few_scores = isinstance(query.shape[-2], int) and start is None
    return (bounds(keys)[1] if has_few_scores else hint(keys)) > most


def _attention(value: Value, op: ops.Attention) -> Value:
    query, key, values, mask, start = op.split(value.operands)
    scores = build.attention_scores(query, key, mask, op, start)
    keys = [scores.rank - 1]
    peak = build.reduce(Scalar.MAX, scores, keys)
    weights = elementwise(Scalar.EXP, scores - where(peak.eq(-math.inf), 0, peak))
    total = build.reduce(Scalar.ADD, weights, keys)
    weights = weights * (where(total.eq(0), 0, 1 / total) if op.zero_fully_masked_rows else 1 / total)
    return _retyped(build.matmul(weights.to(values.dtype), build.share_heads(values, query)), value.dtype)


def _matmul(value: Value, device: Capabilities) -> Value:
    """A tile would be nearly empty for a vector, and tiles hold nothing but float32 and half."""
    a, b = value.operands
    rows = product(a.shape[b.rank - 2 : -1])
    if reads_weight_once(value):
        return value
    if a.dtype.arithmetic is DType.FLOAT32 and rows != 1 and b.shape[-1] != 1:
        return _split_sum(value, device)
    wide = a.dtype.arithmetic
    products = build.unsqueeze(a, a.rank).to(wide) * build.unsqueeze(b, b.rank - 2).to(wide)
    sums = build.reduce(Scalar.ADD, products, [products.rank - 2])
    return _retyped(build.reshape(sums, value.shape), value.dtype)


def _split_sum(value: Value, device: Capabilities) -> Value:
    """Few results of a long sum would leave most cores idle, so stretches of it become a batch."""
    inner, tiles = value.operands[0].shape[-1], math.ceil(hint(value.numel) / _SMALL_TILE)
    most = min(device.cores // tiles, hint(inner) // _LEAST_STRETCH)
    if most < 4 or not isinstance(inner, int):
        return value
    parts = next((n for n in range(most, most // 2, -1) if inner % (8 * n) == 0), most)
    return _matmul_in_pieces(value, parts, -(-inner // (8 * parts)) * 8)


def _matmul_in_pieces(value: Value, pieces: Size, piece: Size) -> Value:
    a, b = value.operands
    inner = a.shape[-1]

    def cut(x: Value, axis: int) -> Value:
        after = [pieces * piece - inner if at == axis else 0 for at in range(x.rank)]
        shape = (*x.shape[:axis], pieces, piece, *x.shape[axis + 1 :])
        x = build.reshape(build.pad(x, [0] * x.rank, after), shape)
        return build.permute(x, [axis, *(at for at in range(x.rank) if at != axis)])

    left = build.reshape(a, (product(a.shape[:-1]), inner)) if b.rank == 2 else a
    sums = build.reduce(Scalar.ADD, build.matmul(cut(left, left.rank - 1), cut(b, b.rank - 2)), [0])
    return build.reshape(sums, value.shape).to(value.dtype)


def _reduce(value: Value, op: ops.Reduce, device: Capabilities) -> Value:
    """A few very long rows would each occupy one workgroup, so reduce pieces of them first."""
    width = product(value.operands[0].shape[axis] for axis in op.axes)
    if hint(width) < _LONG_ROW or hint(value.numel) >= device.cores:
        return value
    return _reduce_in_pieces(value, ceil_div(width, _PIECE), _PIECE)


def _reduce_in_pieces(value: Value, pieces: Size, piece: Size) -> Value:
    (x,), op = value.operands, value.op
    assert isinstance(op, ops.Reduce)
    width = product(x.shape[axis] for axis in op.axes)
    kept = [axis for axis in range(x.rank) if axis not in op.axes]
    rows = build.reshape(build.permute(x, [*kept, *op.axes]), (value.numel, width))
    padded = build.pad(rows, (0, 0), (0, pieces * piece - width), identity(op.kind, x.dtype))
    partial = build.reduce(
        op.kind, build.reshape(padded, (value.numel, pieces, piece)).to(x.dtype.arithmetic), [2]
    )
    return _retyped(build.reshape(build.reduce(op.kind, partial, [1]), value.shape), value.dtype)


def _scan(value: Value, op: ops.Scan, device: Capabilities) -> Value:
    """Likewise: scan pieces of a long row, and then give each what came before it."""
    width = value.shape[op.axis]
    if hint(width) < _LONG_SCAN or hint(value.numel) >= hint(width) * device.cores:
        return value
    return _scan_in_pieces(value, ceil_div(width, _SCANNED), _SCANNED)


def _scan_in_pieces(value: Value, pieces: Size, piece: Size) -> Value:
    (x,), op = value.operands, value.op
    assert isinstance(op, ops.Scan)
    order = [*(axis for axis in range(x.rank) if axis != op.axis), op.axis]
    rows, width = product(x.shape[axis] for axis in order[:-1]), x.shape[op.axis]
    lines, nothing = (
        build.reshape(build.permute(x, order), (rows, width)).to(x.dtype.arithmetic),
        identity(op.kind, x.dtype),
    )
    padded = build.pad(lines, (0, 0), (0, pieces * piece - width), nothing)
    within = build.scan(op.kind, build.reshape(padded, (rows, pieces, piece)), 2)
    totals = build.pad(build.narrow(within, 2, piece - 1, 1), (0, 1, 0), (0, 0, 0), nothing)
    whole = elementwise(op.kind, build.narrow(build.scan(op.kind, totals, 1), 1, 0, pieces), within)
    trimmed = build.narrow(build.reshape(whole, padded.shape), 1, 0, width)
    restored = build.reshape(trimmed, [x.shape[axis] for axis in order])
    return build.permute(restored, [order.index(axis) for axis in range(x.rank)]).to(value.dtype)


def _sort(value: Value, op: ops.Sort) -> Value:
    (keys,) = value.operands
    order, run = build.broadcast(build.iota(keys.shape, op.axis), keys.shape), 1
    while run < min(bounds(keys.shape[op.axis])[1], 2**31):
        ways = _FIRST_MERGE if run == 1 else min(_LATER_MERGES, 2**31 // run)
        order = Value(replace(op, run=run, ways=ways), [keys, order], DType.INT32, keys.shape)
        run *= ways
    return order


def _last_update_wins(value: Value, op: ops.Scatter) -> Value:
    """Updates first compete for each place with their numbers, so that no two threads write one element."""
    target, updates, enabled, *lookups = value.operands
    varying = broadcast_shapes((1,) * updates.rank, enabled.shape, *(lookup.shape for lookup in lookups))
    numbers = Value(ops.Iota(flatten(axes(varying), varying)), [], DType.INT32, varying)
    places = [
        size if axis is None else varying[axis] for axis, size in zip(op.sources, target.shape, strict=True)
    ]
    contest = ops.Scatter(op.sources, op.wraps, Scalar.MAX)
    winners = Value(contest, [fill(-1, DType.INT32, places), numbers, enabled, *lookups], DType.INT32, places)
    won = Value(ops.Gather(op.sources, op.wraps), [winners, *lookups], DType.INT32, varying).eq(numbers)
    return Value(replace(op, distinct=True), [target, updates, won, *lookups], value.dtype, value.shape)


def _retyped(value: Value, dtype: DType) -> Value:
    """`value` stored as `dtype`. A product needs no cast for that, which would round it before its bias."""
    if isinstance(value.op, ops.Matmul):
        return Value(value.op, value.operands, dtype, value.shape)
    return value.to(dtype)
