"""Writes through the two views that PyTorch's functionalization cannot undo.

It maps a changed `unfold` back to its base by zeroing all that the windows leave out, and a changed `expand`
by adding a difference, which loses digits and turns infinities into NaN. Such a write becomes a scatter here.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.nodes import all_nodes, example_of, may_have_been_written, name_of
from pumice.pytorch.compat.dispatcher import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from pumice.pytorch.compat.fake_tracing import FunctionalTensor
from pumice.pytorch.translate.registry import aten, written_arguments

_LOSSY = (aten.unfold.default, aten.expand.default)
_LOSSY_NAMES = ("unfold", "expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")
_UNDECLARED_VIEWS = (aten.broadcast_tensors, aten.meshgrid)
"""They expand their arguments, but their schemas do not say so, and export keeps them whole."""


def exact_view_writes(module: GraphModule) -> AbstractContextManager[Any]:
    """For the tracing that makes `module` functional. It is slower, so only for a graph that may need it."""
    views = [example_of(x) for x in all_nodes(module) if name_of(x) in _LOSSY_NAMES]
    is_needed = any(may_have_been_written(x) for x in tree_leaves(views) if isinstance(x, Tensor))
    return _ScatteringWrites() if is_needed else nullcontext()


def on_clones(
    targets: Sequence[Tensor],
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    write_back: Callable[[Tensor, Tensor], object],
) -> Any:
    """Calls `func` with clones of the `targets`, and then `write_back` with each target and its clone."""
    if not targets:
        return func(*args, **kwargs)
    clones = WeakIdKeyDictionary({x: x.clone() for x in targets})
    args, kwargs = tree_map(lambda x: clones.get(x, x) if isinstance(x, Tensor) else x, (args, kwargs))
    results = func(*args, **kwargs)
    for target, changed in clones.items():
        write_back(target, changed)
    return tree_map(lambda x: next((target for target, y in clones.items() if y is x), x), results)


class _ScatteringWrites(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._origins = WeakIdKeyDictionary()
        """For a view that comes through a lossy one: that one's base, and the steps from there."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if func.overloadpacket in _UNDECLARED_VIEWS:
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return self._view(func, args, kwargs)
        tracked = [x for x in tree_leaves(written_arguments(func, args, kwargs)) if self._is_tracked(x)]
        return on_clones(tracked, func, args, kwargs, self._scatter)

    def _scatter(self, view: Tensor, changed: Tensor) -> None:
        base, steps = self._origins[view]
        base.copy_(aten.put(base, _positions(base, steps), changed))

    def _is_tracked(self, x: object) -> bool:
        return isinstance(x, FunctionalTensor) and x in self._origins

    def _view(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, results = args[0], func(*args, **kwargs)
        if self._is_tracked(source) or (func in _LOSSY and isinstance(source, FunctionalTensor)):
            base, steps = self._origins.get(source, (source, ()))
            for number, view in enumerate(tree_leaves(results)):
                self._origins[view] = base, (*steps, _ViewStep(func, args[1:], kwargs, number))
        return results


class _ViewStep(NamedTuple):
    """A view operator, its settings, and which of its results was taken."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    number: int


def _positions(base: Tensor, steps: Sequence[_ViewStep]) -> Tensor:
    """Where in the flattened `base` each element of the view lies."""
    positions = torch.arange(base.numel(), device=base.device).view(base.shape)
    for func, args, kwargs, number in steps:
        if func.overloadpacket in (aten.as_strided, aten.as_strided_) or func is aten.view.dtype:
            raise UnsupportedError(f"it writes through {func} of an unfolded or expanded tensor")
        positions = tree_leaves(func(positions.contiguous(), *args, **kwargs))[number]
    return positions
