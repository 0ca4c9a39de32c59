"""How each primitive computes a part of its result from parts of its operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from pumice.ir import Array, DType, Shape, Size, Value, build, elementwise, fill, ops, where
from pumice.ir.graph import ancestors, is_constant
from pumice.ir.indexing import axes, compose
from pumice.ir.symbolic import hint
from pumice.passes.evaluate import evaluate
from pumice.passes.fold_constants import is_static
from pumice.passes.sharding.boxes import (
    Box,
    broadcast_box,
    canonical,
    corner_of,
    overlap,
    shape_of,
    slices_of,
    span_of,
    whole,
    with_axis,
)
from pumice.passes.sharding.intervals import interval, overflows

Primitive = TypeVar("Primitive", bound=ops.Op)
_MOST_KNOWN = 1 << 16
Reads = list[tuple[Value, Box]]
Read = Callable[[Value, Box], Value]


class Rule(Generic[Primitive]):
    """Its boxes lie in `space`: the result's axes, then the inner ones that it sums or searches over.

    By default it is elementwise.
    """

    is_local = True
    """Whether a small part of the result needs only a small part of the operands that are large."""

    def __init__(self, value: Value, op: Primitive) -> None:
        self.value, self.op, self.operands, self.rank = value, op, value.operands, value.rank
        self.space = (*value.shape, *self.inner())
        self.axes = [at for at, n in enumerate(self.space) if isinstance(n, int) and self.can_cut(at)]

    def inner(self) -> Shape:
        return ()

    def can_cut(self, axis: int) -> bool:
        return True

    def step(self, axis: int) -> int:
        """Cuts along the axis must be at multiples of this."""
        return 1

    def reads(self, box: Box) -> Reads:
        return [(x, broadcast_box(box, x.shape)) for x in self.operands]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        """`operands` are what `reads` asked for."""
        return self.result(self.op, operands, box)

    def combine(self, earlier: Value, part: Value, axis: int, box: Box, read: Read) -> Value:
        """Takes in the result for `box`, which comes next along an inner axis."""
        return earlier + part

    def dtype(self, box: Box) -> DType:
        """Partial sums are not rounded to half."""
        return self.value.dtype.arithmetic if any(box[self.rank :]) else self.value.dtype

    def shape(self, box: Box) -> Shape:
        return shape_of(box[: self.rank], self.value.shape)

    def result(self, op: ops.Op, operands: Sequence[Value], box: Box) -> Value:
        return Value(op, operands, self.dtype(box), self.shape(box))

    def widened(self, box: Box) -> Box:
        """The least box around `box` that it can compute."""
        for axis, span in enumerate(box):
            if span is not None and axis not in self.axes:
                box = with_axis(box, axis, None)
            elif span is not None and (step := self.step(axis)) > 1:
                box = with_axis(box, axis, range(span.start // step * step, span.stop + -span.stop % step))
        return canonical(box, self.space)

    def moved(self, positions: tuple[Size, ...], box: Box) -> tuple[Size, ...]:
        """Expressions in the result's axes, rewritten in those of `box`."""
        return compose(
            positions, tuple(i + at for i, at in zip(axes(self.shape(box)), corner_of(box), strict=True))
        )


class _Iota(Rule[ops.Iota]):
    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        (expression,) = self.moved((self.op.expression,), box)
        if overflows(expression):
            raise OverflowError
        return self.result(ops.Iota(expression), [], box)


class _View(Rule[ops.View]):
    def reads(self, box: Box) -> Reads:
        def reached(position: Size, size: Size) -> range | None:
            if not isinstance(size, int):
                return None
            low, high = interval(position, box)
            return range(int(max(low, 0)), int(min(high + 1, size))) or None

        (x,) = self.operands
        return [(x, tuple(map(reached, self.op.index, x.shape)))]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        ((_, read),) = self.reads(box)
        index = tuple(i - at for i, at in zip(self.moved(self.op.index, box), corner_of(read), strict=True))
        if any(map(overflows, index)):
            raise OverflowError
        return build.view(operands[0], self.shape(box), index)


class _Pad(Rule[ops.Pad]):
    def can_cut(self, axis: int) -> bool:
        return isinstance(self.op.before[axis], int) and isinstance(self.operands[0].shape[axis], int)

    def reads(self, box: Box) -> Reads:
        x, filler = self.operands
        inside = tuple(
            span and _inside(span, start, size)
            for span, start, size in zip(box, self.op.before, x.shape, strict=True)
        )
        return [(filler, ())] if range(0) in inside else [(x, inside), (filler, ())]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        if len(operands) == 1:
            return build.broadcast(operands[0].to(self.value.dtype), self.shape(box))
        starts = zip(self.op.before, corner_of(self.reads(box)[0][1]), corner_of(box), strict=True)
        return self.result(
            ops.Pad(tuple(before + skipped - at for before, skipped, at in starts)), operands, box
        )


