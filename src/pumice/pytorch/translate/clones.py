"""Drops copies that nobody could tell from their source."""

import operator

import torch
from torch.fx import Graph, Node

from pumice.pytorch.translate.registry import aten

_READ_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)
_UNDECLARED_VIEWS = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
"""They share their argument's memory, though their schemas do not say so."""


def drop_clones(graph: Graph, keep_returned: bool = True) -> None:
    """On a functional graph, replace no-op copies by their source. Those that stay become `aten.clone`."""
    returned = {storage_of(node) for node in graph.output_node().all_input_nodes if keep_returned}
    strided = {storage_of(node.all_input_nodes[0]) for node in graph.nodes if node.target in _READ_STRIDES}
    for node in list(graph.nodes):
        source = _copied_by(node)
        if source is None:
            continue
        origin = storage_of(source)
        belongs_to_caller = origin.op in ("placeholder", "get_attr") or origin in returned
        if node in strided or (node in returned and belongs_to_caller):
            node.target, node.args = aten.clone.default, (source,)
            node.kwargs = {name: value for name, value in node.kwargs.items() if name == "memory_format"}
            continue
        if node in returned:
            returned.add(origin)
        node.replace_all_uses_with(source)
        graph.erase_node(node)


def storage_of(node: Node) -> Node:
    """The node that made the memory which `node` is a view of."""
    while True:
        viewer = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not (getattr(viewer.target, "is_view", False) or viewer.target in _UNDECLARED_VIEWS):
            return node
        node = viewer.all_input_nodes[0]


def _copied_by(node: Node) -> Node | None:
    if node.target in (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default):
        source = node.args[0]
    elif node.target is aten.copy.default:
        source = node.args[1]
    else:
        return None
    if not isinstance(source, Node):
        return None
    before, after = source.meta.get("val"), node.meta["val"]
    if not isinstance(before, torch.Tensor) or (before.dtype, before.layout) != (after.dtype, after.layout):
        return None
    return source if str(before.shape) == str(after.shape) else None  # comparing symbols would add guards
