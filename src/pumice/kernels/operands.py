"""How a kernel reaches its operands and results.

A loader computes any element of an operand, whatever was fused into it. Where the operand is only a view of
memory, of a quantised weight or of a lookup, the loader's `source` says so, and a kernel may go there itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from pumice.ir import Index, Order, Shape, Size, TensorType, ops
from pumice.ir.weight_formats import WeightFormat
from pumice.kernels.vectors import Vector, splat
from pumice.spirv import Buffer


@dataclass(frozen=True)
class Strided:
    """The element at an index is `buffer`'s at `offset + sum(index * strides)`. Buffers align to 16 bytes."""

    buffer: Buffer
    offset: Size
    strides: Shape
    is_prepacked: bool = False
    """It is a weight, laid out once in the order that `Algorithm.layouts` asked for."""

    def address(self, index: Index) -> Size:
        return self.offset + sum(at * stride for at, stride in zip(index, self.strides, strict=True))


@dataclass(frozen=True)
class Quantized:
    """The operand's element at `axes(shape)` is what `format` decodes from `parts` at `index`."""

    format: WeightFormat
    parts: tuple["Loader", ...]
    index: Index
    unit: float = 1.0
    """A factor of every float16 scale."""


@dataclass(frozen=True)
class Indexed:
    """Slices of `table` that `positions` choose, such as pages of a cache or a mixture's experts.

    The operand's element at `axes(shape)` is that of the lookup `op` at `index`.
    """

    op: ops.Gather
    table: "Loader"
    positions: tuple["Loader", ...]
    index: Index


OperandSource: TypeAlias = Strided | Quantized | Indexed


@dataclass(frozen=True)
class Loader:
    type: TensorType
    order: Order
    """The order in which the tensor is cheapest to read."""
    read: Callable[[Index], Vector]
    """May return one register for a vector whose elements are all the same."""
    describe: Callable[[], OperandSource | None]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @cached_property
    def source(self) -> OperandSource | None:
        """None if the operand is computed, or viewed in a way that strides cannot express."""
        return self.describe()

    def is_faster(self, axis: int, than: int) -> bool:
        """Whether neighbours along `axis` lie closer in memory. Both axes count from the end."""
        rank = len(self.shape)
        return self.order.index(rank + axis) > self.order.index(rank + than)

    def __call__(self, index: Index, count: int) -> Vector:
        return splat(self.read(index), count)


@dataclass(frozen=True)
class Storer:
    """Applies the fused epilogue to a result, and stores that."""

    type: TensorType
    order: Order
    """The order in which the result is cheapest to write."""
    target: Buffer
    write: Callable[[Index, Vector], None]
    prefetch: Callable[[Index], None]
    """Starts the loads that a later `write` at this index needs, such as a bias or a residual."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def itemsize(self) -> int:
        """Of what reaches memory in the end."""
        return self.target.format.size

    def __call__(self, index: Index, vector: Vector) -> None:
        self.write(index, vector)


class Result(NamedTuple):
    """One of a kernel's results: `load` computes what `store` takes."""

    load: Loader
    store: Storer
