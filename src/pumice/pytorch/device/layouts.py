"""Layout classes: how a tensor lies in memory, with its sizes and strides left as named variables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from pumice.kernels.vectors import ACCESS_BYTES

Extent: TypeAlias = int | str
"""A fixed number, or the name of a variable."""
_WIDEST_VECTOR = 8


class Variables(dict[str, int]):
    """The values of one call's variables."""

    def new(self, kind: str, value: int) -> str:
        self[name := f"{kind}{len(self)}"] = value
        return name


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Extent, ...]
    order: tuple[int, ...]
    """The axes from the slowest to the fastest."""
    strides: tuple[Extent | None, ...]
    """None for an axis that follows the next faster one without a gap."""
    unit: int = 1
    """The elements in which variable strides count. Over 1, they keep 16-byte accesses aligned."""
    skew: Extent = 0
    """The elements between the aligned address that kernels get and the tensor's first."""

    @property
    def is_dense(self) -> bool:
        return self.skew == 0 and all(stride is None for stride in self.strides)

    def without_gaps(self) -> "Layout":
        """A stand-in for tracing. PyTorch lays results out by the order of their operands' axes alone."""
        return Layout(self.dtype, self.shape, self.order, tuple(0 if x == 0 else None for x in self.strides))

    def resolved(self, value_of: Callable[[Extent], Any]) -> tuple[list[Any], list[Any]]:
        """The shape and the strides, as whatever kind of number `value_of` gives."""
        shape, strides, step = [value_of(size) for size in self.shape], [0] * len(self.shape), 1
        for axis in reversed(self.order):
            if (stride := self.strides[axis]) != 0:
                strides[axis] = step if stride is None else value_of(stride) * self.unit
                step = strides[axis] * (1 if self.shape[axis] == 0 else shape[axis])
        return shape, strides


def vector_width(dtype: torch.dtype) -> int:
    """Indices and counts are few, and not worth a size class of their own."""
    return 1 if dtype is torch.int64 else min(_WIDEST_VECTOR, ACCESS_BYTES // dtype.itemsize)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Broadcast axes count as the slowest. Of two with equal strides, one of size 1 is the faster."""
    return tuple(
        sorted(range(len(shape)), key=lambda axis: (strides[axis] != 0, -strides[axis], shape[axis] == 1))
    )


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def skew_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() % ACCESS_BYTES // tensor.itemsize


def exact_layout(tensor: torch.Tensor) -> Layout:
    shape, strides = tuple(tensor.shape), tensor.stride()
    order = order_of(shape, strides)
    is_dense = strides == dense_strides(shape, order)
    return Layout(
        tensor.dtype, shape, order, (None,) * len(shape) if is_dense else strides, 1, skew_of(tensor)
    )


def layout_class(
    tensor: torch.Tensor,
    extents: tuple[Extent, ...],
    shape: Sequence[int],
    strides: Sequence[int],
    variables: Variables,
) -> Layout:
    """Of `tensor` seen with `shape` and `strides`. The `extents` stand for that shape."""
    order, step = order_of(shape, strides), 1
    kinds: list[Extent | None] = [None] * len(shape)
    gaps = []
    for axis in reversed(order):
        if shape[axis] == 1 or 0 in shape:
            continue
        if strides[axis] == 0:
            kinds[axis] = 0
            continue
        if strides[axis] != step:
            gaps.append(axis)
        step = strides[axis] * shape[axis]
    width, skew = vector_width(tensor.dtype), skew_of(tensor)
    is_aligned = skew == 0 and all(strides[axis] % width == 0 for axis in gaps)
    unit = width if is_aligned and gaps else 1
    for axis in gaps:
        kinds[axis] = variables.new("stride", strides[axis] // unit)
    return Layout(
        tensor.dtype, extents, order, tuple(kinds), unit, 0 if is_aligned else variables.new("skew", skew)
    )
