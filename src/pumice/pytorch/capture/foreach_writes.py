"""A `_foreach_` operator changes its tensors one after another. Functionalization reads them all first."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pumice.pytorch.capture.layouts import storages
from pumice.pytorch.capture.nodes import all_nodes, example_of, name_of, retargeted


def foreach_in_order(module: GraphModule) -> AbstractContextManager[None]:
    """Within the block, one that reads what it has written takes its tensors one at a time."""
    calls: dict[Node, Any] = {x: x.target for x in all_nodes(module) if _reads_own_writes(x)}
    return retargeted(module, {node: _one_at_a_time(target) for node, target in calls.items()})


def _reads_own_writes(node: Node) -> bool:
    name = name_of(node)
    if not (node.op == "call_function" and name.startswith("_foreach_") and name.endswith("_")):
        return False
    given: Any = map_arg((*node.args, *node.kwargs.values()), example_of)
    written: set[Any] = set()
    for at, target in enumerate(given[0]):
        if written & storages([_part(x, at) for x in given]):
            return True
        written |= storages(target)
    return False


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_order(targets: Any, *args: Any, **kwargs: Any) -> Any:
        for at, target in enumerate(targets):
            function([target], *(_part(x, at) for x in args), **{k: _part(x, at) for k, x in kwargs.items()})
        return targets

    return in_order


def _part(argument: Any, at: int) -> Any:
    return argument[at : at + 1] if isinstance(argument, list | tuple) else argument
