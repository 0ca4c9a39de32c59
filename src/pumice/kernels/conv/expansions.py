"""Convolutions that become cheaper ones: over an input that is not enlarged first, and with split-K."""

import math
from dataclasses import replace
from functools import reduce

from pumice.ir import Scalar, Size, Value, build, ops
from pumice.ir.indexing import axes
from pumice.ir.size_classes import is_guarded, likely_at_most
from pumice.ir.symbolic import ceil_div, hint, maximum, minimum
from pumice.kernels.conv.implicit_gemm import GemmShape, ImplicitGemm
from pumice.kernels.conv.summed_taps import sums_stay_finite, with_summed_taps
from pumice.kernels.matmul.split_k import (
    CLEAR_WIN,
    LARGE_TILE,
    LEAST_K_PER_SPLIT,
    SPLITS,
    best_split,
    pass_nanoseconds,
)
from pumice.kernels.registry import Stage, expands
from pumice.spirv import Capabilities

_LEAST_WORK_A_CORE = 10_000_000
"""Products: about ten dispatches' time on cores that are a third full."""
_MOST_SUMMED_BYTES = 1 << 28
"""Well within the largest buffer of any device, so that sharding need not know of the summed taps."""


@expands(ops.Conv, Stage.SPLIT)
def _sum_taps_and_split_k(conv: Value, device: Capabilities) -> Value:
    if not ImplicitGemm().supports(conv, device):
        return conv
    conv = _with_summed_taps_if_faster(conv, device)
    return _split_k(conv, _splits(conv, device))


def _with_summed_taps_if_faster(conv: Value, device: Capabilities) -> Value:
    """The sums are made at each call, so the device holds no second copy of the weight."""
    op, weight = conv.op, conv.operands[1]
    assert isinstance(op, ops.Conv)
    if not (
        op.repeats and {*op.window.stride, *op.window.dilation} == {1} and isinstance(weight.op, ops.Constant)
    ):
        return conv
    summed = with_summed_taps(conv)
    nbytes = hint(summed.operands[1].type.nbytes)
    summing = pass_nanoseconds(hint(weight.type.nbytes) + nbytes, device)
    is_faster = summing + _best_split(summed, device)[0] < CLEAR_WIN * _best_split(conv, device)[0]
    return (
        summed
        if is_faster and nbytes <= _MOST_SUMMED_BYTES and sums_stay_finite(weight, math.prod(op.repeats))
        else conv
    )


def _splits(conv: Value, device: Capabilities) -> Size:
    """With dynamic sizes it is an expression, which falls as the result grows: partial sums stay few."""
    shape = GemmShape(conv)
    if not is_guarded() or all(isinstance(size, int) for size in (shape.m, shape.n, shape.k)):
        splits = _best_split(conv, device)[1]
        return maximum(minimum(splits * hint(conv.numel) // maximum(conv.numel, 1), splits), 1)
    # An estimate needs the exact sizes, and a plan serves many. So it takes only the plainest cases.
    tiles = shape.batch * ceil_div(shape.m, LARGE_TILE) * ceil_div(shape.n, LARGE_TILE)
    least_work = int(
        _LEAST_WORK_A_CORE * device.cores * device.slowness.dispatch / device.slowness.arithmetic
    )
    margins = device.cores - 3 * tiles, shape.k - 8 * LEAST_K_PER_SPLIT, conv.numel * shape.k - least_work
    if not likely_at_most(0, reduce(minimum, margins)):
        return 1
    return maximum(minimum(device.cores // maximum(tiles, 1), shape.k // LEAST_K_PER_SPLIT), 1)


def _best_split(conv: Value, device: Capabilities) -> tuple[float, int]:
    def sizes_of(splits: int) -> tuple[int, int, int, int]:
        shape = GemmShape(_partial_sums(conv, splits))
        return hint(shape.batch), hint(shape.m), hint(shape.n), hint(shape.k)

    return best_split(sizes_of, SPLITS, conv.operands[0].dtype, device)


def _partial_sums(conv: Value, splits: Size) -> Value:
    assert isinstance(conv.op, ops.Conv)
    shape = (splits * conv.shape[0], *conv.shape[1:])
    return Value(replace(conv.op, splits=splits), conv.operands, conv.dtype.arithmetic, shape)


def _split_k(conv: Value, splits: Size) -> Value:
    if splits == 1:
        return conv
    split, image, *rest = axes(shape := (splits, *conv.shape))
    parts = build.view(_partial_sums(conv, splits), shape, (split * conv.shape[0] + image, *rest))
    # With no cast, the total is rounded only once its epilogue is done, as the whole convolution's would be.
    return build.squeeze(Value(ops.Reduce(Scalar.ADD, (0,)), [parts], conv.dtype, (1, *conv.shape)), [0])
