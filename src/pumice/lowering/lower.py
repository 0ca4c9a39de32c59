"""Builds the compute graph."""

from collections.abc import Mapping
from dataclasses import replace

from pumice.ir import Graph, Order, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.symbolic import hint
from pumice.lowering.codegen import Codegen
from pumice.lowering.expand import expand
from pumice.lowering.fusion import Group, fuse
from pumice.lowering.layout import choose_orders
from pumice.lowering.staging import add_staging_to_tensor_node, add_tensor_to_staging_node, is_row_major
from pumice.lowering.strided_copy import row_major_strides, strided_copy
from pumice.runtime import ComputeGraph, GraphValue, NodeKind, PrepackNode, Role
from pumice.runtime.compute_graph import Progress
from pumice.vulkan import Device


def lower(graph: Graph, device: Device, progress: Progress = lambda *_: None) -> ComputeGraph:
    graph = expand(graph, device.capabilities)
    groups = fuse(graph)
    orders = choose_orders(graph, groups)
    compute, codegen = ComputeGraph(device), Codegen(device.capabilities, orders)

    stored: dict[Value, GraphValue] = {}
    for value in graph.values:
        if isinstance(value.op, ops.Constant):
            stored[value] = compute.add_value(value.type, Role.WEIGHT)
            compute.prepack_nodes.append(_prepack(compute, value, value.op.weight, stored[value], orders))
    arrivals = {given: _converted(given, graph, groups) for given in graph.inputs}
    tensors = {
        x: compute.add_value(x.type, Role.ACTIVATION) for x in dict.fromkeys([*arrivals.values(), *groups])
    }
    verbatim = [is_row_major(output, orders) for output in graph.outputs]
    for output, same_bytes in zip(graph.outputs, verbatim, strict=True):
        if same_bytes and behind_views(output) in tensors:
            tensors[behind_views(output)].indirect = True  # its kernel may then write the caller's memory

    for given, converted in arrivals.items():
        add_staging_to_tensor_node(compute, codegen, given, converted, tensors[converted], orders[converted])
        stored[converted] = tensors[converted]
    for done, (root, group) in enumerate(groups.items(), start=1):
        if root not in stored:
            node = codegen.node(group, stored, tensors[root], orders[root])
            if isinstance(root.op, ops.Copy):
                node = replace(
                    node, kind=NodeKind.COPY, verbatim=_same_layout(root, root.operands[0], orders)
                )
            compute.execute_nodes.append(node)
            stored[root] = tensors[root]
        progress("Generating kernels", done, len(groups))
    for output, same_bytes in zip(graph.outputs, verbatim, strict=True):
        add_tensor_to_staging_node(compute, codegen, output, stored[behind_views(output)], same_bytes)
    compute.prepare(progress)
    return compute


def _converted(given: Value, graph: Graph, groups: Mapping[Value, Group]) -> Value:
    """The first stored form of an input. Casts and padding that all its uses share are left to staging."""
    value, outputs = given, set(map(behind_views, graph.outputs))
    while (user := graph.only_user(value)) is not None and value not in outputs:
        fillers_are_inlined = all(isinstance(x.op, ops.Fill) and x not in groups for x in user.operands[1:])
        if not (isinstance(user.op, ops.Cast | ops.Pad) and fillers_are_inlined):
            break
        if user in groups:
            return user
        value = user
    return given


def _same_layout(a: Value, b: Value, orders: Mapping[Value, Order]) -> bool:
    return [axis for axis in orders[a] if a.shape[axis] != 1] == [
        axis for axis in orders[b] if b.shape[axis] != 1
    ]


def _prepack(
    graph: ComputeGraph, value: Value, weight: ops.Weight, target: GraphValue, orders: Mapping[Value, Order]
) -> PrepackNode:
    if is_row_major(value, orders):
        return PrepackNode(weight, target)
    shape = [hint(size) for size in value.shape]
    strides, order = row_major_strides(shape), orders[value]
    packed, steps = [shape[axis] for axis in order], [strides[axis] for axis in order]
    device = graph.device.capabilities
    return PrepackNode(
        weight, target, *strided_copy(device, value.dtype, hint(value.numel), steps, value.dtype, packed)
    )
