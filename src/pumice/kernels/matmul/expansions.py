"""Matmuls that become other primitives: split-K across workgroups; reductions for vectors and integers."""

import operator
from functools import reduce

from pumice.ir import DType, Scalar, Size, Value, build, ops
from pumice.ir.size_classes import is_guarded, likely_at_most
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.loop_limits import short_chunks
from pumice.kernels.matmul.gemv import is_weight_gemv
from pumice.kernels.matmul.split_k import SPLITS, best_split
from pumice.kernels.registry import Stage, expands
from pumice.spirv import Capabilities

_SMALL_TILE = 32 * 32
_LEAST_K_PER_SPLIT = 2048
_WHOLE_STEPS = 64
"""Of most tiles, along K."""
_MOST_ADDED = 8
"""So few slices are added elementwise, which fuses into what follows, such as a norm."""


@expands(ops.Matmul, Stage.SPLIT)
def _split_k_or_reduce(matmul: Value, device: Capabilities) -> Value:
    a, b = matmul.operands
    if is_weight_gemv(matmul):
        return matmul
    if a.dtype.arithmetic is DType.FLOAT32 and product(a.shape[b.rank - 2 : -1]) != 1 and b.shape[-1] != 1:
        return _split_k_if_few_tiles(matmul, device)
    # A tile would be nearly empty for a vector, and tiles hold only float32 and half.
    wide = a.dtype.arithmetic
    products = build.unsqueeze(a, a.rank).to(wide) * build.unsqueeze(b, b.rank - 2).to(wide)
    return build.reshape(build.reduce(Scalar.ADD, products, [products.rank - 2]), matmul.shape).to(
        matmul.dtype
    )


@expands(ops.Matmul, Stage.SHORTEN_LOOPS)
def _split_a_dynamic_k(matmul: Value, device: Capabilities) -> Value:
    chunks = short_chunks(matmul.operands[0].shape[-1], device)
    return matmul if chunks is None else _split_k(matmul, *chunks)


def _split_k_if_few_tiles(matmul: Value, device: Capabilities) -> Value:
    """Without all the sizes to estimate from, only for tiles that would fill under a quarter of the cores."""
    k, tiles = matmul.operands[0].shape[-1], ceil_div(matmul.numel, _SMALL_TILE)
    least = _LEAST_K_PER_SPLIT * max(int(device.slowness.dispatch / device.slowness.arithmetic), 1)
    if not (likely_at_most(4 * least, k) and likely_at_most(4 * tiles, device.cores)):
        return _split_k_if_faster(matmul, device)
    if not isinstance(k, int) or (is_guarded() and not isinstance(tiles, int)):
        return _split_k(matmul, ceil_div(k, _LEAST_K_PER_SPLIT), _LEAST_K_PER_SPLIT)
    most = min(device.cores // max(hint(tiles), 1), k // _LEAST_K_PER_SPLIT)
    splits = next((n for n in range(most, most // 2, -1) if k % (8 * n) == 0), most)
    return _split_k(matmul, splits, -(-k // (8 * splits)) * 8)


def _split_k_if_faster(matmul: Value, device: Capabilities) -> Value:
    a, b = matmul.operands
    (k, n), m = b.shape[-2:], product(a.shape[:-1])
    if (
        device.software
        or b.rank != 2
        or not (isinstance(m, int) and isinstance(n, int) and isinstance(k, int))
    ):
        return matmul
    choices = (x for x in SPLITS if k % (x * _WHOLE_STEPS) == 0)
    _, splits = best_split(lambda x: (x, m, n, k // x), choices, a.dtype, device, _MOST_ADDED)
    return matmul if splits == 1 else _split_k(matmul, splits, k // splits)


def _split_k(matmul: Value, splits: Size, length: Size) -> Value:
    """The slices of K become a batch, whose results are added up."""
    a, b = matmul.operands
    k = a.shape[-1]

    def sliced(x: Value, axis: int) -> Value:
        after = [splits * length - k if at == axis else 0 for at in range(x.rank)]
        shape = (*x.shape[:axis], splits, length, *x.shape[axis + 1 :])
        x = build.reshape(build.pad(x, [0] * x.rank, after), shape)
        return build.permute(x, [axis, *(at for at in range(x.rank) if at != axis)])

    a = build.reshape(a, (product(a.shape[:-1]), k)) if b.rank == 2 else a
    parts = build.matmul(sliced(a, a.rank - 1), sliced(b, b.rank - 2))
    if isinstance(splits, int) and splits <= _MOST_ADDED:
        slices = (build.reshape(build.narrow(parts, 0, at, 1), matmul.shape) for at in range(splits))
        return reduce(operator.add, slices).to(matmul.dtype)
    total = build.reduce(Scalar.ADD, parts, [0])
    return build.reshape(total, matmul.shape).to(matmul.dtype)
