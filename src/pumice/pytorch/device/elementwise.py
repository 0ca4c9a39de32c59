"""Elementwise calls in their simplest terms: broadcast, in the result's order, with their axes merged."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pumice.pytorch.device.layouts import dense_strides


class Iteration(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Of a new result."""
    merged_shape: list[int]
    merged_strides: list[list[int]]
    """For each operand."""


def iteration_over(tensors: Sequence[Tensor], targets: Sequence[Tensor], row_major: bool) -> Iteration | None:
    """None if there are no axes or no elements, or if the shapes do not agree."""
    shape = _broadcast([x.shape for x in tensors])
    if not shape or 0 in shape or any(x.shape != shape for x in targets):
        return None
    if row_major or all(x.is_contiguous() for x in tensors):
        order: Sequence[int] = range(len(shape))
    else:
        order = _order(shape, [_strides_in(shape, x) for x in (*targets, *tensors)])
    strides = [_strides_in(shape, x) for x in tensors]
    merged_shape: list[int] = []
    merged: list[list[int]] = [[] for _ in tensors]
    for axis in (axis for axis in order if shape[axis] != 1):
        pairs = list(zip(merged, strides, strict=True))
        if merged_shape and all(kept[-1] == own[axis] * shape[axis] for kept, own in pairs):
            merged_shape[-1] *= shape[axis]
            for kept, own in pairs:
                kept[-1] = own[axis]
        else:
            merged_shape.append(shape[axis])
            for kept, own in pairs:
                kept.append(own[axis])
    if not merged_shape:
        merged_shape, merged = [1], [[1] for _ in tensors]
    return Iteration(shape, dense_strides(shape, order), merged_shape, merged)


def _broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                return None
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


def _strides_in(shape: Sequence[int], tensor: Tensor) -> list[int]:
    missing = len(shape) - tensor.dim()
    own = zip(shape[missing:], tensor.shape, tensor.stride(), strict=True)
    return [0] * missing + [stride if size == whole else 0 for whole, size, stride in own]


def _order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    """Slowest axis first, as TensorIterator has it: the first operand that can tell decides."""

    def compare(first: int, second: int) -> int:
        for own in strides:
            if own[first] and own[second] and (own[first] != own[second] or shape[first] > shape[second]):
                return -1 if own[first] < own[second] else 1
        return 0

    # An insertion sort, because axes that no operand can compare must be stepped over.
    fastest_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            comparison = compare(fastest_first[other], fastest_first[moving])
            if comparison < 0:
                break
            if comparison > 0:
                fastest_first[other], fastest_first[moving] = fastest_first[moving], fastest_first[other]
                moving = other
    return fastest_first[::-1]
