"""Loaders and storers: how a template reaches tensors, a run of elements at a time.

An index that holds the variable `lane(n)` names a run of `n` elements. Where the address it leads to is
contiguous and aligned, the run is one access of up to 16 bytes. Anywhere else it is still right, just slower.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir import DType, Index, Order, Shape, Size, TensorType
from pumice.ir.symbolic import IndexVariable, content, leaves, substitute, variable
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Buffer, Format, Register

Run: TypeAlias = list[Register]
ACCESS_BYTES = 16
_LANE = "lane"


@dataclass(frozen=True)
class Loader:
    type: TensorType
    order: Order
    """The order in which the tensor is cheapest to read."""
    read: Callable[[Index], Run]
    """May give a single value for a run whose elements are all the same."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __call__(self, index: Index, count: int) -> Run:
        return spread(self.read(index), count)


@dataclass(frozen=True)
class Storer:
    type: TensorType
    order: Order
    """The order in which the result is cheapest to write."""
    itemsize: int
    """Of what reaches memory in the end."""
    write: Callable[[Index, Run], None]
    prefetch: Callable[[Index], None]
    """Starts the loads that a later `write` at this index needs, such as a bias or a residual."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __call__(self, index: Index, run: Run) -> None:
        self.write(index, run)


def format_of(dtype: DType) -> Format:
    return Format[dtype.name]


def lane(count: int) -> Size:
    return variable(_LANE, count)


def lanes_in(positions: Iterable[Size]) -> int:
    """The length of the run that `positions` name."""
    for position in positions:
        for leaf in leaves(position):
            if isinstance(leaf, IndexVariable) and leaf.name == _LANE and isinstance(leaf.extent, int):
                return leaf.extent
    return 1


def at_lane(position: Size, number: Size) -> Size:
    result: Size = substitute(position, {_LANE: number})
    return result


def run_length(size: Size, itemsize: int) -> int:
    """The longest run that divides `size` and fits one access."""
    return math.gcd(content(size), min(8, ACCESS_BYTES // itemsize))


def spread(run: Run, count: int) -> Run:
    return run * count if len(run) == 1 else run


def load_run(k: TensorKernel, buffer: Buffer, address: Size) -> Run:
    count, first = lanes_in([address]), at_lane(address, 0)
    for repeats in (2, 4, 8, 16):  # neighbours that share an element, as the fields of a packed word do
        if repeats < count and address == first + lane(count) // repeats:
            return [x for x in load_run(k, buffer, first + lane(count // repeats)) for _ in range(repeats)]
    pieces = _pieces(address, count, buffer.format)
    return [x for position, count in pieces for x in buffer.load(k.integer(position), count)]


def store_run(k: TensorKernel, buffer: Buffer, address: Size, run: Run) -> None:
    done = 0
    for position, count in _pieces(address, len(run), buffer.format):
        buffer.store(k.integer(position), run[done : done + count])
        done += count


def _pieces(address: Size, count: int, format: Format) -> Iterator[tuple[Size, int]]:
    """Cut a run into the fewest aligned accesses: each one's position, in runs of its length, and length."""
    first = at_lane(address, 0)
    contiguous = address == first + lane(count)
    length = math.gcd(count, content(first), ACCESS_BYTES // format.size) if contiguous else 1
    for start in range(0, count, length):
        yield at_lane(address, start) // length, length
