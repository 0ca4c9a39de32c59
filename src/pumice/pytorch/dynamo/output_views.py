"""Makes the results of a `torch.compile` graph share memory as they do in eager PyTorch.

The code around a graph may write to one and read another. So a result that is a view of an argument, or of
the same memory as another result, is not computed: its base is, and the views are taken again on the host.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from pumice.pytorch.compat.fake_tracing import statically_known_true
from pumice.pytorch.translate.clones import storage_of
from pumice.pytorch.translate.strided import STRIDED

TakeViews = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Gives the results, from the arguments and from what the shortened graph returns."""


def split_off_views(module: GraphModule, visible: int) -> TakeViews:
    """Changes `module` to return bases in the place of such views.

    The user's code gets the first `visible` results. The rest are saved for the backward pass, and stay
    copies: the model may go on to change an input that eager PyTorch would not have saved.
    """
    graph = module.graph
    returned = list(graph.output_node().args[0])  # type: ignore[arg-type]
    bases = {x: storage_of(x) for x in returned[:visible] if isinstance(x, Node) and _is_tensor(x)}
    counts = Counter(bases.values())
    chains = [
        list(_views_from(base, x))
        for x, base in bases.items()
        if base.op == "placeholder" or counts[base] > 1
    ]
    if not chains:
        return lambda _, results: list(results)
    replayed = {node for chain in chains if _can_replay(chain) for node in chain}
    host, computed = Graph(), dict[Node, int]()
    arguments, results = host.placeholder("arguments"), host.placeholder("results")
    placeholders = list(graph.find_nodes(op="placeholder"))

    def from_graph(node: Node) -> Node:
        return host.call_method("__getitem__", (results, computed.setdefault(node, len(computed))))

    @cache
    def on_host(node: Node) -> Node:
        if node.op == "placeholder":
            return host.call_method("__getitem__", (arguments, placeholders.index(node)))
        return host.node_copy(node, on_host) if node in replayed else from_graph(node)

    host.output([*map_arg(returned[:visible], on_host), *map_arg(returned[visible:], from_graph)])
    graph.output_node().args = (tuple(computed),)
    return GraphModule({}, host).forward


def _views_from(base: Node, node: Node) -> Iterator[Node]:
    while node is not base:
        yield node
        node = node.all_input_nodes[0]


def _can_replay(chain: Sequence[Node]) -> bool:
    """A computed base comes back dense, so `as_strided` finds its elements only if it was traced so."""
    if not any(node.target in STRIDED for node in chain):
        return True
    base = storage_of(chain[0])
    example = base.meta["val"]
    is_whole = statically_known_true(example.untyped_storage().size() == example.numel() * example.itemsize)
    return base.op == "placeholder" or is_whole


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)
