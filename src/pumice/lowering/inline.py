"""Makes loaders and storers out of the graph: reading a value that is not stored computes it on the spot."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pumice.ir import Index, Order, Scalar, Size, Value, ops
from pumice.ir.indexing import broadcast_index, compose, flatten, is_unwieldy
from pumice.ir.symbolic import bounds, content
from pumice.kernels.access import Loader, Run, Storer, at_lane, lane, lanes_in, load_run, spread, store_run
from pumice.kernels.math import scalar
from pumice.kernels.quant.dequantize import dequantize
from pumice.kernels.scatter import look_up
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.lowering.fusion import inverse_of
from pumice.spirv import I32, Buffer

_CONTRACTIBLE = (Scalar.ADD, Scalar.SUB, Scalar.MUL)
"""Each is rounded by itself, as in PyTorch. Contracted to an FMA, `x * y - max(x * y)` would not reach 0."""


class Inliner:
    def __init__(
        self, k: TensorKernel, buffers: Mapping[Value, Buffer], orders: Mapping[Value, Order]
    ) -> None:
        """`buffers` holds the values that the kernel finds in memory."""
        self._k, self._buffers, self._orders = k, buffers, orders
        self._pinned: dict[Value, Run] = {}
        self._in_registers: set[Value] = set()
        """The core and the epilogue. They exist as whole runs, so they cannot be read lane by lane."""

    def loader(self, value: Value) -> Loader:
        return Loader(value.type, self._orders[value], partial(self.read, value))

    def storer(
        self, head: Value, epilogue: Sequence[Value], target: Buffer, order: Order, core: Sequence[Value] = ()
    ) -> Storer:
        """Takes runs of `head`, carries them through `epilogue`, and stores its last value in `order`.

        The `core` is what the kernel computes itself.
        """
        root = epilogue[-1] if epilogue else head
        self._in_registers.update([*core, *epilogue])
        inverses = {x: inverse_of(x) or () for x in epilogue if isinstance(x.op, ops.View)}

        def write(index: Index, run: Run) -> None:
            for inverse in inverses.values():
                index = compose(inverse, index)
            if epilogue:
                outer, self._pinned = self._pinned, self._pinned | {head: run}
                run = spread(self.read(root, index), len(run))
                self._pinned = outer
            store_run(self._k, target, flatten(index, root.shape, order), run)

        def prefetch(index: Index) -> None:
            with self._k.loads_only():
                for value in epilogue:
                    if value in inverses:
                        index = compose(inverses[value], index)
                    for operand in value.operands:
                        if operand not in core and operand not in epilogue:
                            self.read(operand, broadcast_index(index, operand.shape))

        return Storer(
            head.type, self._orders[head] if epilogue else order, root.dtype.itemsize, write, prefetch
        )

    def pin(self, value: Value, run: Run) -> None:
        """From now on `value` reads as `run`. Fusion has seen to it that it is read at the right index."""
        self._pinned[value] = run

    def read(self, value: Value, index: Index) -> Run:
        if value in self._pinned:
            return self._pinned[value]
        return self._k.remember((value, index), lambda: self._compute(value, index))

    def _compute(self, value: Value, index: Index) -> Run:
        k, operands = self._k, value.operands
        if value in self._buffers:
            return load_run(k, self._buffers[value], flatten(index, value.shape, self._orders[value]))
        match value.op:
            case ops.Fill(number):
                return [scalar.literal(k, number, value.dtype)]
            case ops.Iota(expression):
                (position,) = compose((expression,), index)
                numbers = [k.integer(at_lane(position, at)) for at in range(lanes_in([position]))]
                return [scalar.convert(number.bitcast(I32), value.dtype) for number in numbers]
            case ops.View(mapping):
                return self._view(value, compose(mapping, index), index)
            case ops.Copy():
                return self.read(operands[0], index)
            case ops.Cast():
                return [scalar.convert(x, value.dtype) for x in self.read(operands[0], index)]
            case ops.Elementwise(function):
                runs = [self.read(x, broadcast_index(index, x.shape)) for x in operands]
                columns = zip(*(spread(run, max(map(len, runs))) for run in runs), strict=True)
                with k.exact(value.dtype.is_float and function in _CONTRACTIBLE):
                    return [scalar.apply(function, value.dtype, *column) for column in columns]
            case ops.Pad(before):
                return self._placed(value, index, [(operands[0], before)], self.read(operands[1], ()))
            case ops.Concat(axis):
                return self._placed(value, index, _parts(operands, axis), [scalar.literal(k, 0, value.dtype)])
            case ops.Dequantize():
                return dequantize(k, value.op, self.loader(operands[0]), self.loader(operands[1]), index)
            case ops.Gather():
                return self._gather(value, value.op, index)
        raise AssertionError(f"{value} cannot be inlined")

    def _view(self, view: Value, inner: Index, index: Index) -> Run:
        """A position that has grown too long is computed here, and goes on as a plain variable."""
        k, (source,) = self._k, view.operands
        if view in self._in_registers:
            return self.read(source, inner)
        if lanes_in(filter(is_unwieldy, inner)) > 1:
            return self._lane_by_lane(view, index)
        pairs = zip(inner, source.shape, strict=True)
        return self.read(
            source, tuple(k.bind(k.integer(x), size) if is_unwieldy(x) else x for x, size in pairs)
        )

    def _placed(
        self, value: Value, index: Index, parts: Sequence[tuple[Value, Index]], background: Run
    ) -> Run:
        """Read from whichever part covers `index`. Each comes with the position of its first element."""
        k, count = self._k, lanes_in(index)
        located = [self._locate(value, part, index, corner) for part, corner in parts]
        run = spread(background, count)
        for (part, _), place in zip(parts, located, strict=True):
            if place is None:
                return self._lane_by_lane(value, index)
            run = k.choose(place[0], self._reader(part, place[1], count), run)
        return run

    def _reader(self, value: Value, index: Index, count: int) -> Callable[[], Run]:
        return lambda: spread(self.read(value, index), count)

    def _locate(
        self, whole: Value, part: Value, index: Index, corner: Index
    ) -> tuple[Condition, Index] | None:
        """Whether the run lies in `part`, and where; None if it might straddle an edge."""
        conditions, inner = [], []
        for position, start, size, extent in zip(index, corner, part.shape, whole.shape, strict=True):
            if start == 0 and size == extent:
                inner.append(position)
                continue
            position, step = position - start, lanes_in([position])
            first = at_lane(position, 0)
            if position != first + lane(step) or content(first) % step or content(size) % step:
                return None
            inside, run = self._k.guard(first // step, size // step)
            conditions.append(inside)
            inner.append(run * step + lane(step))
        return all_of(*conditions), tuple(inner)

    def _gather(self, value: Value, op: ops.Gather, index: Index) -> Run:
        table, *lookups = value.operands
        if any(lanes_in(broadcast_index(index, lookup.shape)) > 1 for lookup in lookups):
            return self._lane_by_lane(value, index)
        valid, place = look_up(self._k, op, [self.loader(x) for x in lookups], index, table.shape)
        if bounds(table.numel)[0] > 0:  # a bad position has been replaced by the first
            return self.read(table, place)
        count = lanes_in(place)
        return self._k.choose(
            valid, self._reader(table, place, count), [scalar.literal(self._k, 0, table.dtype)] * count
        )

    def _lane_by_lane(self, value: Value, index: Index) -> Run:
        singles = [tuple(at_lane(position, at) for position in index) for at in range(lanes_in(index))]
        return [self.read(value, single)[0] for single in singles]


def _parts(operands: Sequence[Value], axis: int) -> list[tuple[Value, Index]]:
    parts: list[tuple[Value, Index]] = []
    start: Size = 0
    for part in operands:
        parts.append((part, tuple(start if at == axis else 0 for at in range(part.rank))))
        start = start + part.shape[axis]
    return parts