class _Concat(Rule[ops.Concat]):
    def can_cut(self, axis: int) -> bool:
        return axis != self.op.axis or all(isinstance(x.shape[axis], int) for x in self.operands)

    def reads(self, box: Box) -> Reads:
        axis, found = self.op.axis, []
        if (span := box[axis]) is None:
            return [(x, box) for x in self.operands]
        start: Size = 0
        for x in self.operands:
            if inside := _inside(span, start, x.shape[axis]):
                found.append((x, with_axis(box, axis, inside)))
            start += x.shape[axis]
        return found

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        is_one = len(operands) == 1 and operands[0].dtype == self.value.dtype
        return operands[0] if is_one else self.result(self.op, operands, box)


class _Gather(Rule[ops.Gather]):
    """The inner axes are the table's. Each shard of it is looked up, and the one that has the place wins.

    Constant positions, as in upsampling, say which part of the table a box needs.
    """

    def __init__(self, value: Value, op: ops.Gather) -> None:
        super().__init__(value, op)
        self._known = list(map(_known_positions, self.operands[1:], self.space[self.rank :]))
        self.is_local = all(x is not None for x in self._known)

    def inner(self) -> Shape:
        return tuple(
            n for n, axis in zip(self.operands[0].shape, self.op.sources, strict=True) if axis is None
        )

    def dtype(self, box: Box) -> DType:
        return self.value.dtype

    def reads(self, box: Box) -> Reads:
        (table, *lookups), inner = self.operands, iter(self._looked_up(box))
        spans = [span_of(box, self.space, at) if at in self.axes else None for at in range(self.rank)]
        part = tuple(next(inner) if axis is None else spans[axis] or None for axis in self.op.sources)
        return [(table, part), *((x, broadcast_box(box[: self.rank], x.shape)) for x in lookups)]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        table, *lookups = operands
        places = zip(lookups, self._looked_up(box), self.space[self.rank :], strict=True)
        local = [x if span is None else _located(x, span, size, self.op.wraps)[1] for x, span, size in places]
        return self.result(self.op, [table, *local], box)

    def combine(self, earlier: Value, part: Value, axis: int, box: Box, read: Read) -> Value:
        lookup, span = read(*self.reads(box)[1 + axis - self.rank]), span_of(box, self.space, axis)
        return where(_located(lookup, span, self.space[axis], self.op.wraps)[0], part, earlier)

    def _looked_up(self, box: Box) -> Box:
        spans = list(box[self.rank :])
        for at, known in enumerate(self._known):
            if known is not None:
                used = known[slices_of(broadcast_box(box[: self.rank], known.shape))]
                reached = range(int(used.min()), int(used.max()) + 1)
                spans[at] = overlap(reached, spans[at]) or (spans[at] or reached)[:1]
        return canonical(tuple(spans), self.space[self.rank :])


class _Scatter(Rule[ops.Scatter]):
    """Each shard of the target takes the updates that fall into it."""

    def can_cut(self, axis: int) -> bool:
        source = self.op.sources[axis]
        return source is None or (
            self.op.sources.count(source) == 1 and isinstance(self.operands[1].shape[source], int)
        )

    def reads(self, box: Box) -> Reads:
        target, *others = self.operands
        part = whole(others[0].shape)
        for source, span in zip(self.op.sources, box, strict=True):
            if source is not None and span is not None:
                part = with_axis(part, source, _inside(span, 0, others[0].shape[source]))
        return [(target, box), *((x, broadcast_box(part, x.shape)) for x in others if range(0) not in part)]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        if len(operands) == 1:
            return operands[0]
        target, updates, enabled, *lookups = operands
        for at, axis in enumerate(axis for axis, source in enumerate(self.op.sources) if source is None):
            if (span := box[axis]) is not None:
                inside, lookups[at] = _located(lookups[at], span, self.space[axis], self.op.wraps)
                enabled &= inside
        return self.result(self.op, [target, updates, enabled, *lookups], box)


class _Along(Rule[ops.Scan | ops.Sort]):
    def can_cut(self, axis: int) -> bool:
        return axis != self.op.axis


