"""The mean and variance of long rows from one read of them, on all cores and in any layout.

One kernel takes both moments of short chunks, which stay in its registers. A second combines them by Chan's
formula. Norms then apply the result in the elementwise kernel that follows them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pumice.ir import DType, Graph, Scalar, Shape, Size, Value, build, fill, ops, where
from pumice.ir.indexing import axes
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, content, leaves, minimum, product
from pumice.kernels.reduce import STRIDED_CHUNK, idles_cores
from pumice.spirv import Capabilities

_LONG_ROW, _CHUNK = 1 << 15, 1 << 12
"""For the last axis alone. A longer row would be read again for its second reduction."""
_LONG_STRIDED_ROW, _LEAST_CHUNK = 1 << 14, 64


class _Cut(NamedTuple):
    """The axes from `start` to `stop` are merged, and cut into chunks."""

    start: int
    stop: int
    length: int


def chunk_moments(graph: Graph, device: Capabilities) -> Graph:
    cuts: dict[Value, _Cut] = {}
    for later in graph.values:
        if (total := _sum_behind(later)) is not None and (cut := _cut_for(total, device)) is not None:
            cuts[total] = cuts[later] = cut

    def rule(old: Value, value: Value) -> Value:
        if old not in cuts:
            return value
        assert isinstance(value.op, ops.Reduce)
        if _sum_behind(old) is None:
            chunks = _Chunks(value.operands[0], value.op.axes, cuts[old])
            return chunks.total(chunks.sums, value)
        x, mean = (deviation := _unsquared(value.operands[0])).operands
        chunks = _Chunks(x, value.op.axes, cuts[old])
        shift, (residues, squares) = chunks.sums / chunks.counts - chunks.per_row(mean), chunks.deviations()
        if deviation is value.operands[0]:
            return chunks.total(residues + shift * chunks.counts, value)
        return chunks.total(squares + shift * (residues * 2 + shift * chunks.counts), value)

    return graph.rewrite(rule) if cuts else graph


def _sum_behind(later: Value) -> Value | None:
    """If `later` sums the deviations from a mean, or their squares, the sum that the mean is made of."""
    if not (isinstance(later.op, ops.Reduce) and later.op.kind is Scalar.ADD):
        return None
    if (deviation := _unsquared(later.operands[0])).op != ops.Elementwise(Scalar.SUB):
        return None
    x, mean = deviation.operands
    if mean.op != ops.Elementwise(Scalar.DIV) or mean.shape != later.shape or x.shape != deviation.shape:
        return None
    total = mean.operands[0]
    return total if (total.op, total.operands) == (later.op, (x,)) and x.dtype.is_float else None


def _unsquared(value: Value) -> Value:
    is_square = value.op == ops.Elementwise(Scalar.MUL) and len(set(value.operands)) == 1
    return value.operands[0] if is_square else value


def _cut_for(total: Value, device: Capabilities) -> _Cut | None:
    """Chunks lie along the last reduced axis that is long enough: an image's pixels, not its channels."""
    assert isinstance(total.op, ops.Reduce)
    (x,), reduced = total.operands, total.op.axes
    width = product(x.shape[axis] for axis in reduced)
    if reduced == (x.rank - 1,):
        return None if likely_at_most(width, _LONG_ROW) else _Cut(x.rank - 1, x.rank, _CHUNK)
    if likely_at_most(width, _LONG_STRIDED_ROW - 1) and not idles_cores(total, device):
        return None
    for stop in (axis + 1 for axis in reversed(reduced)):
        start = stop
        while start - 1 in reduced:
            start -= 1
            if likely_at_most(_LEAST_CHUNK, size := product(x.shape[start:stop])):
                return _Cut(start, stop, _even_length(size))
    return None


def _even_length(size: Size) -> int:
    """Whole vectors, with the least padding."""
    if not isinstance(size, int):
        return STRIDED_CHUNK
    return 8 * math.ceil(size / math.ceil(size / STRIDED_CHUNK) / 8)


class _Chunks:
    """Each statistic has the shape of `x`, but for one axis of chunks in place of those that were cut."""

    def __init__(self, x: Value, reduced: Sequence[int], cut: _Cut) -> None:
        self._cut, self._dtype = cut, x.dtype.arithmetic
        before, after = _rejoined(x, cut.start), x.shape[cut.stop :]
        self._size, self._axis = product(x.shape[cut.start : cut.stop]), len(before)
        count = ceil_div(self._size, cut.length)
        self._shape = (*x.shape[: cut.start], count, *after)
        self._reduced = sorted(
            {min(axis, max(axis - (cut.stop - cut.start - 1), cut.start)) for axis in reduced}
        )
        self._is_ragged = count * cut.length != self._size
        shape = (*before, count, cut.length, *after)
        index = axes(shape)
        place, vector = (
            index[self._axis] * cut.length + index[self._axis + 1],
            math.gcd(8, content(self._size)),
        )
        # A view is read in place where padding would be stored. So the last vector stands in, and is masked.
        inside = minimum(place // vector, self._size // vector - 1) * vector + place % vector
        flat = build.reshape(x, (*before, self._size, *after))
        source = (*index[: self._axis], inside if self._is_ragged else place, *index[self._axis + 2 :])
        self._x = build.view(flat, shape, source).to(self._dtype)
        self._is_past_end = Value(ops.Iota(minimum(self._size - 1 - place, 0)), [], DType.BOOL, shape)
        self._sums = self._sum(self._x)
        self.sums, self.counts = build.reshape(self._sums, self._shape), self._counts(self._shape, cut.start)

    def deviations(self) -> list[Value]:
        """The sums of those from each chunk's own mean, and of their squares."""
        each = self._x - self._sums / self._counts(self._x.shape, self._axis)
        return [build.reshape(self._sum(x), self._shape) for x in (each, each * each)]

    def per_row(self, statistic: Value) -> Value:
        return build.reshape(
            statistic, [1 if axis in self._reduced else x for axis, x in enumerate(self._shape)]
        )

    def total(self, parts: Value, like: Value) -> Value:
        return build.reshape(build.reduce(Scalar.ADD, parts, self._reduced), like.shape).to(like.dtype)

    def _sum(self, x: Value) -> Value:
        return build.reduce(
            Scalar.ADD, where(self._is_past_end, 0, x) if self._is_ragged else x, [self._axis + 1]
        )

    def _counts(self, shape: Shape, axis: int) -> Value:
        if not self._is_ragged:
            return fill(self._cut.length, self._dtype)
        line = tuple(size if at == axis else 1 for at, size in enumerate(shape))
        count = minimum(self._size - axes(line)[axis] * self._cut.length, self._cut.length)
        return Value(ops.Iota(count), [], self._dtype, line)


def _rejoined(x: Value, count: int) -> list[Size]:
    """The first axes' sizes, joined where a view has split them, so that vectors can span groups."""
    sources = [set(leaves(position)) for position in x.op.index] if isinstance(x.op, ops.View) else []
    sizes: list[Size] = []
    for axis, size in enumerate(x.shape[:count]):
        pair = {leaf for position in axes(x.shape)[max(axis - 1, 0) : axis + 1] for leaf in leaves(position)}
        is_split = len(pair) == 2 and any(pair <= source for source in sources)
        sizes.append(sizes.pop() * size if is_split else size)
    return sizes
