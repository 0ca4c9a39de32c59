"""The nodes of a graph from export or from Dynamo, before it is made functional."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.pytorch.compat.dispatcher import tree_leaves
from pumice.pytorch.compat.tensor_internals import version


def all_nodes(module: GraphModule) -> list[Node]:
    """With the bodies of higher-order operators: `autocast` and `no_grad` blocks, branches, loops."""
    return [node for part in _graph_modules(module) for node in part.graph.nodes]


def recompile(module: GraphModule, changed: Iterable[Node]) -> None:
    graphs = {node.graph for node in changed}
    for part in _graph_modules(module):
        if part.graph in graphs:
            part.recompile()


@contextmanager
def retargeted(module: GraphModule, targets: Mapping[Node, Any]) -> Iterator[None]:
    """Within the block, these nodes call other functions."""

    def assign(chosen: Mapping[Node, Any]) -> None:
        for node, target in chosen.items():
            node.op, node.target = "call_method" if isinstance(target, str) else "call_function", target
        recompile(module, chosen)

    originals = {node: node.target for node in targets}
    try:
        assign(targets)
        yield
    finally:
        assign(originals)


def _graph_modules(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def name_of(node: Node) -> str:
    """Of its function, method or operator."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def example_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def example_tensors(nodes: Iterable[Node]) -> list[Tensor]:
    return [x for x in tree_leaves(list(map(example_of, nodes))) if isinstance(x, Tensor)]


def may_have_been_written(example: Tensor) -> bool:
    """While tracing, through any view. Inference tensors do not count their writes."""
    return example.is_inference() or version(example) > 0


def is_same_view(example: Tensor, other: object) -> bool:
    """Whether both are the same elements of one memory. It adds no guard on a dynamic size."""

    def layout(x: Tensor) -> str:
        return str((x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()))

    if example is other:
        return True
    if not (isinstance(other, Tensor) and example.layout is other.layout is torch.strided):
        return False
    return example.untyped_storage() is other.untyped_storage() and layout(example) == layout(other)
