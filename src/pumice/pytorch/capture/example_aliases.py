"""An archive keeps each node's shape and strides, but not which nodes share memory or have been written.

The handling of writes in place reads both from the examples, so the graph is run again on fake tensors.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.layouts import INLINE_REGIONS, storages
from pumice.pytorch.capture.nodes import all_nodes, example_of, example_tensors, name_of
from pumice.pytorch.compat.dispatcher import OpOverload, is_mutating, pytree, tree_leaves, tree_map
from pumice.pytorch.compat.fake_tracing import detect_fake_mode, enable_python_dispatcher
from pumice.pytorch.fallback.host_calls import attribute_of


@contextmanager
def aliased_examples(module: GraphModule) -> Iterator[None]:
    """Within the block, the examples are as export left them. Without a write, nothing asks."""
    nodes, found = all_nodes(module), dict[Node, Any]()
    if any(is_mutating(x.target) for x in nodes):
        tensors = example_tensors(nodes)
        mode: Any = detect_fake_mode(tensors)
        try:
            with (
                torch.inference_mode(any(x.is_inference() for x in tensors)),
                torch.no_grad(),
                enable_python_dispatcher(),
                mode,
                mode.shape_env.ignore_fresh_unbacked_symbols(),
            ):
                _run(module, found)
        except Exception as error:
            raise UnsupportedError(f"the exported program's writes could not be followed: {error}") from error
    stored = {x: example_of(x) for x in found if "val" in x.meta}
    try:
        for node in stored:
            node.meta["val"] = found[node]
        yield
    finally:
        for node, example in stored.items():
            node.meta["val"] = example


def _run(module: GraphModule, found: dict[Node, Any], *given: Any) -> Any:
    """Puts each node's example into `found`. A branch or a loop's body is `given` nothing, and runs alone."""
    arguments, values = iter(given), dict[Node, Any]()
    for node in module.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        target: Any = node.target
        value = _detached(example_of(node))
        if node.op == "placeholder":
            value = next(arguments, value)
        elif node.op == "get_attr":
            value = attribute_of(module, node)
        elif node.op == "output":
            value = args[0]
        elif target is operator.getitem:
            value = target(*args)
        elif name_of(node) in INLINE_REGIONS:
            value = target(*(partial(_run, x, found) if isinstance(x, GraphModule) else x for x in args))
        elif isinstance(target, OpOverload) and (is_mutating(target) or storages(value)):
            result = target(*args, **kwargs)
            if storages(result) & storages((args, kwargs)):
                value = _sized_as(value, result) if node.meta.get("unbacked_bindings") else result
        else:
            for body in (x for x in tree_leaves(args) if isinstance(x, GraphModule)):
                _run(body, found)
        values[node], found[node] = value, _detached(value)  # `unsqueeze_` may yet change the value's shape
    return values[module.graph.output_node()]


def _detached(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, tree)


def _sized_as(stored: Any, views: Any) -> Any:
    """A size that depends on data gets a new symbol in each run, and the other examples have the old one."""
    return tree_map(lambda old, view: view.as_strided(old.shape, old.stride()), stored, views)
