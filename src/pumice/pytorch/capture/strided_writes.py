"""A write leaves a tensor's strides alone, but functionalization gives it those of the operator's result.

A later `view` then fails, and `as_strided` finds other elements. Only `copy_` and most elementwise operators
in place keep the strides. So any other write that could change them goes to a clone, which is copied back.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pumice.pytorch.capture.nodes import all_nodes, example_of, may_have_been_written
from pumice.pytorch.capture.view_writes import on_clones
from pumice.pytorch.compat.dispatcher import OpOverload, TorchDispatchMode, schema_of, tree_leaves
from pumice.pytorch.compat.fake_tracing import FunctionalTensor, is_contiguous_or_false
from pumice.pytorch.translate.real_strides import has_example, is_row_major
from pumice.pytorch.translate.registry import aten, written_arguments
from pumice.pytorch.translate.sizes import hint_of


def writes_keeping_strides(module: GraphModule) -> AbstractContextManager[Any]:
    """For the tracing that makes `module` functional. It is slower, so only for a graph that may need it."""
    examples = _tensors(list(map(example_of, all_nodes(module))))
    is_needed = any(map(may_have_been_written, examples)) and not all(map(_is_row_major, examples))
    return _CopyingBack() if is_needed else nullcontext()  # type: ignore[no-untyped-call]


class _CopyingBack(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        return on_clones(_at_risk(func, args, kwargs), func, args, kwargs, copy_back)


def _at_risk(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if not isinstance(func, OpOverload) or func is aten.copy_.default or torch.Tag.inplace_view in func.tags:
        return []
    written = [x for x in _tensors(written_arguments(func, args, kwargs)) if isinstance(x, FunctionalTensor)]
    if written and any(
        x.is_out for x in schema_of(func).arguments
    ):  # an empty one takes the result's strides
        is_plain = all(map(_is_row_major, _tensors((args, kwargs))))
        return [] if is_plain else [x for x in written if hint_of(x.numel())]
    keeps_strides = torch.Tag.pointwise in func.tags and func.overloadpacket not in (
        aten.mvlgamma_,
        aten.xlogy_,
    )
    return [] if keeps_strides else [x for x in written if not _is_row_major(x)]


def _is_row_major(x: Tensor) -> bool:
    """Where a size depends on the data, only if that can be proved."""
    return is_row_major(x) if has_example(x) else bool(is_contiguous_or_false(x))


def copy_back(target: Tensor, changed: Tensor) -> Tensor:
    """As into an `out=`, which takes the result's shape."""
    return (target if target.shape == changed.shape else target.resize_(changed.shape)).copy_(changed)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout is torch.strided]
