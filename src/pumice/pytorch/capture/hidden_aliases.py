"""Operators whose results share their argument's memory, which tracing takes for copies.

A dropout that drops nothing returns its argument, and an `unsafe_` split gives views.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.fx import GraphModule, Node

from pumice.pytorch.capture.nodes import (
    all_nodes,
    example_tensors,
    may_have_been_written,
    name_of,
    retargeted,
)
from pumice.pytorch.compat.dispatcher import is_mutating
from pumice.pytorch.compat.python_kernels import wrapped_kernels
from pumice.pytorch.translate.registry import aten

_DROPOUTS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)
_UNSAFE_SPLITS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes")


@contextmanager
def hidden_aliases_as_views(module: GraphModule) -> Iterator[None]:
    """For the tracing that makes `module` functional."""
    nodes = [x for x in all_nodes(module) if x.op.startswith("call_")]
    for node in reversed([x for x in nodes if name_of(x) in ("dropout", *_UNSAFE_SPLITS)]):
        if any(map(may_have_been_written, example_tensors([node]))):  # so, then, has its argument
            increment_version(example_tensors(node.all_input_nodes))
    writes = any(is_mutating(x.target) for x in nodes)
    targets: dict[Node, Any] = {
        x: _itself for x in nodes if writes and x.target in _DROPOUTS and not all(x.args[1:3])
    }
    for node in (x for x in nodes if name_of(x) in _UNSAFE_SPLITS):
        # Autograd forbids writing to a part of a safe split, which is what unsafe ones are for.
        if not any(x.requires_grad for x in example_tensors([node])):
            targets[node] = getattr(aten, name_of(node).removeprefix("unsafe_"))
    with retargeted(module, targets), wrapped_kernels([aten.dropout.default], _dropout):
        yield


def _itself(x: Tensor, *_settings: Any) -> Tensor:
    return x


def _dropout(_op: Any, stock: Callable[..., Any], input: Tensor, p: float, train: bool) -> Any:
    return stock(input, p, train) if train and p != 0 else input
