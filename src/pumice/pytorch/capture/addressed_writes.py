"""Functionalization replaces a written input by a tensor at the start of its own storage.

An offset that was given to `as_strided` then points elsewhere. `fill_diagonal_` gives one, and needs none.
"""

import operator
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.layouts import storages
from pumice.pytorch.capture.nodes import all_nodes, example_of, may_have_been_written, name_of, retargeted
from pumice.pytorch.translate.sizes import hint_of


def without_storage_offsets(module: GraphModule) -> AbstractContextManager[None]:
    """For the tracing that makes `module` functional."""
    given = (example_of(x) for x in module.graph.find_nodes(op="placeholder"))
    dense = [x for x in given if isinstance(x, Tensor) and x.layout is torch.strided]
    moved = storages([x for x in dense if hint_of(x.storage_offset()) and may_have_been_written(x)])
    nodes = [x for x in all_nodes(module) if x.op.startswith("call_")]
    if any(_has_offset(x) and storages(example_of(x)) & moved for x in nodes):
        raise UnsupportedError(
            "the model changes an input that starts within its storage, and gives as_strided an offset"
        )
    return retargeted(module, {x: _fill_diagonal for x in nodes if name_of(x) == "fill_diagonal_"})


def _has_offset(node: Node) -> bool:
    offsets = (*node.args[3:], node.kwargs.get("storage_offset"))
    return name_of(node) == "as_strided" and any(x is not None for x in offsets)


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    rows, *others = (
        torch.arange(size, device=x.device).view(size, *[1] * (x.dim() - 1 - axis))
        for axis, size in enumerate(x.shape)
    )
    rows = rows % (x.shape[1] + 1) if wrap else rows
    return x.masked_fill_(reduce(operator.and_, (rows == other for other in others)), fill_value)
