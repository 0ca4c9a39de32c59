"""Gives tensors their eager strides again, where the tracing that makes a graph functional has others.

Strides decide whether `contiguous` and `reshape` copy, and so what a later write changes.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.pytorch.capture.layouts import VIEW_OR_COPY, has_gaps, storages
from pumice.pytorch.capture.view_writes import example_of, may_have_been_written, name_of
from pumice.pytorch.compat.dispatcher import tree_leaves, tree_map
from pumice.pytorch.translate.sizes import SYMBOLIC, hint_of

_FFTS = {f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")}
"""In PyTorch 2.11 their fake strides are wrong for row-major operands too."""
WRONG_FAKE_STRIDES = {
    *(*_FFTS, "stft"),
    *("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
    *("copysign", "div", "divide", "floor_divide", "floordiv", "xlogy", "special_xlog1py"),
    *("interpolate", "upsample_nearest", "upsample_nearest1d", "_upsample_nearest_exact1d"),
    *("pad", "channel_shuffle", "max_unpool2d", "binary_cross_entropy", "native_dropout_backward"),
}
"""Their fake kernels order a result's axes otherwise than their real ones, for some strided operands."""
_VIEW_OR_COPY_NAMES = {"to", *(operator.__name__ for operator in VIEW_OR_COPY)}


@contextmanager
def eager_strides(module: GraphModule) -> Iterator[None]:
    """Within the block, `module` has nodes that correct them. Without a write, none is needed."""
    graph, added = module.graph, list[Node]()
    examples = [x for node in graph.nodes for x in tree_leaves(example_of(node)) if isinstance(x, Tensor)]
    inputs = [x for x in map(example_of, graph.find_nodes(op="placeholder")) if isinstance(x, Tensor)]
    # Once it is written, functionalization takes such an input for a dense one.
    gapped = storages([x for x in inputs if may_have_been_written(x) and has_gaps(x)])

    def follow(node: Node, function: Callable[..., Any], *args: Any) -> None:
        users = list(node.users)
        with graph.inserting_after(node):
            added.append(graph.call_function(function, (node, *args)))
        added[-1].meta = node.meta
        for user in users:
            user.replace_input_with(node, added[-1])

    try:
        for node in list(graph.nodes) if any(map(may_have_been_written, examples)) else ():
            if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
                continue
            if name_of(node) in WRONG_FAKE_STRIDES:
                follow(node, _relayout_after(node), node.args, node.kwargs)
            elif name_of(node) in _VIEW_OR_COPY_NAMES and _copies_from(node, gapped):
                follow(node, torch.clone)
        if added:
            module.recompile()
        yield
    finally:
        for node in reversed(added):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        if added:
            module.recompile()


def _copies_from(node: Node, memory: set[Any]) -> bool:
    source = storages(example_of(node.all_input_nodes[0]))
    return bool(source & memory) and source != storages(example_of(node))


def _relayout_after(node: Node) -> Callable[..., Any]:
    """A function of the node's result and arguments. It asks the real kernel how to lay the result out."""
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target

    def relayout(result: Any, args: Any, kwargs: Any) -> Any:
        if not all(map(_has_example, tree_leaves((result, args, kwargs)))):
            return result
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name_of(node) not in _FFTS and all(map(_is_row_major, operands)):
            return result
        with ThreadPoolExecutor(1) as untraced:  # modes and dispatch keys belong to a thread
            real = untraced.submit(_on_ones, function, *tree_map(_described, (args, kwargs))).result()
        if isinstance(result, Tensor):
            return _laid_out_as(real, result)
        return tuple(map(_laid_out_as, real, result))

    return relayout


def _has_example(leaf: Any) -> bool:
    """A sparse tensor has no strides, and a size that depends on the data has no value yet."""
    if isinstance(leaf, Tensor):
        return leaf.layout is torch.strided and all(map(_has_example, (*leaf.shape, *leaf.stride())))
    return not (isinstance(leaf, SYMBOLIC) and hint_of(leaf) is None)


def _described(leaf: Any) -> Any:
    """A number without its symbol, or what makes a real tensor of ones like a traced one."""
    if isinstance(leaf, Tensor):
        shape, strides, dtype = _hints(leaf.shape), _hints(leaf.stride()), leaf.dtype
        return lambda: torch.empty_strided(shape, strides, dtype=dtype, device="cpu").fill_(1)
    return hint_of(leaf)


def _on_ones(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda x: x() if callable(x) else x, (args, kwargs))
    return function(*args, **kwargs)


def _laid_out_as(real: Tensor, result: Tensor) -> Tensor:
    if real.dim() != result.dim() or real.numel() == 0:
        return result
    order = sorted(range(real.dim()), key=real.stride, reverse=True)
    if _is_row_major(moved := result.permute(order)):
        return result
    return moved.contiguous().permute([order.index(axis) for axis in range(real.dim())])


def _is_row_major(x: Tensor) -> bool:
    """For the example's sizes, which adds no guard."""
    shape, strides = _hints(x.shape), _hints(x.stride())
    return all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


def _hints(sizes: Any) -> list[int]:
    return list(map(hint_of, sizes))