class _Reduce(Rule[ops.Reduce]):
    def inner(self) -> Shape:
        return tuple(self.operands[0].shape[axis] for axis in self.op.axes)

    def reads(self, box: Box) -> Reads:
        reduced = dict(zip(self.op.axes, box[self.rank :], strict=True))
        return [(self.operands[0], tuple(reduced.get(axis, box[axis]) for axis in range(self.rank)))]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        over = tuple(axis for axis in self.op.axes if operands[0].shape[axis] != 1)
        return (
            self.result(replace(self.op, axes=over), operands, box)
            if over
            else operands[0].to(self.dtype(box))
        )

    def combine(self, earlier: Value, part: Value, axis: int, box: Box, read: Read) -> Value:
        return elementwise(self.op.kind, earlier, part)


class _Pooling(Rule[ops.WindowReduce]):
    def can_cut(self, axis: int) -> bool:
        return isinstance(self.operands[0].shape[axis], int)

    def reads(self, box: Box) -> Reads:
        return [(self.operands[0], _with_halo(self.op.window, box, self.operands[0].shape)[0])]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        window = _with_halo(self.op.window, box, self.operands[0].shape)[1]
        return self.result(replace(self.op, window=window), operands, box)


class _Matmul(Rule[ops.Matmul]):
    def inner(self) -> Shape:
        return self.operands[0].shape[-1:]

    def reads(self, box: Box) -> Reads:
        (a, b), (*batch, m, n, k) = self.operands, box
        return [(a, (*batch, m, k)), (b, (*batch, k, n)[-b.rank :])]


class _IndexedMatmul(Rule[ops.IndexedMatmul]):
    """The inner axis counts the matrices. As in a gather, the shard that has the position wins."""

    def inner(self) -> Shape:
        return self.operands[1].shape[:1]

    def dtype(self, box: Box) -> DType:
        return self.value.dtype

    def reads(self, box: Box) -> Reads:
        (vectors, matrices, positions), (rows, slots, n, chosen) = self.operands, box
        part = broadcast_box((rows, slots, None), vectors.shape)
        return [(vectors, part), (matrices, (chosen, None, n)), (positions, (rows, slots))]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        vectors, matrices, positions = operands
        if (span := box[-1]) is not None:
            positions = _located(positions, span, self.space[-1], wraps=False)[1]
        return self.result(self.op, [vectors, matrices, positions], box)

    def combine(self, earlier: Value, part: Value, axis: int, box: Box, read: Read) -> Value:
        positions, span = read(*self.reads(box)[2]), span_of(box, self.space, axis)
        inside = _located(positions, span, self.space[axis], wraps=False)[0]
        return where(build.unsqueeze(inside, 2), part, earlier)


class _Recurrence(Rule[ops.Recurrence]):
    def can_cut(self, axis: int) -> bool:
        return axis < 2

    def reads(self, box: Box) -> Reads:
        return [
            (x, broadcast_box((*box[:2], None, None, *[None] * (at == 4)), x.shape))  # the decay has a depth
            for at, x in enumerate(self.operands)
        ]


class _Sequential(Rule[ops.Sequential]):
    def can_cut(self, axis: int) -> bool:
        return axis == 0

    def reads(self, box: Box) -> Reads:
        return [(x, (box[0], *[None] * (x.rank - 1))) for x in self.operands]


