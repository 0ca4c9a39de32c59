"""A `_foreach_` operator changes its tensors one after another. Functionalization reads them all first.

AOTAutograd also leaves such a change out of the gradients of a tensor's base and views.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pumice.pytorch.capture.layouts import storages
from pumice.pytorch.capture.nodes import all_nodes, example_of, name_of, retargeted
from pumice.pytorch.capture.view_writes import on_clones
from pumice.pytorch.compat.dispatcher import pytree, tree_leaves


def foreach_in_order(module: GraphModule) -> AbstractContextManager[None]:
    """Within the block, one that reads what it has written, or has a gradient, takes a tensor at a time."""
    nodes = all_nodes(module)
    targets = {x: _one_at_a_time(x.target, _reads_own_writes(x)) for x in nodes if _is_foreach_write(x)}
    # Dynamo turns `_foreach_lerp_` into a `_foreach_sub`, whose gradient saves what is then written.
    differences = [x for x in nodes if targets and x.op == "call_function" and name_of(x) == "_foreach_sub"]
    return retargeted(module, targets | {x: _reading_clones(x.target) for x in differences})


def _is_foreach_write(node: Node) -> bool:
    name = name_of(node)
    return node.op == "call_function" and name.startswith("_foreach_") and name.endswith("_")


def _reads_own_writes(node: Node) -> bool:
    given: Any = map_arg((*node.args, *node.kwargs.values()), example_of)
    written: set[Any] = set()
    for at, target in enumerate(given[0]):
        if written & storages([_part(x, at) for x in given]):
            return True
        written |= storages(target)
    return False


def _one_at_a_time(function: Any, reads_own_writes: bool) -> Callable[..., Any]:
    def in_order(*args: Any, **kwargs: Any) -> Any:
        has_gradient = _has_gradient((args, kwargs))
        if not (has_gradient or reads_own_writes):
            return function(*args, **kwargs)
        targets = args[0] if args else kwargs["self"]
        for at, target in enumerate(targets):
            parts = [_part(x, at) for x in args], {name: _part(x, at) for name, x in kwargs.items()}
            on_clones([target] if has_gradient else [], function, *parts, Tensor.copy_)
        return targets

    return in_order


def _reading_clones(function: Any) -> Callable[..., Any]:
    def of_clones(*args: Any, **kwargs: Any) -> Any:
        if _has_gradient(args):
            args = pytree.tree_map_only(Tensor, Tensor.clone, args)
        return function(*args, **kwargs)

    return of_clones


def _has_gradient(arguments: Any) -> bool:
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _part(argument: Any, at: int) -> Any:
    return argument[at : at + 1] if isinstance(argument, list | tuple) else argument
