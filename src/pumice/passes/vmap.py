"""A graph applied to a batch of inputs, each by itself, as `jax.vmap` does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pumice.errors import UnsupportedError
from pumice.ir import Graph, Origin, Size, Value, build, ops
from pumice.ir.graph import attribute
from pumice.ir.indexing import axes, compose


def vmap(graph: Graph, inputs: Sequence[Value], size: Size) -> list[Value]:
    """The outputs, each with a new first axis of `size`. An input has that axis too, or else is shared."""
    made = dict(zip(graph.inputs, inputs, strict=True))
    batching = _Batching(made, size)
    for value in graph.values:
        if value not in made:
            made[value] = batching.remade(value)
            attribute(made[value], value.origin or Origin("unknown"))
    return [batching.whole(x) for x in graph.outputs]


class _Batching:
    """Its methods take the original values, and give what stands for them in the batch."""

    def __init__(self, made: Mapping[Value, Value], size: Size) -> None:
        self._made, self._size = made, size

    def remade(self, value: Value) -> Value:
        if not any(map(self._is_batched, value.operands)):
            return Value(value.op, [self._made[x] for x in value.operands], value.dtype, value.shape)
        if isinstance(value.op, ops.Conv | ops.IndexedMatmul | ops.Recurrence):
            return self._with_own_batch(value)
        op, operands = self._primitive(value)
        return Value(op, operands, value.dtype, (self._size, *value.shape))

    def whole(self, x: Value) -> Value:
        return build.broadcast(self._made[x], (self._size, *x.shape))

    def _primitive(self, value: Value) -> tuple[ops.Op, Sequence[Value]]:
        op, (first, *others), rank = value.op, value.operands, value.rank
        match op:
            case ops.Elementwise() | ops.Cast() | ops.Copy() | ops.WindowReduce():
                return op, self._aligned(value.operands, rank)
            case ops.View(index):
                own = axes((self._size, *value.shape))
                return ops.View((own[0], *compose(index, own[1:]))), [self.whole(first)]
            case ops.Pad(before):
                return ops.Pad((0, *before)), [self.whole(first), self._shared(others[0], value)]
            case ops.Concat() | ops.Scan() | ops.Sort():
                return replace(op, axis=op.axis + 1), list(map(self.whole, value.operands))
            case ops.Reduce():
                return replace(op, axes=tuple(axis + 1 for axis in op.axes)), [self.whole(first)]
            case ops.Gather(sources):
                sources = (*[0] * self._is_batched(first), *_shifted(sources))
                return replace(op, sources=sources), [self._made[first], *self._aligned(others, rank)]
            case ops.Scatter(sources):
                updates, *rest = others
                operands = [self.whole(first), self.whole(updates), *self._aligned(rest, updates.rank)]
                return replace(op, sources=(0, *_shifted(sources))), operands
            case ops.Matmul():
                product = build.matmul(self.whole(first), *self._aligned(others, rank))
                return op, product.operands
            case ops.Attention():
                if (sinks := op.sinks(value.operands)) is not None:
                    self._shared(sinks, value)
                return op, [*map(self.whole, value.operands[:3]), *self._aligned(others[2:], rank)]
        raise _refusal(value)

    def _with_own_batch(self, value: Value) -> Value:
        """The new axis is merged into the primitive's first."""
        is_recurrence, rows = isinstance(value.op, ops.Recurrence), value.shape[0]
        operands = []
        for position, x in enumerate(value.operands):
            if position == 1 and not is_recurrence:  # the weights
                operands.append(self._shared(x, value))
                continue
            # A recurrence's decay and rate broadcast, to five axes and to four.
            rank = (5 if position == 4 else 4) if is_recurrence else x.rank
            _, *rest = shape = (*[1] * (rank - x.rank), *x.shape)
            each = build.reshape(self.whole(x), (self._size, *shape))
            each = build.broadcast(each, (self._size, rows, *rest))
            operands.append(build.reshape(each, (self._size * rows, *rest)))
        merged = Value(value.op, operands, value.dtype, (self._size * rows, *value.shape[1:]))
        return build.reshape(merged, (self._size, *value.shape))

    def _is_batched(self, x: Value) -> bool:
        return self._made[x].rank > x.rank

    def _aligned(self, operands: Sequence[Value], rank: int) -> list[Value]:
        """For operands that broadcast to `rank` axes."""
        return [
            build.reshape(self._made[x], (self._size, *[1] * (rank - x.rank), *x.shape))
            if self._is_batched(x)
            else self._made[x]
            for x in operands
        ]

    def _shared(self, x: Value, reader: Value) -> Value:
        if self._is_batched(x):
            raise _refusal(reader)
        return self._made[x]


def _shifted(sources: Sequence[int | None]) -> list[int | None]:
    return [None if axis is None else axis + 1 for axis in sources]


def _refusal(value: Value) -> UnsupportedError:
    name = value.origin.operator if value.origin else type(value.op).__name__
    return UnsupportedError(f"{name} cannot be applied to several inputs at once")
