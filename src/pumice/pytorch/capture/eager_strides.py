"""Gives tensors their eager strides again, where the tracing that makes a graph functional has others.

Strides decide whether `contiguous` and `reshape` copy, and so what a later write changes. They also decide
what `as_strided` reads.
"""

import operator
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.layouts import VIEW_OR_COPY, has_gaps, storages
from pumice.pytorch.capture.nodes import (
    all_nodes,
    example_of,
    example_tensors,
    may_have_been_written,
    name_of,
    recompile,
)
from pumice.pytorch.compat.dispatcher import tree_leaves
from pumice.pytorch.translate.real_strides import WRONG_FAKE_STRIDES, has_example, is_row_major, real_results
from pumice.pytorch.translate.sizes import hint_of

_VIEW_OR_COPY_NAMES = {"to", *(x.__name__ for x in VIEW_OR_COPY)}
_AS_STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")


@contextmanager
def eager_strides(module: GraphModule) -> Iterator[None]:
    """Within the block, `module` has nodes that correct them. Only writes and `as_strided` need any."""
    nodes, added, corrected = all_nodes(module), list[Node](), set[Node]()
    examples = example_tensors(nodes)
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

    addressed = {x.all_input_nodes[0] for x in nodes if x.op != "placeholder" and name_of(x) in _AS_STRIDED}
    try:
        for node in addressed:  # first, so that it comes after the node's correction
            follow(node, _held_to_strides(example_of(node), corrected))
        for node in nodes if addressed or any(map(may_have_been_written, examples)) else ():
            if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
                continue
            if _may_have_wrong_strides(node):
                follow(node, _relayout_after(node, corrected), node.args, node.kwargs)
            elif name_of(node) in _VIEW_OR_COPY_NAMES and _copies_from(node, gapped):
                follow(node, torch.clone)
        recompile(module, added)
        yield
    finally:
        for node in reversed(added):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
        recompile(module, added)


def _held_to_strides(example: Tensor, corrected: Set[Node]) -> Callable[[Tensor], Tensor]:
    """No graph shows whether the model wrote its strides for eager's layout, or read the traced ones."""

    def check(x: Tensor) -> Tensor:
        if corrected and has_example(x) and has_example(example) and _axis_order(x) != _axis_order(example):
            raise UnsupportedError(
                "as_strided reads a tensor that PyTorch's tracing lays out otherwise than eager PyTorch "
                "does. Call contiguous() on it first"
            )
        return x

    return check


def _axis_order(x: Tensor) -> list[int]:
    strides = {axis: hint_of(x.stride(axis)) or 0 for axis, size in enumerate(x.shape) if hint_of(size) != 1}
    return sorted(strides, key=strides.__getitem__)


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


def _relayout_after(node: Node, corrected: set[Node]) -> Callable[..., Any]:
    """A function of the node's result and arguments. It asks the real kernel how to lay the result out.

    The node joins `corrected` if that changes anything.
    """
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target

    def relayout(result: Any, args: Any, kwargs: Any) -> Any:
        if not all(map(has_example, tree_leaves(result))):
            return result
        real = real_results(name_of(node), lambda given: function(*given[0], **given[1]), (args, kwargs))
        if real is None:
            return result
        laid_out = tuple(map(_laid_out_as, tree_leaves(real), tree_leaves(result)))
        if any(map(operator.is_not, laid_out, tree_leaves(result))):
            corrected.add(node)
        return laid_out[0] if isinstance(result, Tensor) else laid_out

    return relayout


def _laid_out_as(real: Tensor, result: Tensor) -> Tensor:
    if real.dim() != result.dim() or real.numel() == 0:
        return result
    order = sorted(range(real.dim()), key=real.stride, reverse=True)
    if is_row_major(moved := result.permute(order)):
        return result
    return moved.contiguous().permute([order.index(axis) for axis in range(real.dim())])
