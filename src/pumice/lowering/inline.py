"""Makes loaders and storers out of the graph: reading a value that is not stored computes it on the spot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from pumice.ir import Index, Order, Scalar, Size, Value, ops
from pumice.ir.indexing import affine_strides, axes, broadcast_index, compose, flatten, is_unwieldy
from pumice.ir.symbolic import bounds, content
from pumice.ir.weight_formats import FORMATS
from pumice.kernels.math import scalar
from pumice.kernels.operands import Indexed, Loader, OperandSource, Quantized, Storer, Strided
from pumice.kernels.quant.decoding import decode
from pumice.kernels.scatter import look_up
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import (
    Vector,
    at_element,
    element,
    format_of,
    load_vector,
    splat,
    store_vector,
    vector_width,
)
from pumice.lowering.fusion import inverse_of
from pumice.spirv import I32, Buffer, composite
from pumice.spirv.formats import rounded

_CONTRACTIBLE = (Scalar.ADD, Scalar.SUB, Scalar.MUL)
"""Each is rounded by itself, as in PyTorch. Contracted to an FMA, `x * y - max(x * y)` would not reach 0."""


class Inliner:
    def __init__(
        self,
        k: TensorKernel,
        buffers: Mapping[Value, Buffer],
        orders: Mapping[Value, Order],
        in_registers: Collection[Value] = (),
        as_stored: Collection[Value] = (),
    ) -> None:
        """`buffers` holds the values that the kernel finds in memory.

        Those `in_registers` are its core and all that follows from that: they exist only as whole vectors.
        Those read `as_stored` are rounded to their type, as a trip through memory would do.
        """
        self._k, self._buffers, self._orders = k, buffers, orders
        self._in_registers, self._as_stored = in_registers, as_stored
        self._pinned: dict[Value, Vector] = {}

    def loader(self, value: Value) -> Loader:
        return Loader(
            value.type, self._orders[value], partial(self.read, value), partial(self._source, value)
        )

    def storer(self, head: Value, epilogue: Sequence[Value], target: Buffer, order: Order) -> Storer:
        """Takes vectors of `head`, carries them through `epilogue`, and stores its last value in `order`."""
        root = epilogue[-1] if epilogue else head
        inverses = {x: inverse_of(x) or () for x in epilogue if isinstance(x.op, ops.View)}

        def write(index: Index, vector: Vector) -> None:
            for inverse in inverses.values():
                index = compose(inverse, index)
            if epilogue:
                outer, self._pinned = self._pinned, self._pinned | {head: vector}
                vector = splat(self.read(root, index), len(vector))
                self._pinned = outer
            store_vector(self._k, target, flatten(index, root.shape, order), vector)

        def prefetch(index: Index) -> None:
            with self._k.loads_only():
                for value in epilogue:
                    if value in inverses:
                        index = compose(inverses[value], index)
                    for operand in value.operands:
                        if operand not in self._in_registers:
                            self.read(operand, broadcast_index(index, operand.shape))

        return Storer(head.type, self._orders[head] if epilogue else order, target, write, prefetch)

    def pin(self, value: Value, vector: Vector) -> None:
        """From now on `value` reads as `vector`. Fusion has seen to it that it is read at the right index."""
        self._pinned[value] = vector

    def read(self, value: Value, index: Index) -> Vector:
        vector = self._pinned.get(value) or self._k.remember(
            (value, index), partial(self._compute, value, index)
        )
        return [rounded(format_of(value.dtype), x) for x in vector] if value in self._as_stored else vector

    def _source(self, operand: Value) -> OperandSource | None:
        value, index = operand, axes(operand.shape)
        while isinstance(op := value.op, ops.View) and value not in self._buffers:
            value, index = value.operands[0], compose(op.index, index)
            if any(map(is_unwieldy, index)):
                return None
        if value in self._buffers:
            linear = affine_strides(flatten(index, value.shape, self._orders[value]), operand.shape)
            return linear and Strided(self._buffers[value], *linear, isinstance(value.op, ops.Constant))
        parts = tuple(map(self.loader, value.operands))
        if isinstance(value.op, ops.Dequantize):
            return Quantized(FORMATS[value.op.format], parts, index, value.op.unit)
        return Indexed(value.op, parts[0], parts[1:], index) if isinstance(value.op, ops.Gather) else None

    def _compute(self, value: Value, index: Index) -> Vector:
        k, operands = self._k, value.operands
        if value in self._buffers:
            return load_vector(k, self._buffers[value], flatten(index, value.shape, self._orders[value]))
        match value.op:
            case ops.Fill(number):
                return [scalar.literal(k, number, value.dtype)]
            case ops.Argument(first):
                words = [k.integer(ops.Argument.word(first + at)) for at in range(value.dtype.itemsize // 4)]
                return [composite(words).bitcast(format_of(value.dtype).type)]
            case ops.Iota(expression):
                (position,) = compose((expression,), index)
                numbers = [k.integer(at_element(position, at)) for at in range(vector_width([position]))]
                return [scalar.convert(number.bitcast(I32), value.dtype) for number in numbers]
            case ops.View(mapping):
                return self._view(value, compose(mapping, index), index)
            case ops.Copy():
                return self.read(operands[0], index)
            case ops.Cast():
                return [scalar.convert(x, value.dtype) for x in self.read(operands[0], index)]
            case ops.Elementwise(function):
                vectors = [self.read(x, broadcast_index(index, x.shape)) for x in operands]
                columns = zip(*(splat(vector, max(map(len, vectors))) for vector in vectors), strict=True)
                with k.exact(value.dtype.is_float and function in _CONTRACTIBLE):
                    return [scalar.apply(function, value.dtype, *column) for column in columns]
            case ops.Pad(before):
                return self._placed(value, index, [(operands[0], before)], self.read(operands[1], ()))
            case ops.Concat(axis):
                return self._placed(value, index, _parts(operands, axis), [scalar.literal(k, 0, value.dtype)])
            case ops.Dequantize():
                return decode(k, value.op, [self.loader(x) for x in operands], index)
            case ops.Gather():
                return self._gather(value, value.op, index)
        raise AssertionError(f"{value} cannot be inlined")

    def _view(self, view: Value, inner: Index, index: Index) -> Vector:
        """A position that has grown too long is computed here, and goes on as a plain variable."""
        k, (source,) = self._k, view.operands
        if view in self._in_registers:
            return self.read(source, inner)
        if vector_width(filter(is_unwieldy, inner)) > 1:
            return self._element_by_element(view, index)
        pairs = zip(inner, source.shape, strict=True)
        return self.read(
            source, tuple(k.bind(k.integer(x), size) if is_unwieldy(x) else x for x, size in pairs)
        )

    def _placed(
        self, value: Value, index: Index, parts: Sequence[tuple[Value, Index]], background: Vector
    ) -> Vector:
        """Read from whichever part covers `index`. Each comes with the position of its first element."""
        k, count = self._k, vector_width(index)
        located = [self._locate(value, part, index, corner) for part, corner in parts]
        vector = splat(background, count)
        for (part, _), place in zip(parts, located, strict=True):
            if place is None:
                return self._element_by_element(value, index)
            vector = k.choose(place[0], self._reader(part, place[1], count), vector)
        return vector

    def _reader(self, value: Value, index: Index, count: int) -> Callable[[], Vector]:
        return lambda: splat(self.read(value, index), count)

    def _locate(
        self, whole: Value, part: Value, index: Index, corner: Index
    ) -> tuple[Condition, Index] | None:
        """Whether the vector lies in `part`, and where; None if it might straddle an edge."""
        conditions, inner = [], []
        for position, start, size, extent in zip(index, corner, part.shape, whole.shape, strict=True):
            if start == 0 and size == extent:
                inner.append(position)
                continue
            position, step = position - start, vector_width([position])
            first = at_element(position, 0)
            if position != first + element(step) or content(first) % step or content(size) % step:
                return None
            inside, vector = self._k.guard(first // step, size // step)
            conditions.append(inside)
            inner.append(vector * step + element(step))
        return all_of(*conditions), tuple(inner)

    def _gather(self, value: Value, op: ops.Gather, index: Index) -> Vector:
        table, *lookups = value.operands
        if any(vector_width(broadcast_index(index, lookup.shape)) > 1 for lookup in lookups):
            return self._element_by_element(value, index)
        valid, place = look_up(self._k, op, [self.loader(x) for x in lookups], index, table.shape)
        if bounds(table.numel)[0] > 0:  # a bad position has been replaced by the first
            return self.read(table, place)
        count = vector_width(place)
        return self._k.choose(
            valid, self._reader(table, place, count), [scalar.literal(self._k, 0, table.dtype)] * count
        )

    def _element_by_element(self, value: Value, index: Index) -> Vector:
        singles = [tuple(at_element(position, at) for position in index) for at in range(vector_width(index))]
        return [self.read(value, single)[0] for single in singles]


def _parts(operands: Sequence[Value], axis: int) -> list[tuple[Value, Index]]:
    parts: list[tuple[Value, Index]] = []
    start: Size = 0
    for part in operands:
        parts.append((part, tuple(start if at == axis else 0 for at in range(part.rank))))
        start = start + part.shape[axis]
    return parts
