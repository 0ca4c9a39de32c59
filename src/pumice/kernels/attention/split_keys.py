"""Flash-Decoding: where one query a head would leave cores idle, several workgroups share its keys."""

import math
import operator
from dataclasses import fields
from functools import reduce

from pumice.ir import DType, Scalar, Value, build, ops, where
from pumice.ir.symbolic import product
from pumice.ir.value import elementwise
from pumice.kernels.attention.by_row import AttentionByRow
from pumice.spirv import Capabilities

MANY_KEYS = 1536
"""From so many on, a second dispatch pays."""
_MOST_SHARES = 8


def with_split_keys(attention: Value, device: Capabilities) -> Value:
    op, (query, key, *_) = attention.op, attention.operands
    assert isinstance(op, ops.Attention)
    heads, keys, width = product(query.shape[:-1]), key.shape[-2], attention.shape[-1]
    if not (query.shape[-2] == 1 and isinstance(heads, int) and isinstance(keys, int) and heads):
        return attention
    shares, is_long = min(device.cores // heads, _MOST_SHARES), op.has_many_keys or not op.shifted
    is_able = AttentionByRow().supports(attention, device) and not device.software
    if not (is_able and is_long and keys >= MANY_KEYS and shares > 1):
        return attention
    partial = ops.PartialAttention(**{x.name: getattr(op, x.name) for x in fields(op)}, shares=shares)
    parts = Value(partial, attention.operands, DType.FLOAT32, (*query.shape[:-2], shares, width + 2))
    rows = [build.narrow(parts, parts.rank - 2, at, 1) for at in range(shares)]
    totals, maxima, sums = (
        [build.narrow(row, row.rank - 1, *span) for row in rows]
        for span in ((0, width), (width, 1), (width + 1, 1))
    )
    # Broadcast first, so that all of it is one elementwise kernel.
    maxima, sums = ([build.broadcast(x, attention.shape) for x in each] for each in (maxima, sums))
    greatest = reduce(lambda a, b: where(b > a, b, a), maxima)
    base = where(greatest.eq(-math.inf), 0, greatest)
    weights = [elementwise(Scalar.EXP, x - base) for x in maxima]
    total, weight = (reduce(operator.add, map(operator.mul, weights, x)) for x in (totals, sums))
    if (sinks := op.sinks(attention.operands)) is not None:
        result = total / (weight + elementwise(Scalar.EXP, sinks.to(DType.FLOAT32) - base))
    else:
        result = total / weight
    has_zeros = op.zero_fully_masked_rows or sinks is not None
    return (where(weight.eq(0), 0, result) if has_zeros else result).to(attention.dtype)
