"""Constraints on a graph's sizes. They are checked with a call's numbers, never by symbolic proof."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from pumice.ir.indexing import Index, Shape, affine_strides
from pumice.ir.ops import Window
from pumice.ir.symbolic import (
    Atom,
    IndexVariable,
    Minimum,
    Quotient,
    Size,
    Sizes,
    Symbol,
    evaluate,
    maximum,
    minimum,
    terms,
)

_WORD = 2**32


class ShapeConstraint(NamedTuple):
    """A predicate of this module, and its arguments after the sizes. Equal ones are checked only once."""

    test: Callable[..., bool]
    arguments: tuple[Hashable, ...]

    def holds(self, sizes: Sizes) -> bool:
        try:
            return self.test(sizes, *self.arguments)
        except ArithmeticError:
            return False


def constraint(test: Callable[..., bool], *arguments: Hashable) -> ShapeConstraint:
    return ShapeConstraint(test, arguments)


def is_shape(sizes: Sizes, shape: Shape) -> bool:
    return all(0 <= _span(size, sizes)[0] < 2**31 for size in shape)


def same(sizes: Sizes, left: Shape, right: Shape) -> bool:
    return _numbers(sizes, left) == _numbers(sizes, right)


def fits(sizes: Sizes, parts: Shape, wholes: Shape) -> bool:
    return all(0 <= a <= b for a, b in zip(_numbers(sizes, parts), _numbers(sizes, wholes), strict=True))


def broadcasts(sizes: Sizes, shape: Shape, to: Shape) -> bool:
    """Whether `shape` broadcasts to `to`. A dynamic size that happens to be one does not broadcast."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == 1 or evaluate(a, sizes) == evaluate(b, sizes) for a, b in pairs)


def divides(sizes: Sizes, part: Size, whole: Size) -> bool:
    divisor, dividend = _numbers(sizes, (part, whole))
    return dividend == 0 or (divisor > 0 and dividend % divisor == 0)


def slides(sizes: Sizes, window: Window, source: Shape, result: Shape) -> bool:
    """Whether the window's source is not empty, and all its positions fit in 32 bits."""
    space = _numbers(sizes, result)[-len(window.size) :]
    settings = zip(space, window.size, window.stride, window.dilation, window.padding, strict=True)
    reach = max(
        places * stride + size * dilation + abs(pad) for places, size, stride, dilation, pad in settings
    )
    return 0 in _numbers(sizes, result) or (0 not in _numbers(sizes, source) and reach < 2**31)


def stays_inside(sizes: Sizes, index: Index, shape: Shape, source: Shape) -> bool:
    """Whether a view stays inside its source. Interval arithmetic may refuse one that does."""
    if 0 in _numbers(sizes, shape):
        return True
    spans = (_span(position, sizes) for position in index)
    return all(
        low >= 0 and high < size for (low, high), size in zip(spans, _numbers(sizes, source), strict=True)
    )


def as_guards(found: ShapeConstraint) -> Iterator[Size]:
    """Expressions that must not be negative. A view is left out where its index divides."""
    arguments: Any = found.arguments
    if found.test is is_shape:
        yield from arguments[0]
    elif found.test in (same, broadcasts):
        for a, b in zip(reversed(arguments[0]), reversed(arguments[1]), strict=False):
            yield from () if found.test is broadcasts and a == 1 else (a - b, b - a)
    elif found.test is fits:
        yield from (x for part, whole in zip(*arguments, strict=True) for x in (part, whole - part))
    elif found.test is divides:
        yield -(arguments[1] % maximum(arguments[0], 1))
    elif found.test is slides:
        yield from (size - 1 for size in arguments[1])
    else:
        index, shape, source = arguments
        for position, size in zip(index, source, strict=True):
            if (linear := affine_strides(position, shape)) is not None:
                steps = [stride * (count - 1) for stride, count in zip(linear[1], shape, strict=True)]
                yield linear[0] + sum(minimum(step, 0) for step in steps)
                yield size - 1 - linear[0] - sum(maximum(step, 0) for step in steps)


def _numbers(sizes: Sizes, shape: Shape) -> list[int]:
    return [size if isinstance(size, int) else evaluate(size, sizes) for size in shape]


def _span(size: Size, sizes: Sizes) -> tuple[int, int]:
    low = high = magnitude = 0
    for atoms, coefficient in terms(size).items():
        ends = [coefficient]
        for atom in atoms:
            corners = [a * b for b in _span_of_atom(atom, sizes) for a in ends]
            ends = [min(corners), max(corners)]
        low, high, magnitude = low + ends[0], high + ends[-1], magnitude + max(map(abs, ends))
    if magnitude >= _WORD:  # simplifying may divide any part of the sum by itself
        raise OverflowError
    return low, high


def _span_of_atom(atom: Atom, sizes: Sizes) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return sizes[atom.name], sizes[atom.name]
    if isinstance(atom, IndexVariable):
        return 0, evaluate(atom.extent, sizes) - 1
    (low, high), (least, most) = _span(atom.left, sizes), _span(atom.right, sizes)
    by_kernel = any(isinstance(leaf, IndexVariable) for leaf in atom.leaves)
    if isinstance(atom, Minimum):
        if max(-low, high, -least, most) >= _WORD // 2:
            raise OverflowError
        return min(low, least), min(high, most)
    if least < 1 or (by_kernel and low < 0):  # kernels divide without a sign
        raise ArithmeticError
    if isinstance(atom, Quotient):
        return low // most, high // least
    return (low % most, high % most) if (least, low // most) == (most, high // most) else (0, most - 1)
