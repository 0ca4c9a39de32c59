"""The order of each value's axes in memory.

Convolutions want channels last, and products write rows. Everything else keeps the order of what it reads,
so a layout spreads through the graph without anything being transposed.
"""

from collections.abc import Mapping

from pumice.ir import Graph, Order, Shape, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.indexing import compose
from pumice.ir.symbolic import hint
from pumice.lowering.fusion import Group, is_free

Strides = tuple[float, ...]
"""For each axis, roughly how far apart in memory neighbours along it are; zero if they are the same."""


def choose_orders(
    graph: Graph, groups: Mapping[Value, Group], fixed: Mapping[Value, Order]
) -> dict[Value, Order]:
    """For a stored value, its layout; for an inlined one, the order in which it is cheapest to read."""
    wanted = _demands(graph, groups) | dict(fixed)
    owners = {member: group for group in groups.values() for member in (*group.core, *group.epilogue)}
    steps: dict[Value, Strides] = {}
    orders: dict[Value, Order] = {}
    for value in graph.values:
        group = owners.get(value)
        leaders = [x for x in value.operands if group is not None and group.core and owners.get(x) is group]
        steps[value] = _natural_steps(value, [*leaders, *value.operands], steps)
        orders[value] = _order_of(steps[value], value.shape)
        if value in groups or not value.operands:
            if value in wanted and not (group and group.core):
                orders[value] = wanted[value]
            steps[value] = _dense_steps(value.shape, orders[value])
    return orders


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def is_thin(conv: Value) -> bool:
    """Whether a convolution's groups are too small for tiles, as in a depthwise one."""
    assert isinstance(conv.op, ops.Conv)
    return conv.op.groups > 1 and hint(conv.shape[1]) // conv.op.groups < 8


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _demands(graph: Graph, groups: Mapping[Value, Group]) -> dict[Value, Order]:
    wanted = {output: row_major(output.rank) for output in graph.outputs}
    for value in graph.values:
        if (
            isinstance(value.op, ops.Matmul)
            and isinstance((b := value.operands[1]).op, ops.Constant)
            and b.rank == 2
        ):
            wanted[b] = (1, 0)  # contiguous columns, which a matrix-vector product needs
        if isinstance(value.op, ops.Conv):
            last = _channels_last(value.rank)
            for operand, order in zip(
                value.operands, (last, (*last[1:], 0) if is_thin(value) else last), strict=True
            ):
                while operand not in groups and isinstance(operand.op, ops.Cast) and is_free(operand):
                    operand = operand.operands[0]
                wanted[operand] = order
    # A copy keeps its source's layout, so that the two can share memory.
    return {
        x: order for x, order in wanted.items() if behind_views(x) is x and not isinstance(x.op, ops.Copy)
    }


def _natural_steps(value: Value, operands: list[Value], steps: Mapping[Value, Strides]) -> Strides:
    match value.op:
        case ops.Conv():
            return _dense_steps(value.shape, _channels_last(value.rank))
        case ops.Attention() if value.rank > 2:  # heads side by side, as the projection after it reads them
            *batch, heads, length, width = range(value.rank)
            return _dense_steps(value.shape, (*batch, length, heads, width))
        case ops.View(index):
            return _viewed_steps(value, index, steps[operands[0]])
        case ops.Elementwise() | ops.Cast() | ops.Copy():
            whole = [x for x in operands if x.shape == value.shape and _is_dense(steps[x], x.shape)]
            if whole:
                return steps[whole[0]]
        case ops.Pad() | ops.Concat() | ops.Reduce() | ops.WindowReduce() | ops.Scan() | ops.Scatter():
            return steps[value.operands[0]]
    return _dense_steps(value.shape, row_major(value.rank))


def _viewed_steps(view: Value, index: Shape, source: Strides) -> Strides:
    def distance(moved: int | None) -> float:
        at = tuple(int(axis == moved) for axis in range(view.rank))
        return sum(step * hint(position) for step, position in zip(source, compose(index, at), strict=True))

    origin = distance(None)
    return tuple(abs(distance(axis) - origin) for axis in range(view.rank))


def _is_dense(steps: Strides, shape: Shape) -> bool:
    return all(step or size == 1 for step, size in zip(steps, shape, strict=True))


def _dense_steps(shape: Shape, order: Order) -> Strides:
    steps, step = [0.0] * len(shape), 1.0
    for axis in reversed(order):
        steps[axis] = step
        step *= max(hint(shape[axis]), 1)
    return tuple(steps)


def _order_of(steps: Strides, shape: Shape) -> Order:
    """Axes along which nothing moves count as the slowest."""
    return tuple(
        sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, steps[axis] != 0, -steps[axis]))
    )
