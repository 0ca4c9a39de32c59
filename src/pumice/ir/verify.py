"""Checks that every value's type agrees with its primitive and operands."""

from collections.abc import Iterable, Iterator

from pumice.ir import ops
from pumice.ir.graph import Graph
from pumice.ir.indexing import Shape
from pumice.ir.scalar import COMPARISONS, Scalar
from pumice.ir.symbolic import Size, Symbol, bounds, hint, leaves
from pumice.ir.types import OPAQUE, DType
from pumice.ir.value import Value, broadcast_shapes


class InvalidGraphError(Exception):
    """A translation or a pass made a graph that has no meaning."""


def verify(graph: Graph) -> None:
    for value in graph.values:
        if isinstance(value.op, ops.Input) and value not in graph.inputs:
            raise InvalidGraphError(f"{value.op} is not among the graph's inputs")
    verify_values(graph.values)


def verify_values(values: Iterable[Value]) -> None:
    for value in values:
        for holds, rule in _rules(value):
            if not holds:
                operands = ", ".join(str(x.type) for x in value.operands)
                raise InvalidGraphError(f"{rule}: {value.type} = {value.op} of ({operands}), {value.origin}")


def _rules(value: Value) -> Iterator[tuple[bool, str]]:
    operands, shape = value.operands, value.shape
    if not isinstance(value.op, ops.HostCall):
        yield all(x.type != OPAQUE for x in operands), "an operand exists only on the host"
    match value.op:
        case ops.Elementwise(function):
            data = operands[1:] if function is Scalar.WHERE else operands
            result = DType.BOOL if function in COMPARISONS else data[0].dtype.arithmetic
            yield len({x.dtype.arithmetic for x in data}) == 1, "operands differ in type"
            yield value.dtype.arithmetic == result, "the result has the wrong type"
            yield function is not Scalar.WHERE or operands[0].dtype is DType.BOOL, "the condition is no bool"
            yield all(_broadcasts(x.shape, shape) for x in operands), "operands do not broadcast"
            yield _same(broadcast_shapes(*(x.shape for x in operands)), shape), "the shape is wrong"
        case ops.Cast() | ops.Copy() | ops.Assign() | ops.Scan() | ops.Sort():
            yield _same(operands[0].shape, shape), "the shape changes"
        case ops.View(index):
            yield operands[0].dtype == value.dtype, "the type changes"
            yield len(index) == operands[0].rank, "the index has the wrong rank"
            yield all(map(_may_fit, index, operands[0].shape)), "the index leaves the operand"
        case ops.Pad(before):
            yield len(before) == operands[0].rank == value.rank, "ranks differ"
            yield operands[1].rank == 0, "the filler is no scalar"
        case ops.Concat(axis):
            others = [(*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]) for x in operands]
            yield all(_same(other, shape) for other in others), "parts differ in shape"
            yield _same((sum(x.shape[axis] for x in operands),), (shape[axis],)), "the length is wrong"
            yield all(x.dtype.arithmetic == value.dtype.arithmetic for x in operands), "parts differ in type"
        case ops.Gather(sources):
            yield len(sources) == operands[0].rank, "not one source for each axis"
            yield sources.count(None) == len(operands) - 1, "not one operand for each lookup"
            yield all(x.dtype.is_integer for x in operands[1:]), "positions are not integers"
            yield all(_broadcasts(x.shape, shape) for x in operands[1:]), "positions do not broadcast"
        case ops.Scatter(sources):
            target, updates, *rest = operands
            yield len(sources) == target.rank, "not one source for each axis"
            yield sources.count(None) == len(rest) - 1, "not one operand for each lookup"
            yield all(x.dtype.is_integer for x in rest[1:]), "positions are not integers"
            yield all(_broadcasts(x.shape, updates.shape) for x in rest), "positions do not broadcast"
            spans = [
                (updates.shape[axis], size)
                for axis, size in zip(sources, shape, strict=True)
                if axis is not None
            ]
            yield all(hint(span) <= hint(size) for span, size in spans), "the updates do not fit"
        case ops.Reduce(_, axes):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(operands[0].shape))
            yield _same(kept, shape), "the shape is wrong"
        case ops.WindowReduce(_, window):
            leading = value.rank - len(window.size)
            yield _same(operands[0].shape[:leading], shape[:leading]), "the leading axes change"
        case ops.Matmul():
            a, b = operands
            yield a.dtype == b.dtype, "operands differ in type"
            yield _same(a.shape[-1:], b.shape[-2:-1]), "inner sizes differ"
            yield b.rank == 2 or _same(a.shape[:-2], b.shape[:-2]), "batches differ"
            yield _same((*a.shape[:-1], b.shape[-1]), shape), "the shape is wrong"
        case ops.Conv(window, groups):
            x, weight = operands
            yield x.dtype == weight.dtype, "operands differ in type"
            yield _same(x.shape[1:2], (weight.shape[1] * groups,)), "channels differ"
            yield weight.shape[2:] == window.size, "the window is not the weight's"
        case ops.Attention():
            query, key, values = operands[:3]
            yield query.dtype == key.dtype == values.dtype, "operands differ in type"
            yield _same(query.shape[-1:], key.shape[-1:]), "query and key differ in width"
            yield _same(key.shape[:-1], values.shape[:-1]), "key and value differ in length"


def _same(left: Shape, right: Shape) -> bool:
    # PyTorch proves some sizes equal by guards that the expressions do not show.
    return list(map(hint, left)) == list(map(hint, right))


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == 1 or hint(size) == hint(whole) for size, whole in pairs)


def _may_fit(position: Size, size: Size) -> bool:
    """Interval bounds are exact for static maps without divisions; others pass unless wholly outside."""
    low, high = bounds(position)
    static = isinstance(size, int) and not any(isinstance(leaf, Symbol) for leaf in leaves(position))
    if static and not any(mark in str(position) for mark in ("//", "%")):
        return low >= 0 and high < bounds(size)[1]
    return high >= 0 and low < bounds(size)[1]
