"""Indices into tensors, and the maps between them that views are made of."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from pumice.ir.symbolic import (
    Operation,
    Size,
    has_variables,
    hint,
    polynomial,
    product,
    recombine,
    substitute,
    terms,
    variable,
)

Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]
Order: TypeAlias = tuple[int, ...]
"""Axes from the slowest in memory to the fastest."""
_MOST_DIVISIONS = 24


def axes(shape: Shape) -> Index:
    """The index that runs over all of `shape`. Views are written in terms of it."""
    return tuple(variable(f"i{axis}", size) for axis, size in enumerate(shape))


def compose(mapping: Index, index: Index) -> Index:
    """Apply a map that is written in terms of `axes` to `index`."""
    values = {f"i{axis}": position for axis, position in enumerate(index)}
    return tuple(recombine(substitute(position, values)) for position in mapping)


def is_unwieldy(position: Size) -> bool:
    """Whether to compose no further. Each reshape of a transpose can double a position's expression."""
    return _divisions_in_kernel(position) > _MOST_DIVISIONS


def _divisions_in_kernel(position: Size) -> int:
    """Counts the divisions of index variables. The host computes those of sizes alone."""
    operations = [atom for atoms in terms(position) for atom in atoms if isinstance(atom, Operation)]
    return sum(1 + _divisions_in_kernel(atom.left) for atom in operations if has_variables(atom.left))


def flatten(index: Index, shape: Shape, order: Sequence[int] | None = None) -> Size:
    """The place of `index` when the axes in `order` (by default all, row-major) lie densely in memory."""
    flat: Size = 0
    for axis in range(len(shape)) if order is None else order:
        flat = recombine(flat * shape[axis] + index[axis])
    return flat


def unflatten(flat: Size, shape: Shape, order: Sequence[int] | None = None) -> Index:
    """The inverse of `flatten`. Axes that `order` leaves out get zero."""
    moving = [axis for axis in (range(len(shape)) if order is None else order) if shape[axis] != 1]
    index: list[Size] = [0] * len(shape)
    for axis in reversed(moving[1:]):
        flat, index[axis] = flat // shape[axis], flat % shape[axis]
    if moving:
        index[moving[0]] = flat
    return tuple(index)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read, under NumPy's broadcasting, for the result at `index`."""
    aligned = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else position for position, size in zip(aligned, shape, strict=True))


@lru_cache(maxsize=1 << 10)
def affine_strides(flat: Size, shape: Shape) -> tuple[Size, Shape] | None:
    """The offset and strides of `flat`, if it is linear in `axes(shape)`."""
    names = [f"i{axis}" for axis in range(len(shape))]
    offset = substitute(flat, dict.fromkeys(names, 0))
    strides = tuple(_coefficient(flat, position) for position in axes(shape))
    linear = offset + sum(stride * position for stride, position in zip(strides, axes(shape), strict=True))
    return (offset, strides) if linear == flat else None


@lru_cache(maxsize=1 << 10)
def invert(mapping: Index, shape: Shape, source: Shape) -> Index | None:
    """The map from `source` back to `shape`, if `mapping` only reshapes and permutes."""
    flat = flatten(mapping, source)
    linear = affine_strides(flat, shape)
    if linear is None or product(shape) != product(source):
        return None
    order = sorted(range(len(shape)), key=lambda axis: -hint(linear[1][axis]))
    if flatten(axes(shape), shape, order) != flat:
        return None
    return unflatten(flatten(axes(source), source), shape, order)


def _coefficient(flat: Size, position: Size) -> Size:
    """What multiplies the variable `position` in `flat`, other variables aside."""
    if isinstance(position, int):
        return 0
    (wanted,) = position.leaves
    parts = [
        (tuple(atom for atom in atoms if atom != wanted), coefficient)
        for atoms, coefficient in terms(flat).items()
        if wanted in atoms
    ]
    return polynomial(parts)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def inverse_order(order: Sequence[int]) -> Order:
    """The permutation that undoes `order`."""
    return tuple(map(order.index, range(len(order))))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)
