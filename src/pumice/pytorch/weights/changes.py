"""Tells when a module's tensors have changed since they were copied to a device."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pumice.pytorch.compat.tensor_internals import negated_view
from pumice.pytorch.weights import storages
from pumice.pytorch.weights.storages import Watched

MOST_COMPARED_BYTES = 8 << 20
"""For each call, which this makes up to a millisecond longer."""
_UNSEEN = (
    "These weights were made under inference_mode, or share memory with NumPy or another process, and are "
    "too large to compare at each call. Pumice sees load_state_dict and assignments, but may miss other "
    "changes: follow those with torch.autograd.graph.increment_version(weight) or torch.compiler.reset()"
)
Stamp: TypeAlias = tuple[Watched, Hashable, int]
"""A storage, a view of it, and its count of writes. Two are equal only if their tensors' elements are."""


def is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def normalizes(module: torch.fx.GraphModule) -> bool:
    """Whether one of Dynamo's graphs may read running statistics."""
    graphs = [x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    names = {str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return any("batch_norm" in name or "instance_norm" in name for name in names)


def stamps(weights: Sequence[Tensor], normalizes: bool) -> list[Stamp]:
    """For the weights of one call. Those whose writes cannot be counted are compared, or else warned of."""
    with storages.lock:
        views = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in weights]
        watched = [storages.watch(x, view[0]) for x, view in zip(weights, views, strict=True)]
        compared = {
            storage
            for x, storage in zip(weights, watched, strict=True)
            if not x.requires_grad and _may_be_statistics(x, normalizes)
        }
        doubtful = {x for x in watched if x.is_exposed or x.has_unknown_tensors} - compared
        if _are_too_large(doubtful) and (unknown := {x for x in doubtful if x.has_unknown_tensors}):
            storages.find_tensors(unknown)
            doubtful = {x for x in doubtful if x.is_exposed}
        if _are_too_large(doubtful):
            _warn_once(doubtful)
        else:
            compared |= doubtful
        for storage in compared:
            storage.compare()
        return [(storage, view, storage.writes()) for storage, view in zip(watched, views, strict=True)]


def is_watched(value: object) -> bool:
    return storages.watching(value) is not None


def unexposed(argument: Tensor) -> Tensor:
    """The same elements. Handing them to NumPy does not make a weight look shared with it."""
    is_plain = type(argument) in (Tensor, torch.nn.Parameter) and argument.layout == torch.strided
    if not (is_plain and argument.is_cpu and argument.numel()):
        return argument
    alias = torch.empty(0, dtype=argument.dtype, device="cpu")
    alias.set_(argument.untyped_storage()[:], argument.storage_offset(), argument.shape, argument.stride())
    alias = alias.conj() if argument.is_conj() else alias
    return negated_view(alias) if argument.is_neg() else alias


def _may_be_statistics(tensor: Tensor, normalizes: bool) -> bool:
    """Norms and quantisation's observers update theirs without a new version. They are cheap to compare."""
    if is_parameter(tensor):
        return normalizes and tensor.dim() == 1
    return tensor.dim() <= 1 or (normalizes and tensor.is_floating_point())


def _are_too_large(doubtful: set[Watched]) -> bool:
    return sum(x.nbytes for x in doubtful) > MOST_COMPARED_BYTES


def _warn_once(unseen: set[Watched]) -> None:
    """A model may have many graphs, so one warning stands for as long as weights that it covers live."""
    if not all(x.was_warned_of for x in unseen):
        if not any(x.was_warned_of for x in storages.all_watched()):
            warnings.warn(_UNSEEN, stacklevel=2)
        for storage in unseen:
            storage.was_warned_of = True
