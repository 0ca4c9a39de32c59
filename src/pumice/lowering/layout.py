"""The order of each value's axes in memory.

Each algorithm says which orders it wants. Everything else keeps the order of what it reads,
so a layout spreads through the graph without anything being transposed.
"""

from collections.abc import Collection, Mapping

from pumice.ir import Graph, Order, Shape, Value, ops
from pumice.ir.graph import behind_views, source_order
from pumice.ir.indexing import compose, row_major
from pumice.ir.symbolic import hint
from pumice.kernels.registry import Layouts, supporting
from pumice.lowering.fusion import Group, is_free
from pumice.spirv import Capabilities

Strides = tuple[float, ...]
"""For each axis, roughly how far apart in memory neighbours along it are; zero if they are the same."""


def choose_orders(
    graph: Graph, groups: Mapping[Value, Group], fixed: Mapping[Value, Order], device: Capabilities
) -> dict[Value, Order]:
    """For a stored value, its layout; for an inlined one, the order in which it is cheapest to read."""
    layouts = _layouts(graph, device)
    outputs = {
        source: order
        for x in graph.outputs
        if _has_own_order(source := behind_views(x))
        and (source is x or source in groups)
        and (order := source_order(x, row_major(x.rank)))
    }
    wanted = outputs | _demands(graph, groups, layouts) | dict(fixed)
    owners = {member: group for group in groups.values() for member in (*group.core, *group.epilogue)}
    strides: dict[Value, Strides] = {}
    orders: dict[Value, Order] = {}
    for value in graph.values:
        group = owners.get(value)
        leaders = [x for x in value.operands if group is not None and group.core and owners.get(x) is group]
        if value not in layouts:
            strides[value] = _natural_strides(value, [*leaders, *value.operands], strides)
        elif (order := layouts[value].result) is None:
            strides[value] = strides[value.operands[0]]
        elif layouts[value].writes_row_major and group and _only_leaves(graph, group):
            strides[value] = _dense_strides(value.shape, row_major(value.rank))
        else:
            strides[value] = _dense_strides(value.shape, order)
        orders[value] = _order_of(strides[value], value.shape)
        if value in groups or not value.operands:
            if value in wanted and not (group and group.core):
                orders[value] = wanted[value]
            if value in groups or not isinstance(value.op, ops.Iota):
                strides[value] = _dense_strides(value.shape, orders[value])
    return orders


def natural_orders(graph: Graph, device: Capabilities) -> dict[Value, Order]:
    """The orders that values would have if the caller could take any."""
    return choose_orders(graph, {}, {}, device) | _demands(graph, {}, _layouts(graph, device))


def _layouts(graph: Graph, device: Capabilities) -> dict[Value, Layouts]:
    return {x: able[0].layouts(x) for x in graph.values if (able := supporting(x, device))}


def transposed_operand(
    value: Value, stored: Collection[Value], orders: Mapping[Value, Order]
) -> Value | None:
    """What elementwise `value` reads whole from memory, but with another axis fastest than its own."""
    reached = [value]
    for x in reached:
        if x not in stored and isinstance(x.op, ops.Elementwise | ops.Cast | ops.Copy):
            reached += [y for y in x.operands if y.shape == value.shape and y not in reached]
            continue
        is_whole = (source := behind_views(x)) in stored and hint(source.numel) >= hint(x.numel)
        if is_whole and orders[x][-1:] != orders[value][-1:]:
            return x
    return None


def _only_leaves(graph: Graph, group: Group) -> bool:
    """Whether the group's result is an output, as its core gives it, and nothing else reads it."""
    is_viewed = any(isinstance(x.op, ops.View) for x in group.epilogue)
    return group.root in graph.outputs and not graph.users[group.root] and not is_viewed


def _demands(
    graph: Graph, groups: Mapping[Value, Group], layouts: Mapping[Value, Layouts]
) -> dict[Value, Order]:
    wanted = {}
    for value in graph.values:
        for position, order in layouts.get(value, Layouts()).operands.items():
            operand = value.operands[position]
            while operand not in groups and isinstance(operand.op, ops.Cast) and is_free(operand):
                operand = operand.operands[0]
            wanted[operand] = order
        for position, order in layouts.get(value, Layouts()).viewed.items():
            wanted[behind_views(value.operands[position])] = order
    return {x: order for x, order in wanted.items() if _has_own_order(x)}


def _has_own_order(value: Value) -> bool:
    """A copy keeps its source's, so that the two can share memory."""
    return behind_views(value) is value and not isinstance(value.op, ops.Copy)


def _natural_strides(value: Value, operands: list[Value], strides: Mapping[Value, Strides]) -> Strides:
    match value.op:
        case ops.View(index):
            return _viewed_strides(value, index, strides[operands[0]])
        case ops.Iota():  # it reads no memory, so neither it nor a mask made of it should decide a layout
            return (0.0,) * value.rank
        case ops.Elementwise() | ops.Cast() if not any(step for x in operands for step in strides[x]):
            return (0.0,) * value.rank
        case ops.Elementwise() | ops.Cast() | ops.Copy():
            whole = [x for x in operands if x.shape == value.shape and _is_dense(strides[x], x.shape)]
            if whole:
                return strides[whole[0]]
        case ops.Pad() | ops.Concat():
            return strides[value.operands[0]]
    return _dense_strides(value.shape, row_major(value.rank))


def _viewed_strides(view: Value, index: Shape, source: Strides) -> Strides:
    def distance(moved: int | None) -> float:
        at = tuple(int(axis == moved) for axis in range(view.rank))
        return sum(step * hint(position) for step, position in zip(source, compose(index, at), strict=True))

    origin = distance(None)
    return tuple(abs(distance(axis) - origin) for axis in range(view.rank))


def _is_dense(strides: Strides, shape: Shape) -> bool:
    return all(step or size == 1 for step, size in zip(strides, shape, strict=True))


def _dense_strides(shape: Shape, order: Order) -> Strides:
    strides, step = [0.0] * len(shape), 1.0
    for axis in reversed(order):
        strides[axis] = step
        step *= max(hint(shape[axis]), 1)
    return tuple(strides)


def _order_of(strides: Strides, shape: Shape) -> Order:
    """Axes along which nothing moves count as the slowest."""
    return tuple(
        sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, strides[axis] != 0, -strides[axis]))
    )
