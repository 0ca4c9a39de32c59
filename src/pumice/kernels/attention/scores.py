"""From dot products to scores, by the scale, soft cap, score mods and mask; and on to the softmax."""

import math
from collections.abc import Sequence
from itertools import islice

from pumice.ir import DType, Size
from pumice.ir.indexing import broadcast_index
from pumice.ir.ops import Attention
from pumice.kernels.math import scalar
from pumice.kernels.math.transcendental import tanh
from pumice.kernels.operands import Loader
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import BOOL, U32, Glsl, Register


def score_operands(op: Attention, operands: Sequence[Loader]) -> list[Loader]:
    """Those that have an element for each score, or broadcast to that: the score mods', then the mask."""
    mask = op.split(operands)[3]
    return [*op.mod_operands(operands), *([] if mask is None else [mask])]


def score_of(op: Attention, dot: Register, entries: Sequence[Register]) -> Register:
    """The score from a query's and a key's dot product, and its element of each of `score_operands`."""
    score = tanh(dot * (op.scale / op.cap)) * op.cap if op.cap else scaled(dot, op.scale)
    pending = iter(entries)
    for mod in op.score_mods:
        if isinstance(mod.step, DType):
            score = scalar.convert(score, mod.step)
        else:
            operands = list(islice(pending, mod.other_operands))
            operands.insert(mod.position, score)
            score = scalar.apply(mod.step, DType.FLOAT32, *operands)
    if (mask := next(pending, None)) is None:
        return score
    return mask.select(score, -math.inf) if mask.type == BOOL else score + mask


def scaled(dot: Register, scale: float) -> Register:
    return dot if scale == 1 else dot * scale


def first_query(k: TensorKernel, start: Loader | None, batch: Sequence[Size], keys: Size) -> Register:
    """The first query's position among the keys, for the head that ends `batch`."""
    if start is None:
        return k.u32(0)
    (position,) = start(broadcast_index((*batch, 0, 0), start.shape), 1)
    return position.call(Glsl.SMax, 0).bitcast(U32).call(Glsl.UMin, k.integer(keys))


def max_of(a: Register, b: Register) -> Register:
    """The online softmax's maximum. It may ignore a NaN, whose probability makes the row NaN anyway."""
    return a.call(Glsl.NMax, b)


def powers(scores: Sequence[Register], row_max: Register, scale: float = 1) -> list[Register]:
    """The softmax's numerators, zero in a row that has seen no key. The scores may lack a positive `scale`.

    One FMA could both subtract and scale, but for a large maximum its rounding residue would overflow.
    """
    base = row_max.eq(-math.inf).select(0, row_max)
    return [((score - base) * (scale / math.log(2))).call(Glsl.Exp2) for score in scores]


def sink_of(op: Attention, operands: Sequence[Loader], batch: Sequence[Size]) -> Register | None:
    """For the head that ends `batch`."""
    sinks = op.sinks(operands)
    return None if sinks is None else sinks((batch[-1], 0, 0), 1)[0]


def normalizer(
    op: Attention, row_sum: Register, row_max: Register, sink: Register | None, scale: float = 1
) -> Register:
    """What multiplies a row's sum of values. `row_max` may lack a positive `scale`, as in `powers`."""
    if sink is not None:  # if its power overflows, the keys' share is rightly zero
        (power,) = powers([sink], scaled(row_max, scale))
        return row_sum.eq(0).select(0, 1 / (row_sum + power))
    return row_sum.eq(0).select(0 if op.zero_fully_masked_rows else math.nan, 1 / row_sum)
