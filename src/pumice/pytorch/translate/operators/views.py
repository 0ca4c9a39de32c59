"""Operators that only move elements."""

from collections.abc import Sequence
from itertools import accumulate

from pumice.ir import Operand, Size, TensorType, Value, build
from pumice.ir.control import is_read
from pumice.ir.indexing import axes
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import at_most, ceil_div, maximum, minimum
from pumice.pytorch.translate.registry import aten, axis_of, translates


@translates(aten.alias.default, aten.detach.default, aten.conj_physical.default)
def alias(x: Value) -> Value:
    return x


@translates(aten.clone.default)
def clone(x: Value) -> Value:
    return build.copy(x)


@translates(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(x: Value, _how: object = None, *, out: TensorType) -> Value:
    return build.reshape(x, out.shape)


@translates(aten.expand.default)
def expand(x: Value, _shape: object, *, out: TensorType) -> Value:
    return build.broadcast(x, out.shape)


@translates(aten.permute.default)
def permute(x: Value, dims: Sequence[int]) -> Value:
    return build.permute(x, [axis_of(x, dim) for dim in dims])


@translates(aten.slice.Tensor)
def slice_(
    x: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
    *,
    out: TensorType | None,
) -> Value:
    """There is no `out` where tracing could not tell the length from sizes that depend on the data."""
    axis = axis_of(x, dim)
    first, size = slice_bound(start or 0, x.shape[axis]), x.shape[axis]
    if out is not None:
        return build.narrow(x, axis, first, out.shape[axis], step)
    last = size if end is None or at_most(2**31, end) else slice_bound(end, size)
    return build.narrow(x, axis, first, ceil_div(maximum(last - first, 0), step), step)


def _from_the_start(position: Size, size: Size) -> Size:
    """Tracing has guarded the sign of a position, unless that is read from the data."""
    if is_read(position):
        return position + size * minimum(maximum(-position, 0), 1)
    return position + size if likely_at_most(position, -1) else position


def slice_bound(bound: Size, size: Size) -> Size:
    position = _from_the_start(bound, size)
    return minimum(bound, size) if position is bound else minimum(maximum(position, 0), size)


@translates(aten.select.int)
def select(x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    return build.select(x, axis, _from_the_start(index, x.shape[axis]))


@translates(aten.split_with_sizes.default)
def split(x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    starts = accumulate(sizes, initial=0)
    return [build.narrow(x, axis_of(x, dim), start, size) for start, size in zip(starts, sizes, strict=False)]


@translates(aten.flip.default)
def flip(x: Value, dims: Sequence[int]) -> Value:
    return build.flip(x, [axis_of(x, dim) for dim in dims if x.rank])


@translates(aten.repeat.default)
def repeat(x: Value, _repeats: object, *, out: TensorType) -> Value:
    if 0 in out.shape:
        return x
    trailing = axes(out.shape)[len(out.shape) - x.rank :]
    return build.view(
        x, out.shape, tuple(position % size for position, size in zip(trailing, x.shape, strict=True))
    )


@translates(aten.diagonal.default)
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1, *, out: TensorType) -> Value:
    *others, along = axes(out.shape)
    moved = {axis_of(x, dim1): along + max(-offset, 0), axis_of(x, dim2): along + max(offset, 0)}
    return build.view(
        x, out.shape, tuple(moved[axis] if axis in moved else others.pop(0) for axis in range(x.rank))
    )


@translates(aten.unfold.default)
def unfold(x: Value, dim: int, _size: int, step: int, *, out: TensorType) -> Value:
    *index, within = axes(out.shape)
    if x.rank:
        index[axis_of(x, dim)] = index[axis_of(x, dim)] * step + within
    return build.view(x, out.shape, tuple(index))


@translates(aten.cat.default)
def concatenate(parts: Sequence[Value], dim: int = 0, *, out: TensorType) -> Value:
    # An empty vector may stand among tensors of any rank.
    ranked = [part.to(out.dtype) for part in parts if part.rank == len(out.shape)]
    return build.concat(ranked, axis_of(len(out.shape), dim))


@translates(aten.constant_pad_nd.default)
def constant_pad(x: Value, amounts: Sequence[Size], number: Operand = 0) -> Value:
    unpadded = [0] * (x.rank - len(amounts) // 2)
    before, after = [*unpadded, *amounts[-2::-2]], [*unpadded, *amounts[::-2]]
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        cut = maximum(-low, 0)
        x = build.narrow(x, axis, cut, x.shape[axis] - cut - maximum(-high, 0))
    return build.pad(x, [maximum(low, 0) for low in before], [maximum(high, 0) for high in after], number)