class _Conv(Rule[ops.Conv]):
    """The inner axis is the input's channels."""

    def inner(self) -> Shape:
        return self.operands[1].shape[1:2]

    def can_cut(self, axis: int) -> bool:
        if axis == self.rank:
            return self.op.groups == 1
        if axis == 1:
            return self.op.groups == 1 or isinstance(self.space[-1], int)
        return axis == 0 or isinstance(self.operands[0].shape[axis], int)

    def step(self, axis: int) -> int:
        return hint(self.space[1]) // self.op.groups if axis == 1 and self.op.groups > 1 else 1

    def reads(self, box: Box) -> Reads:
        (x, weight), (outputs, inputs) = self.operands, (box[1], box[-1])
        part, channels = _with_halo(self.op.window, box[:-1], x.shape)[0], inputs
        if self.op.groups > 1 and outputs is not None:
            width, step = hint(weight.shape[1]), self.step(1)
            channels = range(outputs.start // step * width, outputs.stop // step * width)
        return [(x, with_axis(part, 1, channels)), (weight, (outputs, inputs, *whole(weight.shape[2:])))]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        window, groups = _with_halo(self.op.window, box[:-1], self.operands[0].shape)[1], self.op.groups
        if groups > 1 and (outputs := box[1]) is not None:
            groups = len(outputs) // self.step(1)
        return self.result(ops.Conv(window, groups), operands, box)


class _Attention(Rule[ops.Attention]):
    """Every query sees all its keys in one shard, so the softmax is never cut."""

    def can_cut(self, axis: int) -> bool:
        return axis != self.rank - 1 and (
            axis != self.rank - 3 or isinstance(self.operands[1].shape[axis], int)
        )

    def step(self, axis: int) -> int:
        heads, shared = (x.shape[axis] for x in self.operands[:2])
        is_grouped = axis == self.rank - 3 and shared != 1
        return heads // shared if is_grouped and isinstance(heads, int) and isinstance(shared, int) else 1

    def reads(self, box: Box) -> Reads:
        query, key, value, *others = self.operands
        keys = with_axis(box, self.rank - 2, None)
        if self.rank > 2 and (heads := box[-3]) is not None:
            step = self.step(self.rank - 3)
            shared = None if key.shape[-3] == 1 else range(heads.start // step, heads.stop // step)
            keys = with_axis(keys, self.rank - 3, shared)
        return [(query, box), (key, keys), (value, keys), *((x, broadcast_box(box, x.shape)) for x in others)]

    def make(self, box: Box, operands: Sequence[Value]) -> Value:
        first = corner_of(box)[-2]
        if not (self.op.causal and first):
            return self.result(self.op, operands, box)
        if self.op.shifted:
            return self.result(self.op, [*operands[:-1], operands[-1] + first], box)
        return self.result(replace(self.op, shifted=True), [*operands, fill(first, DType.INT32)], box)


class _Dequantize(Rule[ops.Dequantize]):
    def can_cut(self, axis: int) -> bool:
        return axis == 0

    def reads(self, box: Box) -> Reads:
        return [(x, box) for x in self.operands]


_RULES: dict[type[ops.Op], type[Rule[Any]]] = {
    ops.Fill: Rule,
    ops.Elementwise: Rule,
    ops.Cast: Rule,
    ops.Copy: Rule,
    ops.Iota: _Iota,
    ops.View: _View,
    ops.Pad: _Pad,
    ops.Concat: _Concat,
    ops.Gather: _Gather,
    ops.Scatter: _Scatter,
    ops.Scan: _Along,
    ops.Sort: _Along,
    ops.Reduce: _Reduce,
    ops.WindowReduce: _Pooling,
    ops.Matmul: _Matmul,
    ops.IndexedMatmul: _IndexedMatmul,
    ops.Recurrence: _Recurrence,
    **dict.fromkeys(ops.Sequential.__subclasses__(), _Sequential),
    ops.Conv: _Conv,
    ops.Attention: _Attention,
    ops.Dequantize: _Dequantize,
}


def rule_for(value: Value) -> Rule[ops.Op]:
    return _RULES[type(value.op)](value, value.op)


def _inside(span: range, start: Size, size: Size) -> range:
    """The positions, in a part that begins at `start`, which `span` of the whole covers."""
    assert isinstance(start, int) and isinstance(size, int)
    return overlap(range(span.start - start, span.stop - start), range(size))


def _known_positions(lookup: Value, size: Size) -> Array | None:
    """If they are constant, few, and all inside an axis of `size`."""
    if not (is_constant(lookup) and isinstance(size, int)):
        return None
    views = ancestors([lookup])
    if not all(is_static(x) and 0 < hint(x.numel) <= _MOST_KNOWN for x in views):
        return None
    positions = evaluate(lookup)
    return positions if 0 <= positions.min() <= positions.max() < size else None


def _located(lookup: Value, span: range, size: Size, wraps: bool) -> tuple[Value, Value]:
    """Whether each position lies in `span`, and where. One that is outside the whole axis stays a bad one."""
    position = lookup if lookup.dtype is DType.INT64 else lookup.to(DType.INT32)
    if wraps:
        position = where(position < 0, position + size, position)
    inside, valid = (position >= span.start) & (position < span.stop), (position >= 0) & (position < size)
    elsewhere = where(valid, fill(0, position.dtype), len(span))
    return inside, where(inside, position - span.start, elsewhere)


def _with_halo(window: ops.Window, box: Box, source: Shape) -> tuple[Box, ops.Window]:
    """What the windows in `box` read, and how they slide over just that. It has at least one element."""
    leading, padding = len(box) - len(window.size), list(window.padding)
    for at, span in enumerate(box[leading:]):
        if span is not None:
            size = hint(source[leading + at])
            first = span.start * window.stride[at] - padding[at]
            last = first + (len(span) - 1) * window.stride[at] + (window.size[at] - 1) * window.dilation[at]
            start, stop = (min(max(x, 0), size - 1) for x in (first, last))
            box, padding[at] = with_axis(box, leading + at, range(start, stop + 1)), start - first
    return box, replace(window, padding=tuple(padding))
