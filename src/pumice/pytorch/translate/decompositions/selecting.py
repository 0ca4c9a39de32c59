"""Operators whose result's size depends on the data. Only that size goes to the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import is_traced
from pumice.pytorch.translate.decompositions.registry import decomposes, fused, read_size, require
from pumice.pytorch.translate.registry import aten

MASKS = (torch.bool, torch.uint8)


def _is_zero(size: Any) -> bool:
    """A symbolic size is not asked."""
    return isinstance(size, int) and size == 0


@decomposes("aten.nonzero.default", eager=True)
def nonzero(x: Tensor) -> Tensor:
    """Laid out by columns, as on the CPU and CUDA."""
    chosen = x.bool()
    count = 0 if _is_zero(x.numel()) else read_size(chosen.sum())
    if _is_zero(count) or not x.dim():
        return x.new_empty((count, x.dim()), dtype=torch.int64)
    if is_traced(x):  # a graph has no layouts
        return aten.nonzero_static(chosen, size=count)  # type: ignore[no-any-return]
    return _coordinates(chosen, count).T  # type: ignore[no-any-return]


@fused
def _coordinates(chosen: Tensor, count: int) -> Tensor:
    return aten.nonzero_static(chosen, size=count).T.contiguous()  # type: ignore[no-any-return]


@decomposes("aten.masked_select.default", eager=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, nonzero(mask.reshape(-1))[:, 0])


def has_masks(_x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> bool:
    return any(index is not None and index.dtype in MASKS for index in indices)


def as_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [y for x in indices for y in ([x] if x is None or x.dtype not in MASKS else nonzero(x).unbind(1))]


@decomposes("aten.index.Tensor", applies=has_masks)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, as_positions(indices))


def _has_no_size(repeats: Tensor) -> bool:
    return repeats.dim() == 1 and not repeats.is_floating_point()


@decomposes("aten.repeat_interleave.Tensor", eager=True, applies=_has_no_size)
def repeat_interleave(repeats: Tensor, *, output_size: Any = None) -> Tensor:
    if output_size is None:
        require((repeats >= 0).all(), "repeats can not be negative")
        output_size = read_size(repeats.sum().clamp_min(0))
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@decomposes("aten.bincount.default", eager=True)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    if x.dim() != 1 or x.is_floating_point() or (weights is not None and weights.shape != x.shape):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs, and weights as long")
    if _is_zero(x.numel()):
        return x.new_zeros(minlength, dtype=torch.int64)
    require((x >= 0).all(), "bincount only supports 1-d non-negative integral inputs.")
    bins = read_size((x.long().max() + 1).clamp_min(minlength))
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(bins).index_add(0, x.long(), weights)


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of equal neighbours along the first axis: one of each run, each row's run, and each run's length."""
    places = torch.arange(rows.shape[0], device=rows.device)
    differs = rows != rows.index_select(0, (places - 1).clamp_min(0))
    is_first = (places == 0) | (differs.flatten(1).any(1) if rows.dim() > 1 else differs)
    firsts, runs = nonzero(is_first)[:, 0], is_first.cumsum(0) - 1
    return (
        rows.index_select(0, firsts),
        runs,
        torch.zeros_like(firsts).index_add(0, runs, torch.ones_like(runs)),
    )


def _as_asked(found: Tensor, inverse: Tensor, counts: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
    """What is not asked for is empty. A graph has no use for it."""
    others = zip((inverse, counts), wanted, strict=False)
    return found, *(x if is_wanted or is_traced(x) else x.new_empty(0) for x, is_wanted in others)


@decomposes("aten._unique2.default", eager=True)
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    ordered, order = x.reshape(-1).sort()
    found, runs, counts = _runs(ordered)
    inverse = torch.zeros_like(runs).index_copy(0, order, runs).reshape(x.shape)
    return _as_asked(found, inverse, counts, return_inverse or return_counts, return_counts)


@decomposes("aten._unique.default", eager=True)
def unique_without_counts(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    return unique(x, sorted, return_inverse)[:2]


@decomposes("aten.unique_consecutive.default", eager=True)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    found, runs, counts = _runs(x.reshape(-1) if dim is None or not x.dim() else x.movedim(dim, 0))
    if dim is None or (x.dim() <= 1 and dim == 0):
        return _as_asked(found, runs.reshape(x.shape), counts, return_inverse, return_counts)
    return found.movedim(0, dim), runs, counts


def _has_few_columns(x: Tensor, dim: int, *_: Any) -> bool:
    return x.dim() > 0 and isinstance(width := x.movedim(dim, 0).shape[1:].numel(), int) and 0 < width <= 64


@decomposes("aten.unique_dim.default", eager=True, applies=_has_few_columns)
def unique_slices(x: Tensor, dim: int, *_: bool) -> Any:
    """One stable sort for each column, from the last."""
    rows = x.movedim(dim, 0)
    order = torch.arange(rows.shape[0], device=x.device)
    for column in reversed((rows.flatten(1) if x.dim() > 1 else rows[:, None]).unbind(1)):
        order = order.index_select(0, column.index_select(0, order).sort(stable=True).indices)
    found, runs, counts = _runs(rows.index_select(0, order))
    return found.movedim(0, dim), torch.zeros_like(runs).index_copy(0, order, runs), counts
