"""Gives tensors their eager strides again, where the tracing that makes a graph functional has others.

Strides decide whether `contiguous` and `reshape` copy, and so what a later write changes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.pytorch.capture.layouts import VIEW_OR_COPY, has_gaps, storages
from pumice.pytorch.capture.nodes import all_nodes, example_of, may_have_been_written, name_of, recompile
from pumice.pytorch.compat.dispatcher import tree_leaves
from pumice.pytorch.translate.real_strides import WRONG_FAKE_STRIDES, has_example, is_row_major, real_results

_VIEW_OR_COPY_NAMES = {"to", *(operator.__name__ for operator in VIEW_OR_COPY)}


@contextmanager
def eager_strides(module: GraphModule) -> Iterator[None]:
    """Within the block, `module` has nodes that correct them. Without a write, none is needed."""
    nodes, added = all_nodes(module), list[Node]()
    examples = [x for node in nodes for x in tree_leaves(example_of(node)) if isinstance(x, Tensor)]
    inputs = [x for node in nodes if node.op == "placeholder" and isinstance(x := example_of(node), Tensor)]
    # Once it is written, functionalization takes such an input for a dense one.
    gapped = storages([x for x in inputs if may_have_been_written(x) and has_gaps(x)])

    def follow(node: Node, function: Callable[..., Any], *args: Any) -> None:
        users = list(node.users)
        with node.graph.inserting_after(node):
            added.append(node.graph.call_function(function, (node, *args)))
        added[-1].meta = node.meta
        for user in users:
            user.replace_input_with(node, added[-1])

    try:
        for node in nodes if any(map(may_have_been_written, examples)) else ():
            if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
                continue
            if _may_have_wrong_strides(node):
                follow(node, _relayout_after(node), node.args, node.kwargs)
            elif name_of(node) in _VIEW_OR_COPY_NAMES and _copies_from(node, gapped):
                follow(node, torch.clone)
        recompile(module, added)
        yield
    finally:
        for node in reversed(added):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
        recompile(module, added)


def _may_have_wrong_strides(node: Node) -> bool:
    name, result = name_of(node), example_of(node)
    if name not in WRONG_FAKE_STRIDES or not all(map(has_example, tree_leaves(result))):
        return False
    if name != "getitem":
        return True
    source = example_of(node.all_input_nodes[0])  # a view, or a part of a tuple, is left alone
    return isinstance(source, Tensor) and isinstance(result, Tensor) and storages(source) != storages(result)


def _copies_from(node: Node, memory: set[Any]) -> bool:
    source = storages(example_of(node.all_input_nodes[0]))
    return bool(source & memory) and source != storages(example_of(node))


def _relayout_after(node: Node) -> Callable[..., Any]:
    """A function of the node's result and arguments. It asks the real kernel how to lay the result out."""
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target

    def relayout(result: Any, args: Any, kwargs: Any) -> Any:
        if not all(map(has_example, tree_leaves(result))):
            return result
        real = real_results(name_of(node), lambda given: function(*given[0], **given[1]), (args, kwargs))
        if real is None:
            return result
        if isinstance(result, Tensor):
            return _laid_out_as(real, result)
        return tuple(map(_laid_out_as, real, result))

    return relayout


def _laid_out_as(real: Tensor, result: Tensor) -> Tensor:
    if real.dim() != result.dim() or real.numel() == 0:
        return result
    order = sorted(range(real.dim()), key=real.stride, reverse=True)
    if is_row_major(moved := result.permute(order)):
        return result
    return moved.contiguous().permute([order.index(axis) for axis in range(real.dim())])
