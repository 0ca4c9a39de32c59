"""How far a graph's kernels count. A tensor that is fused away may be larger than any in memory."""

from collections.abc import Iterator

from pumice.ir import Graph, Size, TensorType, Value, ops
from pumice.ir.symbolic import IndexVariable, Operation, bounds, leaves, product, terms


def large_counts(graph: Graph) -> list[tuple[Size, TensorType]]:
    """The loop and index ranges that may not fit in 31 bits, each with its tensor."""
    found = {
        count: value.type
        for value in graph.values
        if bounds(value.numel)[1] >= 2**31
        for count in _counts(value, graph)
        if bounds(count)[1] >= 2**31
    }
    return list(found.items())


def _counts(value: Value, graph: Graph) -> Iterator[Size]:
    yield from value.shape
    if isinstance(value.op, ops.Iota):
        yield _combinations(value.op.expression)
    if isinstance(value.op, ops.View):  # a reshape divides a position that runs over all the axes it merges
        yield from (_combinations(position) for position in value.op.index if _divides(position))
    for user in graph.users[value]:
        if isinstance(user.op, ops.Reduce):
            yield product(value.shape[axis] for axis in user.op.axes)
        elif isinstance(user.op, ops.Scatter):
            yield value.numel


def _combinations(position: Size) -> Size:
    return product(leaf.extent for leaf in leaves(position) if isinstance(leaf, IndexVariable))


def _divides(position: Size) -> bool:
    return any(isinstance(atom, Operation) for atoms in terms(position) for atom in atoms)
