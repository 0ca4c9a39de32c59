"""Vectorised loads and stores.

An index that holds the variable `element(n)` names a vector of `n` elements. Where its address is contiguous
and aligned, the vector is one access of up to 16 bytes. Anywhere else it is still right, only slower.
"""

import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from pumice.ir import DType, Size
from pumice.ir.symbolic import IndexVariable, content, leaves, substitute, variable
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Buffer, Format, Register

Vector: TypeAlias = list[Register]
ACCESS_BYTES = 16
_ELEMENT = "element"


def format_of(dtype: DType) -> Format:
    return Format[dtype.name]


def element(count: int) -> Size:
    return variable(_ELEMENT, count)


def vector_width(positions: Iterable[Size]) -> int:
    """Of the vector that `positions` name."""
    for position in positions:
        for leaf in leaves(position):
            if isinstance(leaf, IndexVariable) and leaf.name == _ELEMENT and isinstance(leaf.extent, int):
                return leaf.extent
    return 1


def at_element(position: Size, number: Size) -> Size:
    result: Size = substitute(position, {_ELEMENT: number})
    return result


def widest_vector(size: Size, itemsize: int) -> int:
    """The greatest width that divides `size` and fits one access."""
    return math.gcd(content(size), min(8, ACCESS_BYTES // itemsize))


def splat(vector: Vector, count: int) -> Vector:
    return vector * count if len(vector) == 1 else vector


def load_vector(k: TensorKernel, buffer: Buffer, address: Size) -> Vector:
    count, first = vector_width([address]), at_element(address, 0)
    for repeats in (2, 4, 8, 16):  # neighbours that share an element, as the fields of a packed word do
        if repeats < count and address == first + element(count) // repeats:
            return [
                x for x in load_vector(k, buffer, first + element(count // repeats)) for _ in range(repeats)
            ]
    pieces = _pieces(address, count, buffer.format)
    return [x for position, count in pieces for x in buffer.load(k.integer(position), count)]


def store_vector(k: TensorKernel, buffer: Buffer, address: Size, vector: Vector) -> None:
    done = 0
    for position, count in _pieces(address, len(vector), buffer.format):
        buffer.store(k.integer(position), vector[done : done + count])
        done += count


def _pieces(address: Size, count: int, format: Format) -> Iterator[tuple[Size, int]]:
    """The fewest aligned accesses for a vector: each one's position, in units of its width, and its width."""
    first = at_element(address, 0)
    contiguous = address == first + element(count)
    length = math.gcd(count, content(first), ACCESS_BYTES // format.size) if contiguous else 1
    for start in range(0, count, length):
        yield at_element(address, start) // length, length
