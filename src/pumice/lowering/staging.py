"""How inputs enter a compute graph and outputs leave it: ordinary nodes, which convert layout and type."""

from collections.abc import Mapping
from dataclasses import replace

from pumice.ir import Order, Value
from pumice.ir.graph import behind_views
from pumice.ir.indexing import axes, compose, flatten, is_unwieldy, row_major
from pumice.ir.ops import View
from pumice.lowering.codegen import Codegen
from pumice.lowering.fusion import Group
from pumice.runtime import ComputeGraph, GraphValue, NodeKind, Role


def add_staging_to_tensor_node(
    graph: ComputeGraph, codegen: Codegen, given: Value, converted: Value, tensor: GraphValue, order: Order
) -> None:
    """Take the input `given` from the caller, and leave its form `converted` in `tensor`, in `order`."""
    staging = graph.add_value(given.type, Role.STAGING)
    graph.inputs.append(staging)
    verbatim = converted is given and lies_densely(given, {given: order})
    tensor.indirect |= verbatim
    reader = codegen.with_order(given, row_major(given.rank))
    node = reader.node(Group((), (converted,)), {given: staging}, tensor, order)
    graph.execute_nodes.append(
        replace(node, kind=NodeKind.STAGING, verbatim=verbatim, label="staging to tensor", module="")
    )


def add_tensor_to_staging_node(
    graph: ComputeGraph, codegen: Codegen, output: Value, tensor: GraphValue, verbatim: bool
) -> None:
    """Hand the caller `output`, which is `tensor` or a view of it."""
    staging = graph.add_value(output.type, Role.STAGING)
    graph.outputs.append(staging)
    node = codegen.node(Group((), (output,)), {behind_views(output): tensor}, staging, row_major(output.rank))
    graph.execute_nodes.append(
        replace(node, kind=NodeKind.STAGING, verbatim=verbatim, label="tensor to staging", module="")
    )


def lies_densely(value: Value, orders: Mapping[Value, Order], order: Order | None = None) -> bool:
    """Whether the memory behind `value` holds just its elements, in `order` or else row-major."""
    if value.numel == 0:
        return False
    source, index = value, axes(value.shape)
    while isinstance(op := source.op, View):
        source, index = source.operands[0], compose(op.index, index)
        if any(map(is_unwieldy, index)):
            return False
    address = flatten(index, source.shape, orders[source])
    return source.numel == value.numel and address == flatten(axes(value.shape), value.shape, order)
