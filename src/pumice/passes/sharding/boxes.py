"""Rectangular parts of a tensor, and a tensor that is held as several of them."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir import Shape, Value, build
from pumice.ir.indexing import axes

Box: TypeAlias = tuple[range | None, ...]
"""The positions along each axis. None is all of them, which is the only choice for a dynamic size."""
ROUND = 16
"""Long shards are a multiple of this, so that kernels read them in whole vectors."""


def whole(shape: Sized) -> Box:
    return (None,) * len(shape)


def shape_of(box: Box, shape: Shape) -> Shape:
    return tuple(size if span is None else len(span) for span, size in zip(box, shape, strict=True))


def corner_of(box: Box) -> tuple[int, ...]:
    return tuple(0 if span is None else span.start for span in box)


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(None) if span is None else slice(span.start, span.stop) for span in box)


def canonical(box: Box, shape: Shape) -> Box:
    pairs = zip(box, shape, strict=True)
    return tuple(None if span is None or len(span) == size else span for span, size in pairs)


def with_axis(box: Box, axis: int, span: range | None) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def span_of(box: Box, shape: Shape, axis: int) -> range:
    """Along an axis of static size."""
    size = shape[axis]
    assert isinstance(size, int)
    return box[axis] or range(size)


def overlap(a: range, b: range | None) -> range:
    return a if b is None else range(max(a.start, b.start), min(a.stop, b.stop))


def hull(a: Box, b: Box) -> Box:
    """The least box around both."""
    pairs = zip(a, b, strict=True)
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) if x and y else None for x, y in pairs)


def broadcast_box(box: Box, shape: Shape) -> Box:
    """What an operand of `shape` gives to `box` of a result that it broadcasts to."""
    aligned = box[len(box) - len(shape) :]
    return tuple(None if size == 1 else span for span, size in zip(aligned, shape, strict=True))


def evenly(span: range, count: int) -> list[range]:
    """At most `count` ranges, of which all but the last are equally long."""
    length = -(-len(span) // count)
    length += -length % ROUND if length > 4 * ROUND else 0
    return runs(span, length)


def runs(span: range, length: int) -> list[range]:
    return [span[start : start + length] for start in range(0, len(span), length)]


def narrowed(x: Value, box: Box, within: Box | None = None) -> Value:
    """`box` of a tensor, of which `x` is the part `within`."""
    shape, origin = shape_of(box, x.shape), corner_of(within or whole(x.shape))
    starts = (0 if span is None else span.start - at for span, at in zip(box, origin, strict=True))
    return build.view(x, shape, tuple(i + start for i, start in zip(axes(shape), starts, strict=True)))


@dataclass(frozen=True)
class Shard:
    box: Box
    value: Value

    def read(self, box: Box) -> Value:
        return narrowed(self.value, box, self.box)

    def touched(self, box: Box) -> Iterator[Shard]:
        yield self


@dataclass(frozen=True)
class Cut:
    """Shards side by side along one axis. Each may be cut again along another."""

    axis: int
    parts: tuple[tuple[range, Shard | Cut], ...]

    def read(self, box: Box) -> Value:
        return build.concat([part.read(inside) for part, inside in self._meeting(box)], self.axis)

    def touched(self, box: Box) -> Iterator[Shard]:
        for part, inside in self._meeting(box):
            yield from part.touched(inside)

    def _meeting(self, box: Box) -> Iterator[tuple[Shard | Cut, Box]]:
        for span, part in self.parts:
            if common := overlap(span, box[self.axis]):
                yield part, with_axis(box, self.axis, common)


Shards: TypeAlias = Shard | Cut
