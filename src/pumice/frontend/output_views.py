"""Makes the results of a `torch.compile` graph share memory as they do in eager PyTorch.

The code around a graph may write to one and read another. So a result that is a view of an argument, or of
the same memory as another result, is not computed: its base is, and the views are taken again on the host.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pumice.frontend.clones import storage_of
from pumice.frontend.strided import STRIDED

TakeViews = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Gives the results, from the arguments and from what the shortened graph returns."""


def split_off_views(module: GraphModule) -> TakeViews:
    """Changes `module` to return bases in the place of such views."""
    graph = module.graph
    returned = list(graph.output_node().args[0])  # type: ignore[arg-type]
    bases = {x: storage_of(x) for x in returned if isinstance(x, Node) and _is_tensor(x)}
    counts = Counter(bases.values())
    chains = [
        list(_views_from(base, x))
        for x, base in bases.items()
        if base.op == "placeholder" or counts[base] > 1
    ]
    if not chains:
        return lambda _, results: list(results)
    replayed = {node for chain in chains if _can_replay(chain) for node in chain}
    host, computed = Graph(), list[Node]()
    arguments, results = host.placeholder("arguments"), host.placeholder("results")
    placeholders = list(graph.find_nodes(op="placeholder"))
    copies: dict[Node, Node] = {}

    def on_host(node: Node) -> Node:
        if node not in copies:
            if node.op == "placeholder":
                copies[node] = host.call_method("__getitem__", (arguments, placeholders.index(node)))
            elif node in replayed:
                copies[node] = host.node_copy(node, on_host)
            else:  # a base, another result, or a size that a view needs
                copies[node] = host.call_method("__getitem__", (results, len(computed)))
                computed.append(node)
        return copies[node]

    host.output([on_host(x) if isinstance(x, Node) else x for x in returned])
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
