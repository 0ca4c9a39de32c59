"""Finds the blocks of scores that a mask hides wholly or not at all, as FlexAttention's `BlockMask` does.

A hidden block is skipped only where that provably changes nothing. An infinite value, say, makes NaN even
at a weight of zero.
"""

import math
from dataclasses import replace
from enum import IntEnum

from pumice.ir import DType, Scalar, Value, build, fill, ops, where
from pumice.ir.build import number_in
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, minimum, product
from pumice.ir.value import Operand
from pumice.spirv import Capabilities

SIDE = 64
"""Of a block, in queries and in keys."""
LEAST_SCORES = 1 << 23
"""For fewer, the dispatches that find the blocks cost more than they can save."""
_UNDERFLOW = 128
"""A score that is this far below its row's greatest has a float32 weight of exactly zero."""


class Block(IntEnum):
    HIDDEN = 0
    PARTIAL = 1
    FULL = 2


def with_block_mask(attention: Value, device: Capabilities) -> Value:
    op = attention.op
    assert isinstance(op, ops.Attention)
    query, key, value, _, _ = op.split(attention.operands)
    queries, keys, mask = query.shape[-2], key.shape[-2], _mask_of(attention, op)
    if mask is None or mask.shape[-1:] != (keys,) or device.loop_iterations is not None:
        return attention
    spare = minimum(product(query.shape[:-1]) * keys - LEAST_SCORES, minimum(queries - SIDE, keys - 4 * SIDE))
    if queries == 1 or not likely_at_most(0, spare):
        return attention
    mask = build.reshape(mask, (*[1] * (query.rank - mask.rank), *mask.shape))
    if mask.dtype is DType.BOOL:
        hidden, full = _is_all(~mask), _is_all(mask)
    elif op.causal or (mask.rank > 2 and mask.shape[-3] != 1):  # a bias for each head seldom hides anything
        return attention
    else:
        bias = mask.to(DType.FLOAT32)
        gaps = _by_block(Scalar.MAX, bias - build.reduce(Scalar.MAX, bias, [bias.rank - 1]), -math.inf)
        # Twice the span of the scores, since adding a large bias may round each by as much as itself.
        hidden, full = gaps < -(_score_bound(op, query, key) * 4 + _UNDERFLOW), _is_all(bias.eq(0))
    is_finite = build.share_heads(build.transpose(_magnitudes(value)), query) < math.inf
    visible = where(full, fill(Block.FULL.value, DType.INT32), Block.PARTIAL.value)
    blocks = where(hidden & is_finite, Block.HIDDEN.value, visible)
    operands = [*attention.operands, blocks]
    return Value(replace(op, has_block_mask=True), operands, attention.dtype, attention.shape)


def _mask_of(attention: Value, op: ops.Attention) -> Value | None:
    """The mask; or for attention that was written out with one masking step, what that makes of zero."""
    if not op.score_mods:
        mask = op.split(attention.operands)[3]
        return None if mask is None or number_in(mask) is not None else mask
    (first, *rest), operands = op.score_mods, list(op.mod_operands(attention.operands))
    if first.step is Scalar.ADD:
        (bias, *_) = operands
        exact = {bias.dtype, bias.operands[0].dtype} if isinstance(bias.op, ops.Cast) else {bias.dtype}
        return bias if exact.issuperset(mod.step for mod in rest) else None  # the sum may be rounded to these
    if first.step is Scalar.WHERE and first.position and not rest:
        other = operands[1].to(DType.FLOAT32)
        return where(operands[0], 0, other) if first.position == 1 else where(operands[0], other, 0)
    return None


def _score_bound(op: ops.Attention, query: Value, key: Value) -> Value:
    """For each head. It is infinite or NaN wherever a dot product could be."""
    queries, keys = (build.reduce(Scalar.MAX, _magnitudes(x), [x.rank - 2]) for x in (query, key))
    return queries * build.share_heads(keys, query) * query.shape[-1] * abs(op.scale)


def _magnitudes(x: Value) -> Value:
    """The greatest in each block of rows, as `[*batch, blocks, 1]`."""
    *batch, rows, width = x.shape
    blocks = ceil_div(rows, SIDE)
    padded = build.pad(x, [0] * x.rank, [*[0] * len(batch), blocks * SIDE - rows, 0])
    sizes = abs(build.reshape(padded, (*batch, blocks, SIDE, width)).to(DType.FLOAT32))
    return build.reshape(build.reduce(Scalar.MAX, sizes, [x.rank - 1, x.rank]), (*batch, blocks, 1))


def _is_all(condition: Value) -> Value:
    return _by_block(Scalar.MIN, condition.to(DType.INT32), 1).eq(1)


def _by_block(kind: Scalar, x: Value, neutral: Operand) -> Value:
    *batch, queries, keys = x.shape
    height = 1 if queries == 1 else SIDE
    down, across = ceil_div(queries, height), ceil_div(keys, SIDE)
    after = [*[0] * len(batch), down * height - queries, across * SIDE - keys]
    blocks = build.reshape(build.pad(x, [0] * x.rank, after, neutral), (*batch, down, height, across, SIDE))
    return build.reshape(build.reduce(kind, blocks, [x.rank - 1, x.rank + 1]), (*batch, down, across))
