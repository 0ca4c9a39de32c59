"""An `out=` of the wrong shape is resized, and its aliases keep their own shapes.

Functionalization takes them again from the resized tensor, so they would get other shapes and elements.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.nodes import all_nodes, example_of, name_of
from pumice.pytorch.compat.dispatcher import OpOverload, schema_of, tree_leaves


def refuse_resized_aliases(module: GraphModule) -> None:
    """For a graph from export. Dynamo ends its graph at such a call."""
    for node in all_nodes(module):
        formals = schema_of(node.target).arguments if isinstance(node.target, OpOverload) else []
        outs = [node.kwargs.get(x.name) for x in formals if x.is_out]
        for out, result in zip(outs, tree_leaves(example_of(node)), strict=False):
            if not (isinstance(out, Node) and isinstance(result, Tensor)):
                continue
            if _shape(example_of(out)) != _shape(result) and _has_alias(out, node):
                raise UnsupportedError(
                    f"{name_of(node)} resizes its out= from {_shape(example_of(out))} to {_shape(result)}, "
                    "which shares memory with another tensor. Give it the result's shape"
                )


def _shape(example: Tensor) -> str:
    """Comparing these adds no guard on a dynamic size."""
    return str(list(example.shape))


def _has_alias(out: Node, write: Node) -> bool:
    """One that is made before the write, and read after it."""
    storage = example_of(out).untyped_storage()
    earlier = (x for x in write.graph.nodes if x < write and x is not out)
    live = tree_leaves([example_of(x) for x in earlier if any(user > write for user in x.users)])
    return any(
        isinstance(x, Tensor) and x.layout is torch.strided and x.untyped_storage() is storage for x in live
    )
